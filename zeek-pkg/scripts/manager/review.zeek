##! Judge everything that shares a port, again at every new fact.
##!
##! An early shunt covers every connection between a host and a port, whatever
##! it carries. So it is granted only while all that it would cover deserves
##! it. Otherwise each connection that does gets an exact shunt of its own.

@load ./carriers
@load ./roll-call
@load ./verdicts

module Spillway;

# Raised at a time when a verdict may change by itself.
global time_has_come: event(t: time);

# Asks every worker for the port's connections, and reviews it again when they have answered.
global survey_workers: function(l: Listener);

const overrun_reason = "the port has more users than can be followed";

global rechecks: set[time];

function recheck_at(t: time)
	{
	if ( t == Spillway::Windows::never || t in rechecks )
		return;

	add rechecks[t];
	schedule t - network_time() { time_has_come(t) };
	}

# Whether the log has yet to say why this file has no shunt. From now on it has.
function is_news(t: Transfer, o: Offer): bool
	{
	if ( t$serial == 0 || ( [t$orig_h, t$resp_h] in o$explained && o$explained[t$orig_h, t$resp_h] >= t$serial ) )
		return F;

	if ( |o$explained| >= max_per_listener )
		clear_table(o$explained);

	o$explained[t$orig_h, t$resp_h] = t$serial;
	return ! t$listing;
	}

# Files in the queue behind one that has no shunt get none either.
function explain_queue(verdicts: vector of Verdict, o: Offer)
	{
	for ( _, other in verdicts )
		if ( other$transfer$control == o$channel$uid && ! other$waiting && is_news(other$transfer, o) )
			write_declined(other$action == INSPECT ? other : overrule(other, "it is queued with a file that gets no shunt"));
	}

function deny_flow(f: Flow, v: Verdict, verdicts: vector of Verdict, offers: vector of Offer)
	{
	local revoked = withdraw(f$target, v);

	if ( v$waiting && ! revoked )
		{
		f$undecided = v;
		return;
		}

	delete f$undecided;
	local news = |offers| > 0 ? is_news(v$transfer, offers[0]) :
	    |f$sighting$triggers| > 0 && v$reason != f$explained;
	f$explained = v$reason;

	if ( news && ! revoked && ! has_shunt(f$target) )
		write_declined(v);

	if ( |offers| > 0 && ! has_shunt(f$target) && ! f?$carrier )
		explain_queue(verdicts, offers[0]);
	}

# `covered` says that an early shunt has been asked for on the connection's behalf, or is about to be.
function settle_flow(f: Flow, v: Verdict, verdicts: vector of Verdict, offers: vector of Offer, covered: bool)
	{
	recheck_at(v$recheck);

	if ( grants(v$action) && ! covered && ! f$sighting$established &&
	     ! ( f?$carrier && f$carrier$installed ) )
		{
		v = overrule(v, "its handshake was not seen to complete");
		v$waiting = T;
		}

	if ( v$action == INSPECT )
		{
		deny_flow(f, v, verdicts, offers);
		return;
		}

	delete f$undecided;
	f$explained = "";

	if ( has_shunt(f$target) || ! ( covered || ( only_lists(verdicts) && ! f?$carrier ) ) )
		{
		grant(f$target, v, verdicts);

		if ( f$target?$shunt )
			f$target$shunt$flow = f$sighting$uid;
		}
	}

function follow_carrier(f: Flow, early: Target)
	{
	if ( has_shunt(f$target) )
		set_carrier(f, f$target$shunt);
	else if ( has_shunt(early) )
		set_carrier(f, early$shunt);
	else
		clear_carrier(f);
	}

# Review a connection to a port that no one has announced.
function review_flow(f: Flow)
	{
	local none: vector of Offer;
	local verdicts = judge_flow(f, none, held_by(f$target));
	settle_flow(f, verdicts[0], verdicts, none, F);
	follow_carrier(f, Target());
	}

# The channels that expect this peer: the current ones, or else those that are done.
function offers_expecting(l: Listener, peer: addr): vector of Offer
	{
	local current: vector of Offer;
	local done: vector of Offer;

	for ( _, o in l$offers )
		if ( o$channel?$peer && o$channel$peer == peer )
			{
			if ( o$channel?$retired || is_settled(o) )
				done += o;
			else
				current += o;
			}

	return |current| > 0 ? current : done;
	}

# A connection with its verdicts.
type Case: record {
	flow: Flow;
	offers: vector of Offer;
	verdicts: vector of Verdict;
	verdict: Verdict;
};

# Why the peer must not have the early shunt that its channels alone would earn; or "".
function obstacle(l: Listener, peer: addr, v: Verdict, cases: vector of Case): string
	{
	if ( l$overrun )
		return overrun_reason;

	if ( l$unsurveyed )
		return "it might cover a connection that a worker has lost track of";

	for ( _, c in cases )
		if ( |c$offers| == 0 || caution(c$verdict) != caution(v) )
			return "it would cover a connection that does not deserve it";

	for ( _, f in l$flows )
		if ( ! reaches(f, l) && peer_of(f, l) == peer )
			return "it would cover a connection from the announced port";

	return "";
	}

# Whether it is time for an early shunt that the policy would grant.
function is_due(early: Target, channel: Channel, v: Verdict, verdicts: vector of Verdict, connected: bool): bool
	{
	if ( grants(v$action) && ! Spillway::Bridge::early_allowed )
		return F;

	if ( channel?$retired || only_lists(verdicts) || ( early?$shunt && early$shunt$refused ) )
		return F;

	if ( is_idle(channel) && ! connected )
		return F;

	# A passive port may be meant for a third party. By the time of the transfer
	# command, the connection that tells is at most a round trip away.
	return connected || ! channel$passive || |channel$commands| == 0;
	}

# Ask for the early shunt if it is due. Returns the verdict, which is INSPECT if it is not.
function review_early(l: Listener, peer: addr, offers: vector of Offer, cases: vector of Case): Verdict
	{
	local early = l$early[peer];
	local channel = offers[-1]$channel;
	local any_port = Transfer($uid=channel$uid, $orig_h=peer, $resp_h=l$at$h, $resp_p=l$at$p, $triggers=set());
	local verdicts = judge_offers(any_port, offers, early, held_by(early));
	local v = combine(verdicts);
	recheck_at(v$recheck);

	if ( v$action == INSPECT )
		{
		# A revoked row explains itself. Connections explain theirs, and a passive port waits for one.
		if ( has_shunt(early) )
			is_news(v$transfer, offers[0]);
		else if ( |cases| == 0 && ! channel$passive && ! v$waiting && is_news(v$transfer, offers[0]) )
			write_declined(v);

		return v;
		}

	# Otherwise a client could have any port blocked just by announcing it.
	if ( v$action == BLOCK && ( |cases| == 0 || channel?$barred ) )
		return overrule(v, "the policy blocks it");

	local why_not = obstacle(l, peer, v, cases);

	# Its connections would each be refused in turn.
	if ( why_not == "" && grants(v$action) && channel?$retired && early?$shunt && early$shunt$forbidden )
		return v;

	if ( why_not != "" || ! ( has_shunt(early) || is_due(early, channel, v, verdicts, |cases| > 0) ) )
		return overrule(v, why_not);

	# Any worker may have a connection or a session on this port whose report is still on its way.
	if ( ! has_shunt(early) && |worker_names| > 0 && ! l$all_answered )
		{
		if ( |workers_heard()| < |worker_names| )
			return overrule(v, "");

		if ( ! l?$roll_call )
			survey_workers(l);

		return v;
		}

	grant(early, v, verdicts);
	early$shunt$listener = l$at;
	return early$shunt$refused && early$shunt$ended ? overrule(v, "") : v;
	}

function review_peer(l: Listener, peer: addr, its_flows: vector of Flow)
	{
	local offers = offers_expecting(l, peer);
	local early = peer in l$early ? l$early[peer] : Target();
	local cases: vector of Case;

	for ( _, f in its_flows )
		{
		local own = offers_for(f, l);
		local verdicts = judge_flow(f, own, held_by(has_shunt(f$target) ? f$target : early));
		local v = combine(verdicts);

		if ( l$overrun && grants(v$action) )
			v = overrule(v, overrun_reason);

		cases += Case($flow=f, $offers=own, $verdicts=verdicts, $verdict=v);
		}

	if ( |offers| > 0 && |cases| == 0 && is_settled(offers[-1]) )
		retire(early, "its data channel is no longer in use");

	local covered = F;
	local for_all: Verdict;

	if ( |offers| > 0 )
		{
		l$early[peer] = early;
		for_all = review_early(l, peer, offers, cases);
		covered = for_all$action != INSPECT;
		}
	else
		{
		retire(early, "its data channel is closed");
		delete l$early[peer];
		}

	for ( _, c in cases )
		settle_flow(c$flow, c$verdict, c$verdicts, c$offers, covered);

	# Last, so that connections which still deserve a shunt have their own by now.
	if ( |offers| > 0 && ! covered )
		withdraw(early, for_all);

	for ( _, c in cases )
		follow_carrier(c$flow, early);
	}

function review(l: Listener)
	{
	local by_peer: table[addr] of vector of Flow &ordered;

	for ( peer in l$early )
		by_peer[peer] = vector();

	for ( _, o in l$offers )
		if ( o$channel?$peer )
			by_peer[o$channel$peer] = vector();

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
