##! Notices that a worker's report was lost, and drops the state that depends on a worker
##! whose reports are no longer reliable. cluster.zeek also uses this when a worker is down
##! or silent.

@load ./changes

module Spillway;

export {
	## A worker that has sent nothing for this long counts as lost, and the watched
	## shunts that depend on it are revoked.
	const worker_silence_limit = 10sec &redef;
}

# Stops following the target's connections. A watched shunt is revoked, and any other stays for as
# long as the policies approve its last facts.
function drop_target(target: Target, why: string)
	{
	if ( has_shunt(target) && target$shunt$request?$watch )
		revoke_unfollowed(target$shunt, Verdict($transfer=target$shunt$basis, $code="control_channel", $reason=why));
	else if ( has_shunt(target) && grants(target$shunt$request$action) )
		keep_unfollowed(target$shunt, target$shunt$basis);

	delete target$shunt;
	target$request_key = "";
	}

function involves(l: Listener, node: string): bool
	{
	for ( _, ch in l$channels )
		if ( ch$node == node )
			return T;

	for ( _, f in l$flows )
		if ( f$node == node )
			return T;

	return F;
	}

function lose_worker(node: string, why: string)
	{
	delete workers[node];
	fail_polls();

	local lost_listeners: vector of Listener;
	local lost_flows: vector of string;

	for ( _, l in listeners )
		if ( involves(l, node) )
			lost_listeners += l;

	for ( _, l in lost_listeners )
		{
		for ( _, early in l$early )
			drop_target(early, why);

		for ( _, f in l$flows )
			drop_target(f$target, why);

		close_listener(l);
		}

	for ( uid, f in flows )
		if ( f$node == node )
			lost_flows += uid;

	for ( _, uid in lost_flows )
		{
		drop_target(flows[uid]$target, why);
		forget_flow(flows[uid]);
		}
	}

# Records a report from the node. If the one before it is missing, the node counts as lost.
function check_sequence(node: string, seq: count)
	{
	if ( node in workers && seq != workers[node]$seq + 1 )
		lose_worker(node, fmt("reports from %s were lost", node));

	workers[node] = Worker($seq=seq, $heard=current_time());
	}

event channel_reported(node: string, seq: count, channel: ChannelReport) &priority=10
	{
	check_sequence(node, seq);
	}

event connection_reported(node: string, seq: count, report: ConnectionReport) &priority=10
	{
	check_sequence(node, seq);
	}

event search_failed(node: string, seq: count, listener: Endpoint) &priority=10
	{
	check_sequence(node, seq);
	}
