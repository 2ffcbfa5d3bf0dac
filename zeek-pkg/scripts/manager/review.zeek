##! Judges all the transfers that share a port, and does so again at every new fact.
##!
##! An early shunt covers every connection between a host and a port, whatever it carries.
##! It is therefore granted only while every connection that it would cover qualifies for
##! it. Otherwise each connection that qualifies gets an exact shunt of its own.

@load ./active-shunts
@load ./declines
@load ./polls

module Spillway;

# Raised at a time when a verdict may change without a new fact, as when a window closes.
global recheck_due: event(t: time);

# Asks every worker for the port's connections, and reviews the port again when they have
# answered. tracker.zeek defines it.
global poll_workers: function(l: Listener);

# Reviews a connection, by way of its announced port if it has one. tracker.zeek defines it.
global update_flow: function(f: Flow);

const over_limit_reason = "the port has more users than can be followed";

global rechecks: set[time];

function recheck_at(t: time)
	{
	if ( t == Spillway::Windows::never || t in rechecks )
		return;

	add rechecks[t];
	schedule t - network_time() { recheck_due(t) };
	}

# Requests, keeps or revokes the connection's exact shunt. *covered* says that an early shunt has
# been requested for the connection, or is about to be.
function apply_flow_verdict(f: Flow, v: Verdict, verdicts: vector of Verdict, channels: vector of DataChannel,
                            covered: bool)
	{
	recheck_at(v$recheck);
	log_passed_file(f, verdicts);

	# Without its first packets, a connection cannot show the fingerprint that a policy wants.
	if ( ( grants(v$action) || v$code == "triggers" ) && ! covered && ! f$report$established &&
	     ! ( f?$active_shunt && f$active_shunt$installed ) )
		{
		v = decline(v, "handshake", "its handshake was not seen to complete");
		v$waiting = T;
		}

	if ( v$action == INSPECT )
		{
		decline_flow(f, v, verdicts, channels);
		return;
		}

	delete f$undecided;
	f$explained = F;

	if ( has_shunt(f$target) || ! ( covered || ( only_lists(verdicts) && ! f?$active_shunt ) ) )
		{
		grant_target(f$target, v, verdicts);

		if ( f$target?$shunt )
			f$target$shunt$flow = f$report$uid;
		}
	}

function update_active_shunt(f: Flow, early: Target)
	{
	if ( has_shunt(f$target) )
		set_active_shunt(f, f$target$shunt);
	else if ( has_shunt(early) )
		set_active_shunt(f, early$shunt);
	else if ( f?$service && has_shunt(f$service$target) )
		set_active_shunt(f, f$service$target$shunt);
	else
		clear_active_shunt(f);
	}

# Reviews a connection to a port that no control channel has announced.
function review_flow(f: Flow)
	{
	local none: vector of DataChannel;
	local verdicts = judge_flow(f, none, prior_grant_of(f$target));
	local covered = f?$service && f$service$covers;

	# A connection that its service covers needs no row to say that it has no shunt of its own.
	if ( covered && verdicts[0]$action == INSPECT && ! has_shunt(f$target) )
		delete f$undecided;
	else
		apply_flow_verdict(f, verdicts[0], verdicts, none, covered);

	update_active_shunt(f, Target());
	}

# Returns T if the channel names this peer. A passive port may be meant for a third party, which
# shows itself by connecting.
function expects(ch: DataChannel, l: Listener, peer: addr, its_flows: vector of Flow): bool
	{
	if ( ch$report?$peer && ch$report$peer == peer )
		return T;

	if ( ch$report$passive && ! ch$report?$sockets )
		for ( _, f in its_flows )
			if ( belongs_to(f, ch, l) )
				return T;

	return F;
	}

# Returns the current channels that expect this peer, or the finished ones if none is current.
function channels_expecting(l: Listener, peer: addr, its_flows: vector of Flow): vector of DataChannel
	{
	local current: vector of DataChannel;
	local done: vector of DataChannel;

	for ( _, ch in l$channels )
		if ( expects(ch, l, peer, its_flows) )
			{
			if ( ch$report?$retired || is_settled(ch) )
				done += ch;
			else
				current += ch;
			}

	return |current| > 0 ? current : done;
	}

# A connection with its verdicts.
type JudgedFlow: record {
	flow: Flow;
	channels: vector of DataChannel;
	verdicts: vector of Verdict;
	verdict: Verdict;
};

# Returns the reason why the peer must not have the early shunt that its channels alone qualify
# for, or "".
function why_no_early_shunt(l: Listener, peer: addr, v: Verdict, judged: vector of JudgedFlow): string
	{
	if ( l$over_limit )
		return over_limit_reason;

	if ( l$search_incomplete )
		return "it might cover a connection that a worker has lost track of";

	for ( _, j in judged )
		if ( |j$channels| == 0 || caution(j$verdict) != caution(v) )
			return "it would cover a connection that does not deserve it";

	for ( _, f in l$flows )
		if ( ! reaches(f, l) && peer_of(f, l) == peer )
			return "it would cover a connection from the announced port";

	return "";
	}

function has_only_listings(channel: ChannelReport): bool
	{
	for ( _, c in channel$commands )
		if ( ! c$listing )
			return F;

	return |channel$commands| > 0;
	}

# Returns T if it is time to request an early shunt that the policies grant.
function is_due(early: Target, channel: ChannelReport, v: Verdict, connected: bool): bool
	{
	if ( grants(v$action) && ! early_bypass_allowed() )
		return F;

	if ( channel?$retired || has_only_listings(channel) || ( early?$shunt && early$shunt$refused ) )
		return F;

	return connected || ! is_idle(channel);
	}

# Requests the early shunt if it is due. Returns the verdict on it, whose action is INSPECT if it
# is not.
function review_early(l: Listener, peer: addr, channels: vector of DataChannel, judged: vector of JudgedFlow): Verdict
	{
	local early = l$early[peer];
	local channel = channels[-1]$report;
	local any_port = Transfer($uid=channel$uid, $orig_h=peer, $resp_h=l$at$h, $resp_p=l$at$p, $triggers=set());
	local verdicts = judge_channels(any_port, channels, early, prior_grant_of(early));
	local v = combine(verdicts);
	recheck_at(v$recheck);

	if ( v$action == INSPECT )
		{
		# No declined row is needed if a revoked row follows, or if a connection will log
		# its own. A passive port waits for a connection.
		if ( has_shunt(early) )
			mark_explained(v, channels);
		else if ( |judged| == 0 && ! channel$passive && ! v$waiting && v$transfer$serial > 0 && mark_explained(v, channels) )
			write_declined(v);

		return v;
		}

	# A block needs a connection, or a client could get any port blocked by announcing it.
	if ( v$action == BLOCK && ( |judged| == 0 || channel?$ineligible ) )
		return decline(v, "block", "the policy blocks it");

	local why_not = why_no_early_shunt(l, peer, v, judged);

	# An operator has ruled out the early shunt, so an exact shunt for each connection would
	# be refused too.
	if ( why_not == "" && grants(v$action) && channel?$retired && early?$shunt && early$shunt$operator_denied &&
	     ! may_retry(early$shunt) )
		return v;

	if ( why_not != "" || ! ( has_shunt(early) || is_due(early, channel, v, |judged| > 0) ) )
		return decline(v, "shared_port", why_not);

	# Any worker may have a connection or a session on this port that it has yet to report.
	if ( ! has_shunt(early) && |worker_names| > 0 && ! l$all_answered )
		{
		if ( |live_workers()| < |worker_names| )
			return decline(v, "", "");

		if ( ! l?$poll )
			poll_workers(l);

		return v;
		}

	grant_target(early, v, verdicts);
	early$shunt$listener = l$at;
	return early$shunt$refused && early$shunt$ended ? decline(v, "", "") : v;
	}

# Reviews the early shunt and the connections of one host that connects to the port.
function review_peer(l: Listener, peer: addr, its_flows: vector of Flow)
	{
	local channels = channels_expecting(l, peer, its_flows);
	local early = peer in l$early ? l$early[peer] : Target();
	local judged: vector of JudgedFlow;

	for ( _, f in its_flows )
		{
		local own = channels_of(f, l);
		local verdicts = judge_flow(f, own, prior_grant_of(has_shunt(f$target) ? f$target : early));
		local v = combine(verdicts);

		if ( l$over_limit && grants(v$action) )
			v = decline(v, "limit", over_limit_reason);

		judged += JudgedFlow($flow=f, $channels=own, $verdicts=verdicts, $verdict=v);
		}

	if ( |channels| > 0 && |judged| == 0 && is_settled(channels[-1]) )
		release_target(early, "its data channel is no longer in use");

	local covered = F;
	local for_all: Verdict;

	if ( |channels| > 0 )
		{
		l$early[peer] = early;
		for_all = review_early(l, peer, channels, judged);
		covered = for_all$action != INSPECT;
		}
	else
		{
		release_target(early, "its data channel is closed");
		delete l$early[peer];
		}

	for ( _, j in judged )
		apply_flow_verdict(j$flow, j$verdict, j$verdicts, j$channels, covered);

	# The early shunt is revoked last, so that the connections which still qualify have their
	# own shunts by then.
	if ( |channels| > 0 && ! covered )
		revoke_target(early, for_all);

	for ( _, j in judged )
		update_active_shunt(j$flow, early);
	}

function review_listener(l: Listener)
	{
	local by_peer: table[addr] of vector of Flow &ordered;

	for ( peer in l$early )
		by_peer[peer] = vector();

	for ( _, ch in l$channels )
		if ( ch$report?$peer )
			by_peer[ch$report$peer] = vector();

	for ( _, f in l$flows )
		if ( reaches(f, l) )
			{
			if ( peer_of(f, l) !in by_peer )
				by_peer[peer_of(f, l)] = vector();

			by_peer[peer_of(f, l)] += f;
			}

	for ( peer, its_flows in by_peer )
		review_peer(l, peer, its_flows);
	}
