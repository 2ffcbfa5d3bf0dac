##! Follows the control channels that transfer nodes report. This runs on the manager, and
##! receives the reports as events from the bridge. See docs/reference/reporter.md.
##!
##! A feed is one unbroken sequence of a reporter's reports. A missing or late report might
##! have revoked a shunt, so it aborts all the feed's sessions.

@load ../../lifecycle/bridge
@load ./dialogue

module Spillway::FTP;

export {
	## A report that is delayed by more than this is rejected. A data connection may
	## begin this long before the report that announces it.
	option max_report_delay = 2sec;

	## A reporter that has sent nothing for this long counts as lost, and its sessions
	## are aborted.
	option reporter_silence_limit = 4sec;

	## The most sessions that are followed for one reporter. Further sessions get no
	## shunt.
	const max_reported_sessions = 4096 &redef;
}

type Feed: record {
	seq: count;
	heard: time;
	# Zeek's clock minus the reporter's, at the report that arrived fastest.
	offset: double;
	sessions: table[string] of Session &default=table() &ordered;
};

# The fastest rate at which the two clocks may drift apart, in seconds per second.
const max_drift = 0.01;

# The controller allows each of its clients one feed, and has at most 256 clients.
global feeds: table[string] of Feed &ordered;

function abort_session(s: Session, why: string)
	{
	stop_following(s, why);
	close(s);
	}

function abort_sessions(f: Feed, why: string)
	{
	for ( _, s in f$sessions )
		abort_session(s, why);

	clear_table(f$sessions);
	}

function abort_feeds(why: string)
	{
	for ( _, f in feeds )
		abort_sessions(f, why);

	clear_table(feeds);
	}

# Records a report's number and time, and returns T if the report is recent enough to use. A late
# or missing report aborts the feed's sessions.
function accept_report(feed: string, seq: count, clock: double): bool
	{
	local now = current_time();
	local offset = time_to_double(now) - clock;

	if ( ! Spillway::Bridge::is_up() )
		return F;

	if ( feed !in feeds )
		feeds[feed] = Feed($seq=seq - 1, $heard=now, $offset=offset);

	local f = feeds[feed];
	local drifted = f$offset + max_drift * interval_to_double(now - f$heard);
	f$offset = offset < drifted ? offset : drifted;
	local late = offset - f$offset > interval_to_double(max_report_delay);

	if ( late || seq != f$seq + 1 )
		abort_sessions(f, late ? "reports came late" : "reports were lost");

	f$seq = seq;
	f$heard = now;
	return ! late;
	}

function accept_session_report(feed: string, seq: count, clock: double, session: string): bool
	{
	return accept_report(feed, seq, clock) && session in feeds[feed]$sessions;
	}

event Spillway::Bridge::dtn_alive_v1(feed: string, seq: count, clock: double)
	{
	accept_report(feed, seq, clock);
	}

event Spillway::Bridge::dtn_open_v1(feed: string, seq: count, clock: double, session: string,
                                    client: string, server: string, addresses: string, user: string,
                                    subject: string)
	{
	if ( ! accept_report(feed, seq, clock) )
		return;

	local known = feeds[feed]$sessions;

	if ( session in known )
		abort_session(known[session], "another session has its name");
	else if ( |known| >= max_reported_sessions )
		{
		Reporter::net_weird("spillway_too_many_reported_sessions");
		return;
		}

	local source = Spillway::ReportSource($feed=feed, $hosts=set(), $subject=unescape_URI(subject));

	for ( _, host in split_string(addresses, / /) )
		add source$hosts[to_addr(host)];

	# The session counts as secured, so that the sensors decide whether its data connections
	# have TLS.
	known[session] = Session($uid=unique_id("D"), $client=client == "" ? unknown_host : to_addr(client),
	                         $server=to_addr(server), $source=source, $report_delay=max_report_delay,
	                         $greeted=T, $logged_in=T, $secured=T, $user=unescape_URI(user));
	}

event Spillway::Bridge::dtn_command_v1(feed: string, seq: count, clock: double, session: string, text: string)
	{
	if ( accept_session_report(feed, seq, clock, session) )
		command(feeds[feed]$sessions[session], unescape_URI(text));
	}

event Spillway::Bridge::dtn_reply_v1(feed: string, seq: count, clock: double, session: string, code: count,
                                     text: string)
	{
	if ( accept_session_report(feed, seq, clock, session) )
		reply(feeds[feed]$sessions[session], code, unescape_URI(text));
	}

event Spillway::Bridge::dtn_close_v1(feed: string, seq: count, clock: double, session: string, lost: string)
	{
	if ( ! accept_session_report(feed, seq, clock, session) )
		return;

	local s = feeds[feed]$sessions[session];
	delete feeds[feed]$sessions[session];

	if ( lost != "" )
		abort_session(s, unescape_URI(lost));
	else
		close(s, |s$pending| > 0 ? "the control channel closed in mid-command" : "");
	}

event Spillway::Bridge::dtn_lost_v1(feed: string, reason: string)
	{
	if ( feed in feeds )
		abort_sessions(feeds[feed], unescape_URI(reason));

	delete feeds[feed];
	}

event Spillway::Bridge::ping_v1(session: string)
	{
	for ( _, f in feeds )
		if ( current_time() - f$heard > reporter_silence_limit )
			abort_sessions(f, "its reporter has fallen silent");
	}

event Spillway::Bridge::hello_v1(session: string, early_bypass: bool, max_lifetime: double) &priority=5
	{
	abort_feeds("the bridge has started again");
	}

event Spillway::Bridge::lost()
	{
	abort_feeds("the bridge was lost");
	}
