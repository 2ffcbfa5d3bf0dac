##! Feed the control channels that transfer nodes report to their state machines.
##!
##! This runs on the manager. A feed is one unbroken run of a reporter's word.
##! A report that is missing or late might have revoked a shunt, so the feed's
##! sessions are then given up. docs/dtn.md describes the reports.

@load ../../manager/bridge
@load ./dialogue

module Spillway::FTP;

export {
	## A report that has been on its way for longer than this is not believed. A
	## data connection may begin this long before the report that announces it.
	option max_report_delay = 2sec;

	## A reporter that has said nothing for this long is lost.
	option reporter_silence_limit = 4sec;

	## Further sessions of one reporter earn nothing.
	const max_reported_sessions = 4096 &redef;
}

type Feed: record {
	seq: count;
	heard: time;
	# Our clock less the reporter's, at its quickest report.
	offset: double;
	sessions: table[string] of Session &default=table() &ordered;
};

# How fast the two clocks may drift apart.
const max_drift = 0.01;

# The controller allows each of its clients one feed, and has at most 256 clients.
global feeds: table[string] of Feed &ordered;

function give_up(s: Session, why: string)
	{
	lose_sight(s, why);
	close(s);
	}

function lose_sessions(f: Feed, why: string)
	{
	for ( _, s in f$sessions )
		give_up(s, why);

	clear_table(f$sessions);
	}

function lose_feeds(why: string)
	{
	for ( _, f in feeds )
		lose_sessions(f, why);

	clear_table(feeds);
	}

# Whether this report can be believed.
function hear_feed(feed: string, seq: count, clock: double): bool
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
		lose_sessions(f, late ? "reports came late" : "reports were lost");

	f$seq = seq;
	f$heard = now;
	return ! late;
	}

function hear_session(feed: string, seq: count, clock: double, session: string): bool
	{
	return hear_feed(feed, seq, clock) && session in feeds[feed]$sessions;
	}

event Spillway::Bridge::dtn_alive_v1(feed: string, seq: count, clock: double)
	{
	hear_feed(feed, seq, clock);
	}

event Spillway::Bridge::dtn_open_v1(feed: string, seq: count, clock: double, session: string,
                                    client: string, server: string, addresses: string, user: string,
                                    subject: string)
	{
	if ( ! hear_feed(feed, seq, clock) )
		return;

	local known = feeds[feed]$sessions;

	if ( session in known )
		give_up(known[session], "another session has its name");
	else if ( |known| >= max_reported_sessions )
		{
		Reporter::net_weird("spillway_too_many_reported_sessions");
		return;
		}

	local source = Spillway::Source($feed=feed, $hosts=set(), $subject=unescape_URI(subject));

	for ( _, host in split_string(addresses, / /) )
		add source$hosts[to_addr(host)];

	# Whether data connections have TLS is left for the sensors to see.
	known[session] = Session($uid=unique_id("D"), $client=client == "" ? unknown_host : to_addr(client),
	                         $server=to_addr(server), $source=source, $lead=max_report_delay,
	                         $greeted=T, $logged_in=T, $secured=T, $user=unescape_URI(user));
	}

event Spillway::Bridge::dtn_command_v1(feed: string, seq: count, clock: double, session: string, text: string)
	{
	if ( hear_session(feed, seq, clock, session) )
		command(feeds[feed]$sessions[session], unescape_URI(text));
	}

event Spillway::Bridge::dtn_reply_v1(feed: string, seq: count, clock: double, session: string, code: count,
                                     text: string)
	{
	if ( hear_session(feed, seq, clock, session) )
		reply(feeds[feed]$sessions[session], code, unescape_URI(text));
	}

event Spillway::Bridge::dtn_close_v1(feed: string, seq: count, clock: double, session: string, lost: string)
	{
	if ( ! hear_session(feed, seq, clock, session) )
		return;

	local s = feeds[feed]$sessions[session];
	delete feeds[feed]$sessions[session];

	if ( lost != "" )
		give_up(s, unescape_URI(lost));
	else
		close(s, |s$pending| > 0 ? "the control channel closed in mid-command" : "");
	}

event Spillway::Bridge::dtn_lost_v1(feed: string, reason: string)
	{
	if ( feed in feeds )
		lose_sessions(feeds[feed], unescape_URI(reason));

	delete feeds[feed];
	}

event Spillway::Bridge::ping_v1(session: string)
	{
	for ( _, f in feeds )
		if ( current_time() - f$heard > reporter_silence_limit )
			lose_sessions(f, "its reporter has fallen silent");
	}

event Spillway::Bridge::hello_v1(session: string, early_bypass: bool, max_lifetime: double) &priority=5
	{
	lose_feeds("the bridge has started again");
	}

event Spillway::Bridge::lost()
	{
	lose_feeds("the bridge was lost");
	}
