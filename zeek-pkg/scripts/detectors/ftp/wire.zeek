##! Follows the control channels that a sensor reads in clear text.
##!
##! This reads the raw TCP stream. Zeek's FTP analyzer silently drops Telnet sequences and
##! invalid lines, and a path must be judged on exactly the bytes that the server gets.

@load base/protocols/conn/removal-hooks
@load ../connections
@load ./dialogue

module Spillway::FTP;

export {
	## A session with a longer line, or a longer reply, is no longer followed.
	option max_line_length = 32768;

	## How long a control channel may be silent while a transfer runs.
	option busy_timeout = 1day;

	## Raised by a signature when a server greets as an FTP server does, on any port.
	global greeting_seen: event(state: signature_state, data: string);

	## Raised by a signature when a connection that is older than Zeek shows a command.
	global command_seen: event(state: signature_state, data: string);

	## Raised by a signature when a connection that is older than Zeek shows a reply.
	global reply_seen: event(state: signature_state, data: string);

	## Returns T if the connection's handshake was not seen. Those signatures call this.
	global is_midstream: function(state: signature_state, data: string): bool;
}

@load-sigs ./wire.sig

const idle_timeout = 1hr;
const max_skipped_lines = 64;

type Wire: record {
	session: Session;
	# Zeek may take the server for the originator if it has not seen the handshake.
	client_is_orig: bool;
	# How many more lines may be the rest of a reply whose start was missed.
	skippable: count &default=0;
	# The incomplete last line in each direction.
	from_client: string &default="";
	from_server: string &default="";
	# The code and the text so far of a reply that has several lines.
	code: string &default="";
	text: string &default="";
	busy: bool &default=F;
};

redef record connection += {
	spillway_ftp: Wire &optional;
};

# The number of open sessions. While there is none, the handlers for a connection's close are
# disabled.
global sessions = 0;

event zeek_init()
	{
	disable_event_group("spillway-ftp-close");
	}

hook finalize(c: connection)
	{
	if ( --sessions == 0 )
		disable_event_group("spillway-ftp-close");

	close(c$spillway_ftp$session, zeek_is_terminating() ? "" : "the control channel timed out");
	}

function is_midstream(state: signature_state, data: string): bool
	{
	return /^S.*h/ !in state$conn$history;
	}

function resume(w: Wire, why: string)
	{
	w$from_client = w$from_server = w$code = w$text = "";
	w$skippable = max_skipped_lines;
	miss_part(w$session, why);
	}

function start_session(state: signature_state, client_is_orig: bool)
	{
	local c = state$conn;

	if ( c?$spillway_ftp )
		return;

	c$spillway_ftp = Wire($client_is_orig=client_is_orig,
	                      $session=Session($uid=c$uid, $client=client_is_orig ? c$id$orig_h : c$id$resp_h,
	                                       $server=client_is_orig ? c$id$resp_h : c$id$orig_h));
	Conn::register_removal_hook(c, finalize);
	Spillway::examine_frames(c);

	if ( c?$spillway_framing )
		c$spillway_ftp$session$framing = c$spillway_framing;

	if ( ++sessions == 1 )
		enable_event_group("spillway-ftp-close");

	if ( is_midstream(state, "") )
		resume(c$spillway_ftp, "its start was not seen");
	}

event greeting_seen(state: signature_state, data: string)
	{
	start_session(state, T);
	}

event command_seen(state: signature_state, data: string)
	{
	start_session(state, state$is_orig);
	}

event reply_seen(state: signature_state, data: string)
	{
	start_session(state, ! state$is_orig);
	}

hook Spillway::framing_changed(c: connection)
	{
	if ( c?$spillway_ftp && c$spillway_ftp$session?$channel )
		Spillway::report_channel(c$spillway_ftp$session$channel);
	}

function client_line(c: connection, w: Wire, line: string)
	{
	# Servers differ on whether a bare LF ends a command.
	if ( ! ends_with(line, "\r") )
		{
		stop_following(w$session, "a command does not end in CRLF");
		return;
		}

	# Mail servers greet with 220 too.
	if ( ! w$session$logged_in && /^(EHLO|HELO|LHLO)/i in line )
		{
		stop_following(w$session, "it is not FTP");
		return;
		}

	Spillway::note_control_channel(c);
	command(w$session, line[:-1]);
	}

function server_line(w: Wire, line: string)
	{
	line = rstrip(line, "\r");

	if ( w$code == "" && /^[1-6][0-9][0-9]([ \-]|$)/ !in line )
		{
		if ( w$skippable == 0 )
			stop_following(w$session, "a reply is invalid");
		else
			--w$skippable;

		return;
		}

	if ( w$code == "" )
		{
		w$code = line[:3];
		w$text = line[4:];
		}
	else
		w$text += "\n" + line;

	if ( line == w$code || starts_with(line, w$code + " ") )
		{
		reply(w$session, to_count(w$code), w$text);
		w$code = w$text = "";
		}
	}

function stop_reading(c: connection, w: Wire)
	{
	w$from_client = w$from_server = w$text = "";

	if ( w$session$flooded )
		Reporter::conn_weird("spillway_ftp_flood", c, w$session$unreadable, "Spillway");

	if ( ! connection_exists(c$id) )
		return;

	local analyzer = lookup_connection_analyzer_id(c$id, Analyzer::ANALYZER_STREAM_EVENT);

	if ( analyzer != 0 )
		disable_analyzer(c$id, analyzer, F);
	}

event stream_deliver(c: connection, is_orig: bool, data: string)
	{
	if ( ! c?$spillway_ftp || c$spillway_ftp$session?$unreadable )
		return;

	local w = c$spillway_ftp;
	local s = w$session;
	local from_client = is_orig == w$client_is_orig;
	local lines = split_string(( from_client ? w$from_client : w$from_server ) + data, /\n/);

	if ( from_client )
		w$from_client = lines[-1];
	else
		w$from_server = lines[-1];

	for ( _, line in lines[:-1] )
		if ( s?$unreadable )
			break;
		else if ( from_client )
			client_line(c, w, line);
		else
			server_line(w, line);

	if ( |lines[-1]| > max_line_length || |w$text| > max_line_length )
		stop_for_flood(s, "a line or a reply is too long");

	if ( s?$unreadable )
		{
		stop_reading(c, w);
		return;
		}

	# Without a longer timeout, Zeek would forget the control channel during a long transfer.
	local busy = |s$pending| > 0 && s$pending[0]$started;

	if ( busy != w$busy && connection_exists(c$id) )
		set_inactivity_timeout(c$id, busy ? busy_timeout : idle_timeout);

	w$busy = busy;
	}

event stream_undelivered(c: connection, is_orig: bool, seq: count, len: count)
	{
	if ( c?$spillway_ftp )
		resume(c$spillway_ftp, "there is a gap in it");
	}

event connection_finished(c: connection) &group="spillway-ftp-close"
	{
	if ( c?$spillway_ftp )
		close(c$spillway_ftp$session);
	}

# Zeek accepts a reset that the server may never get, so the session may in fact continue.
event connection_reset(c: connection) &group="spillway-ftp-close"
	{
	if ( c?$spillway_ftp )
		close(c$spillway_ftp$session, "the control channel was reset");
	}
