##! Logs one declined row for each transfer that gets no shunt.
##!
##! A transfer is one file between two hosts, or one connection if no control channel names its
##! files. A verdict that waits for a fact is logged only if the fact does not come.

@load ./verdicts

module Spillway;

export {
	## How long a transfer waits for a missing fact before its declined row is logged. It
	## can still get a shunt afterwards.
	const undecided_time = 10sec &redef;
}

# Runs before a connection is declined for good. A handler breaks if it should have no row.
global declining_flow: hook(f: Flow, v: Verdict);

# The codes of a policy that would grant if the site let it.
const veto_codes = set("hook", "disabled");

# The transfer nodes that have reported a session. The controller's config bounds their number.
global reporting_hosts: set[addr];

event Spillway::Bridge::dtn_open_v1(feed: string, seq: count, clock: double, session: string,
                                    client: string, server: string, addresses: string, user: string,
                                    subject: string)
	{
	for ( _, host in split_string(addresses, / /) )
		add reporting_hosts[to_addr(host)];
	}

# Marks the verdict's file as having a row. Returns T if the caller should log that row, which is
# so if the file had none and is not a listing. A channel that has had no command counts as file 0.
function mark_explained(v: Verdict, channels: vector of DataChannel): bool
	{
	local t = v$transfer;

	for ( _, ch in channels )
		{
		if ( ch$report$id != v$channel )
			next;

		if ( [t$orig_h, t$resp_h] in ch$explained && ch$explained[t$orig_h, t$resp_h] >= t$serial )
			return F;

		if ( |ch$explained| >= max_per_listener )
			clear_table(ch$explained);

		ch$explained[t$orig_h, t$resp_h] = t$serial;
		return ! t$listing;
		}

	return F;
	}

# Logs a declined row for each file that is queued with one that gets no shunt.
function explain_queue(decisive: Verdict, verdicts: vector of Verdict, channels: vector of DataChannel)
	{
	for ( _, v in verdicts )
		if ( v$transfer$serial > 0 && ! v$waiting && ( v$action == INSPECT || v$channel == decisive$channel ) &&
		     mark_explained(v, channels) )
			write_declined(v$action == INSPECT ? v : decline(v, "queued", "it is queued with a file that gets no shunt"));
	}

# Returns T if the connection's verdict has had no row yet, and notes that it now has.
function mark_flow_explained(f: Flow, v: Verdict, channels: vector of DataChannel): bool
	{
	local unlogged = v$channel != "" ? mark_explained(v, channels) : |f$report$triggers| > 0 && ! f$explained;

	# A policy that staff are trying out may apply only from the threshold on, after a row that said
	# otherwise. A second row shows that it would have taken the connection.
	if ( v$code in veto_codes )
		{
		unlogged = unlogged || ( f$explained && ! f$vetoed && THRESHOLD in f$report$triggers );
		f$vetoed = T;
		}

	f$explained = f$explained || |f$report$triggers| > 0 || v$channel != "";
	return unlogged;
	}

# Logs the verdict that the connection was waiting on, if there is one.
function log_undecided(f: Flow)
	{
	if ( ! f?$undecided )
		return;

	local u = f$undecided;
	delete f$undecided;

	if ( ! f?$active_shunt && hook declining_flow(f, u$verdict) && mark_flow_explained(f, u$verdict, u$channels) )
		write_declined(u$verdict);
	}

event undecided_too_long(uid: string, since: time)
	{
	if ( uid !in flows || ! flows[uid]?$undecided || flows[uid]$undecided$since != since )
		return;

	# A client may open the data connection long before it names a file, and a size takes time.
	local v = flows[uid]$undecided$verdict;

	if ( ( v$channel == "" || v$transfer$serial > 0 ) && v$code != "min_size" )
		log_undecided(flows[uid]);
	}

# Logs the file that the connection was waiting on, if the verdicts show that it is over.
function log_passed_file(f: Flow, verdicts: vector of Verdict)
	{
	if ( ! f?$undecided || f$undecided$verdict$transfer$serial == 0 )
		return;

	for ( _, v in verdicts )
		if ( file_id(v$transfer) == file_id(f$undecided$verdict$transfer) )
			return;

	log_undecided(f);
	}

function wait_for_facts(f: Flow, v: Verdict, channels: vector of DataChannel)
	{
	local same = f?$undecided && file_id(f$undecided$verdict$transfer) == file_id(v$transfer);
	f$undecided = Undecided($verdict=v, $channels=channels, $since=same ? f$undecided$since : network_time());

	if ( ! same )
		schedule undecided_time { undecided_too_long(f$report$uid, f$undecided$since) };
	}

# Revokes the connection's exact shunt, or else logs once why it gets none.
function decline_flow(f: Flow, v: Verdict, verdicts: vector of Verdict, channels: vector of DataChannel)
	{
	local revoked = revoke_target(f$target, v);

	# A row is of most use if it names the file, so a channel that can still name one waits.
	# A reporter names a file only once its connections are open.
	local t = v$transfer;
	local nameless = v$code != "control_channel" && ( v$channel != "" ? t$serial == 0 :
	    GRIDFTP_DATA in t$triggers && ( t$orig_h in reporting_hosts || t$resp_h in reporting_hosts ) );

	if ( ! revoked && ( v$waiting || nameless ) )
		{
		wait_for_facts(f, v, channels);
		return;
		}

	delete f$undecided;

	if ( ! hook declining_flow(f, v) )
		return;

	if ( mark_flow_explained(f, v, channels) && ! revoked && ! has_shunt(f$target) )
		write_declined(v);

	if ( ! has_shunt(f$target) && ! f?$active_shunt )
		explain_queue(v, verdicts, channels);
	}
