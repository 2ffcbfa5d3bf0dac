##! Notice when a worker's reports can no longer be relied on: one was lost, or
##! the worker has restarted or fallen silent.

@load ./tracker

module Spillway;

export {
	## A worker that has said nothing for this long has lost sight of its connections.
	const worker_silence_limit = 10sec &redef;
}

# Revoke a watched shunt. Any other is left to run its course.
function abandon(target: Target, why: string)
	{
	if ( has_shunt(target) && target$shunt$request?$watch )
		revoke(target$shunt, why, copy(target$shunt$about));

	delete target$shunt;
	target$grounds = "";
	}

function involves(l: Listener, node: string): bool
	{
	for ( _, o in l$offers )
		if ( o$node == node )
			return T;

	for ( _, f in l$flows )
		if ( f$node == node )
			return T;

	return F;
	}

function lose_worker(node: string, why: string)
	{
	delete workers[node];
	fail_roll_calls();

	local lost_listeners: vector of Listener;
	local lost_flows: vector of string;

	for ( _, l in listeners )
		if ( involves(l, node) )
			lost_listeners += l;

	for ( _, l in lost_listeners )
		{
		for ( _, early in l$early )
			abandon(early, why);

		for ( _, f in l$flows )
			abandon(f$target, why);

		close_listener(l);
		}

	for ( uid, f in flows )
		if ( f$node == node )
			lost_flows += uid;

	for ( _, uid in lost_flows )
		delete flows[uid];
	}

function hear(node: string, seq: count)
	{
	# The manager's own reports, of what transfer nodes tell it.
	if ( node == "" && Cluster::is_enabled() )
		return;

	if ( node in workers && seq != workers[node]$seq + 1 )
		lose_worker(node, fmt("reports from %s were lost", node));

	workers[node] = Worker($seq=seq, $heard=current_time());
	}

event channel_reported(node: string, seq: count, channel: Channel) &priority=10
	{
	hear(node, seq);
	}

event sighting_reported(node: string, seq: count, sighting: Sighting) &priority=10
	{
	hear(node, seq);
	}

event survey_failed(node: string, seq: count, listener: Endpoint) &priority=10
	{
	hear(node, seq);
	}

event roll_call_answered(node: string, seq: count, id: string) &priority=10
	{
	hear(node, seq);
	}

event worker_alive(node: string, seq: count)
	{
	hear(node, seq);
	}

event listen_for_silent_workers()
	{
	if ( zeek_is_terminating() )
		return;

	for ( node, worker in copy(workers) )
		if ( current_time() - worker$heard > worker_silence_limit )
			lose_worker(node, fmt("%s has fallen silent", node));

	schedule alive_interval { listen_for_silent_workers() };
	}

event zeek_init()
	{
	if ( Cluster::local_node_type() == Cluster::MANAGER )
		schedule alive_interval { listen_for_silent_workers() };
	}

event Cluster::node_down(name: string, id: string)
	{
	if ( name in workers )
		lose_worker(name, fmt("%s is down", name));
	}

event Cluster::node_up(name: string, id: string)
	{
	if ( name in Cluster::nodes && Cluster::nodes[name]$node_type == Cluster::WORKER )
		for ( _, l in listeners )
			announce_listener(l);
	}
