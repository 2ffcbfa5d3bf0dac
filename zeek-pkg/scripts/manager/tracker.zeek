##! Updates the manager's state from the workers' reports and as time passes, and starts a
##! review after every change.

@load ./review

module Spillway;

global out_of_scope_listeners = 0;
global manager_start_time = current_time();

# Has the workers report the port's connections, both the open ones and those still to come.
function announce_listener(l: Listener, poll: string &default="")
	{
	local peers: set[addr];

	for ( _, ch in l$channels )
		if ( ch$report?$peer )
			add peers[ch$report$peer];

	send_listener_opened(manager_start_time, l$at, peers, poll);
	}

function close_listener(l: Listener)
	{
	delete listeners[l$at$h, l$at$p];

	if ( l$out_of_scope )
		--out_of_scope_listeners;

	send_listener_closed(l$at);
	}

# Returns T if the channel has no connection and expects none.
function is_finished(ch: DataChannel, l: Listener): bool
	{
	if ( ! ch$report?$retired || ! is_settled(ch) )
		return F;

	for ( _, f in l$flows )
		if ( belongs_to(f, ch, l) )
			return F;

	return T;
	}

# Drops the port's finished channels and reviews it. A port with no channel left is closed.
function update_listener(at: Endpoint)
	{
	# Nothing is reviewed while Zeek terminates, because connections then close in no
	# meaningful order.
	if ( [at$h, at$p] !in listeners || listeners[at$h, at$p]$searching || zeek_is_terminating() )
		return;

	local l = listeners[at$h, at$p];
	local finished: vector of string;

	for ( id, ch in l$channels )
		if ( is_finished(ch, l) )
			finished += id;

	for ( _, id in finished )
		delete l$channels[id];

	review_listener(l);

	if ( |l$channels| == 0 )
		close_listener(l);
	}

function update_flow(f: Flow)
	{
	local id = f$report$id;

	if ( [id$resp_h, id$resp_p] !in listeners || f$report$uid !in listeners[id$resp_h, id$resp_p]$flows )
		review_flow(f);

	for ( _, l in listeners_of(id) )
		update_listener(l$at);
	}

event update_listener_soon(at: Endpoint)
	{
	update_listener(at);
	}

event search_ends(l: Listener)
	{
	l$searching = F;
	update_listener(l$at);
	}

# Queues search_ends behind the reports that listener_opened causes on this node.
event search_begins(l: Listener)
	{
	event search_ends(l);
	}

function poll_workers(l: Listener)
	{
	l$poll = start_poll(function [l](complete: bool)
		{
		delete l$poll;
		l$search_incomplete = l$search_incomplete || ! complete;
		l$all_answered = T;
		update_listener(l$at);
		l$all_answered = F;
		});

	announce_listener(l, l$poll);
	}

event search_failed(node: string, seq: count, listener: Endpoint)
	{
	if ( [listener$h, listener$p] !in listeners )
		return;

	listeners[listener$h, listener$p]$search_incomplete = T;
	update_listener(listener);
	}

function mark_over_limit(l: Listener)
	{
	if ( ! l$over_limit )
		Reporter::net_weird("spillway_port_overrun", fmt("%s %s", l$at$h, l$at$p));

	l$over_limit = T;
	}

function open_listener(at: Endpoint, channel: ChannelReport): bool
	{
	local out_of_scope = channel$client !in local_hosts && channel$server !in local_hosts;

	if ( |listeners| >= max_listeners || ( out_of_scope && out_of_scope_listeners >= max_listeners / 10 ) )
		{
		Reporter::net_weird("spillway_too_many_listeners");
		return F;
		}

	listeners[at$h, at$p] = Listener($at=at, $out_of_scope=out_of_scope);
	out_of_scope_listeners += out_of_scope ? 1 : 0;
	return T;
	}

function update_channel(at: Endpoint, node: string, channel: ChannelReport)
	{
	if ( [at$h, at$p] !in listeners && ! open_listener(at, channel) )
		return;

	local l = listeners[at$h, at$p];
	local ch = channel$id in l$channels ? l$channels[channel$id] :
	    DataChannel($report=channel, $node=node, $since=earlier(channel$announced, network_time()));
	ch$report = channel;
	delete ch$settles;

	if ( channel?$retired || is_idle(channel) )
		{
		ch$settles = network_time() + settle_time;
		schedule settle_time { update_listener_soon(at) };
		}

	if ( channel$id in l$channels )
		{
		update_listener(at);
		return;
		}

	if ( |l$channels| < max_per_listener )
		l$channels[channel$id] = ch;
	else
		mark_over_limit(l);

	announce_listener(l);
	l$searching = T;
	event search_begins(l);
	}

event channel_reported(node: string, seq: count, channel: ChannelReport)
	{
	for ( _, at in channel$listeners )
		update_channel(at, node, channel);
	}

# Returns T if the peer has a connection on the port, or a transfer is running or queued there.
function is_busy(l: Listener, peer: addr): bool
	{
	for ( _, f in l$flows )
		if ( peer_of(f, l) == peer )
			return T;

	for ( _, ch in l$channels )
		if ( ! ch$report?$retired && |ch$report$commands| > 0 && ! is_idle(ch$report) )
			return T;

	return F;
	}

function close_flow(f: Flow)
	{
	local id = f$report$id;
	local touched = listeners_of(id);

	if ( ! f$target?$shunt )
		log_undecided(f);

	forget_flow(f);
	release_target(f$target, "its connection has closed");

	for ( _, l in touched )
		{
		local channels = channels_of(f, l);
		delete l$flows[f$report$uid];

		if ( |channels| > 0 && id$orig_h in l$early && ! is_busy(l, id$orig_h) )
			release_target(l$early[id$orig_h], "its connections have closed");
		}

	request_byte_count(f);

	for ( _, l in touched )
		update_listener(l$at);
	}

event connection_reported(node: string, seq: count, report: ConnectionReport)
	{
	local uid = report$uid;

	if ( report$closed )
		{
		if ( uid in flows )
			{
			hook flow_reported(flows[uid], report);
			close_flow(flows[uid]);
			}

		return;
		}

	local only_for_service = |report$triggers| == 0 && ( report$to_service || report$from_service );

	if ( uid in flows )
		flows[uid]$report = report;
	else if ( |flows| < ( only_for_service ? max_flows / 2 : max_flows ) )
		flows[uid] = Flow($report=report, $node=node);
	else
		Reporter::net_weird("spillway_too_many_flows");

	local followed = uid in flows;

	for ( _, l in listeners_of(report$id) )
		if ( uid in flows && ( uid in l$flows || |l$flows| < max_per_listener ) )
			l$flows[uid] = flows[uid];
		else
			{
			followed = F;
			mark_over_limit(l);
			update_listener(l$at);
			}

	if ( uid in flows )
		hook flow_reported(flows[uid], report);
	else
		hook flow_over_limit(report);

	if ( followed )
		update_flow(flows[uid]);
	else if ( report$first && ! only_for_service )
		write_row(row_for(transfer_of(report)), "declined", "there are more connections than the manager follows", "limit");
	}

event update_flow_soon(uid: string)
	{
	if ( uid in flows && ! zeek_is_terminating() )
		update_flow(flows[uid]);
	}

function review_target_soon(s: Shunt)
	{
	if ( s?$listener )
		event update_listener_soon(s$listener);

	if ( s?$flow )
		event update_flow_soon(s$flow);
	}

hook shunt_updated(s: Shunt)
	{
	if ( s$ended && ! s?$ending )
		review_target_soon(s);
	}

hook retry_wanted(s: Shunt)
	{
	review_target_soon(s);
	}
