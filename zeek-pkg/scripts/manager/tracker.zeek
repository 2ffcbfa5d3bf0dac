##! Keep the manager's state in step with the workers' reports and with the
##! clock, and have it reviewed whenever it changes.

@load ../detectors/connections
@load ./review

module Spillway;

global strays = 0;
global started = current_time();

function announce_listener(l: Listener, roll_call: string &default="")
	{
	local peers: set[addr];

	for ( _, o in l$offers )
		if ( o$channel?$peer )
			add peers[o$channel$peer];

	if ( Cluster::is_enabled() )
		Cluster::publish(Cluster::worker_topic, listener_opened, started, l$at, peers, roll_call);
	else
		event Spillway::listener_opened(started, l$at, peers, roll_call);
	}

function close_listener(l: Listener)
	{
	delete listeners[l$at$h, l$at$p];

	if ( l$stray )
		--strays;

	if ( Cluster::is_enabled() )
		Cluster::publish(Cluster::worker_topic, listener_closed, l$at);
	else
		event Spillway::listener_closed(l$at);
	}

function is_spent(o: Offer, l: Listener): bool
	{
	if ( ! o$channel?$retired || ! is_settled(o) )
		return F;

	for ( _, f in l$flows )
		if ( belongs_to(f, o, l) )
			return F;

	return T;
	}

function update(at: Endpoint)
	{
	# At the end of a capture, connections close in no meaningful order.
	if ( [at$h, at$p] !in listeners || listeners[at$h, at$p]$surveying || zeek_is_terminating() )
		return;

	local l = listeners[at$h, at$p];
	local spent: vector of string;

	for ( id, o in l$offers )
		if ( is_spent(o, l) )
			spent += id;

	for ( _, id in spent )
		delete l$offers[id];

	review(l);

	if ( |l$offers| == 0 )
		close_listener(l);
	}

function update_flow(f: Flow)
	{
	local id = f$sighting$id;

	if ( [id$resp_h, id$resp_p] !in listeners || f$sighting$uid !in listeners[id$resp_h, id$resp_p]$flows )
		review_flow(f);

	for ( _, l in listeners_of(id) )
		update(l$at);
	}

event update_soon(at: Endpoint)
	{
	update(at);
	}

event survey_ends(l: Listener)
	{
	l$surveying = F;
	update(l$at);
	}

# Goes round the event queue once more, behind the reports that listener_opened causes.
event survey_begins(l: Listener)
	{
	event survey_ends(l);
	}

function survey_workers(l: Listener)
	{
	l$roll_call = start_roll_call(function [l](complete: bool)
		{
		delete l$roll_call;
		l$unsurveyed = l$unsurveyed || ! complete;
		l$all_answered = T;
		update(l$at);
		l$all_answered = F;
		});

	announce_listener(l, l$roll_call);
	}

event survey_failed(node: string, seq: count, listener: Endpoint)
	{
	if ( [listener$h, listener$p] !in listeners )
		return;

	listeners[listener$h, listener$p]$unsurveyed = T;
	update(listener);
	}

function overrun(l: Listener)
	{
	if ( ! l$overrun )
		Reporter::net_weird("spillway_port_overrun", fmt("%s %s", l$at$h, l$at$p));

	l$overrun = T;
	}

function open_listener(at: Endpoint, channel: Channel): bool
	{
	local stray = channel$client !in local_hosts && channel$server !in local_hosts;

	if ( |listeners| >= max_listeners || ( stray && strays >= max_listeners / 10 ) )
		{
		Reporter::net_weird("spillway_too_many_listeners");
		return F;
		}

	listeners[at$h, at$p] = Listener($at=at, $stray=stray);
	strays += stray ? 1 : 0;
	return T;
	}

function take_offer(at: Endpoint, node: string, channel: Channel)
	{
	if ( [at$h, at$p] !in listeners && ! open_listener(at, channel) )
		return;

	local l = listeners[at$h, at$p];
	local o = channel$id in l$offers ? l$offers[channel$id] :
	    Offer($channel=channel, $node=node, $since=earlier(channel$announced, network_time()));
	o$channel = channel;
	delete o$settles;

	if ( channel?$retired || is_idle(channel) )
		{
		o$settles = network_time() + settle_time;
		schedule settle_time { update_soon(at) };
		}

	if ( channel$id in l$offers )
		{
		update(at);
		return;
		}

	if ( |l$offers| < max_per_listener )
		l$offers[channel$id] = o;
	else
		overrun(l);

	announce_listener(l);
	l$surveying = T;
	event survey_begins(l);
	}

event channel_reported(node: string, seq: count, channel: Channel)
	{
	for ( _, at in channel$listeners )
		take_offer(at, node, channel);
	}

function is_busy(l: Listener, peer: addr): bool
	{
	for ( _, f in l$flows )
		if ( peer_of(f, l) == peer )
			return T;

	for ( _, o in l$offers )
		if ( ! o$channel?$retired && |o$channel$commands| > 0 && ! is_idle(o$channel) )
			return T;

	return F;
	}

function close_flow(f: Flow)
	{
	local id = f$sighting$id;
	local touched = listeners_of(id);
	local unexplained = f?$undecided && ! f$target?$shunt;

	delete flows[f$sighting$uid];
	retire(f$target, "its connection has closed");

	for ( _, l in touched )
		{
		local offers = offers_for(f, l);
		delete l$flows[f$sighting$uid];

		if ( unexplained && |offers| > 0 )
			unexplained = is_news(f$undecided$transfer, offers[0]);

		if ( |offers| > 0 && id$orig_h in l$early && ! is_busy(l, id$orig_h) )
			retire(l$early[id$orig_h], "its connections have closed");
		}

	if ( unexplained )
		write_declined(f$undecided);

	tally(f);

	for ( _, l in touched )
		update(l$at);
	}

event sighting_reported(node: string, seq: count, sighting: Sighting)
	{
	local uid = sighting$uid;

	if ( sighting$closed )
		{
		if ( uid in flows )
			close_flow(flows[uid]);

		return;
		}

	if ( uid in flows )
		flows[uid]$sighting = sighting;
	else if ( |flows| < max_flows )
		flows[uid] = Flow($sighting=sighting, $node=node);
	else
		Reporter::net_weird("spillway_too_many_flows");

	local followed = uid in flows;

	for ( _, l in listeners_of(sighting$id) )
		if ( uid in flows && ( uid in l$flows || |l$flows| < max_per_listener ) )
			l$flows[uid] = flows[uid];
		else
			{
			followed = F;
			overrun(l);
			update(l$at);
			}

	if ( followed )
		update_flow(flows[uid]);
	}

event update_flow_soon(uid: string)
	{
	if ( uid in flows && ! zeek_is_terminating() )
		update_flow(flows[uid]);
	}

hook shunt_heard_of(s: Shunt)
	{
	if ( ! s$ended || s?$ending )
		return;

	if ( s?$listener )
		event update_soon(s$listener);

	if ( s?$flow )
		event update_flow_soon(s$flow);
	}

function review_everything()
	{
	++epoch;

	for ( _, l in listeners )
		review(l);

	for ( uid, f in flows )
		if ( [f$sighting$id$resp_h, f$sighting$id$resp_p] !in listeners )
			review_flow(f);
	}

event time_has_come(t: time)
	{
	delete rechecks[t];

	if ( ! zeek_is_terminating() )
		review_everything();
	}

event policies_switched()
	{
	review_everything();

	# Blocks, and shunts whose connections are no longer followed.
	local left: vector of Shunt;

	for ( _, s in shunts )
		if ( is_live(s) && s$request$policy in disabled_policies && s$request$policy in policies )
			left += s;

	for ( _, s in left )
		revoke(s, "the policy is switched off", copy(s$about));
	}

# A handler runs before the option changes, so the review is left to an event.
function on_policies_switched(id: string, names: set[string]): set[string]
	{
	event policies_switched();
	return names;
	}

event zeek_init()
	{
	if ( is_manager() )
		Option::set_change_handler("Spillway::disabled_policies", on_policies_switched);
	}
