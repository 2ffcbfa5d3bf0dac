##! Pairs a control channel's commands with their replies, and applies them to the session.
##!
##! Commands and replies come as plain values, from wire.zeek or reported.zeek. A command
##! that could revoke a shunt counts from the moment it is seen. Any other counts only once
##! the server has accepted it.

@load ./channels

module Spillway::FTP;

export {
	## Applies one line from the client, without its line end, to the session.
	global command: function(s: Session, line: string);

	## Applies one whole reply from the server to the session. *text* does not include
	## the code.
	global reply: function(s: Session, code: count, text: string);
}

function command(s: Session, line: string)
	{
	if ( s?$unreadable )
		return;

	local parts = split_string1(lstrip(line, " \t"), /[ \t]+/);

	if ( parts[0] != /[A-Za-z][A-Za-z0-9]{2,7}/ )
		{
		stop_following(s, "a command is invalid");
		return;
		}

	if ( |s$pending| >= max_pending_commands )
		{
		stop_for_flood(s, "too many commands are unanswered");
		return;
		}

	local p = Pending($verb=to_upper(parts[0]), $arg="", $sent=network_time());

	# A long argument is cut to one byte over the limit, so that it still cannot pass for a
	# path.
	if ( |parts| == 2 && p$verb != "PASS" )
		p$arg = parts[1][:Spillway::Paths::max_length + 1];

	if ( is_transfer(p$verb) && |p$arg| > Spillway::Paths::max_length )
		{
		stop_following(s, "a transfer command is too long");
		return;
		}

	if ( is_transfer(p$verb) )
		p$serial = ++s$transfers;

	if ( p$verb == "RETR" && s?$sized && s$sized == p$arg )
		s$next_size = s$size;

	s$pending += p;

	if ( p$serial > 0 )
		report_commands(s);
	}

function on_login(s: Session, p: Pending, code: count)
	{
	if ( p$verb == "USER" )
		{
		# Some servers reply 230 to a second login, but keep the first account.
		if ( s$logged_in && code < 400 )
			stop_following(s, "it logs in a second time");

		if ( s$logged_in )
			return;

		delete s$user;

		if ( code < 400 && ! s?$missed && p$arg == /[\x20-\x7e]{1,256}/ )
			s$user = strip(p$arg);
		}

	if ( code == 230 )
		s$logged_in = T;
	}

function on_accepted(s: Session, p: Pending, code: count, text: string)
	{
	if ( p$verb in active_verbs )
		announce(s, parse_active(p$arg, s$client), F, p$sent, p$verb != "SPOR");
	else if ( p$verb in passive_verbs && ( code == 227 || code == 229 ) )
		announce(s, parse_passive(text, s$server), T, network_time(), p$verb != "SPAS");
	else if ( p$verb in passive_verbs )
		s$delayed = T;
	else if ( p$verb in directory_verbs )
		s$cwd = Spillway::Paths::resolve(s$cwd, /CWD/ in p$verb ? ( p$arg == "" ? "~" : p$arg ) : "..");
	else if ( p$verb == "PWD" || p$verb == "XPWD" )
		s$cwd = Spillway::Paths::resolve(Spillway::Paths::unknown("", "unknown"), parse_quoted(text));
	else if ( p$verb == "ALLO" )
		s$next_size = parse_size(p$arg);
	else if ( p$verb == "SIZE" )
		{
		s$sized = p$arg;
		s$size = parse_size(text);
		}
	else if ( p$verb in securing_verbs )
		s$secured = s$secured || strip(to_upper(p$arg)) !in set("N", "C");
	else if ( ! is_harmless(p$verb, p$arg) )
		s$taint = fmt("the session has renamed, linked or remapped something (%s)", p$verb);
	}

function on_progress(s: Session, p: Pending, code: count, text: string)
	{
	local request = parse_transfer(p$verb, p$arg, s$client);
	local first = ! p$started;
	p$started = T;
	s$delayed = F;

	if ( code == 127 || code == 129 )
		announce(s, parse_passive(text, s$server), T, network_time(), /[Ss]triped/ !in text);
	else if ( first && |request$listeners| > 0 )
		announce(s, request$listeners, F, p$sent, T);

	local size = match_pattern(text, /\([0-9]+ bytes\)\.?$/);

	if ( code == 150 && size$matched )
		s$next_size = parse_size(size$str[1:]);

	report_commands(s);
	}

function on_finished(s: Session, p: Pending, code: count)
	{
	local request = parse_transfer(p$verb, p$arg, s$client);
	s$next_size = 0;

	if ( ( s$delayed || request$announces ) && ! p$started && code >= 400 )
		return;

	s$last = command_for(s, p, request, T);
	s$last$finished = network_time();

	if ( code < 300 )
		s$unused = 0;

	# After a failure the data channel stays open, and Zeek cannot know what it carries next.
	if ( code >= 300 )
		s$last$path = Spillway::Paths::unknown(s$last$path$literal, "the command failed");
	}

# Returns the index of the pending command that a final reply answers, or -1 if that is uncertain.
# Some servers answer or refuse other commands during a transfer, and such a reply must not be
# taken for its end.
function answered(s: Session, code: count): int
	{
	local first = s$pending[0];

	if ( ! first$started )
		return code == 226 && first$serial == 0 && first$verb != "ABOR" ? -1 : 0;

	if ( code == 226 || code == 250 )
		return 0;

	if ( code >= 400 )
		return |s$pending| == 1 || s$pending[1]$verb == "ABOR" ? 0 : -1;

	for ( i, p in s$pending )
		if ( p$verb == "NOOP" || p$verb == "STAT" )
			return i;

	return -1;
	}

# Handles a reply that fits no pending command. If part of the session was missed, the reply may
# answer a command in that part, but an announcement since then may have been paired wrongly.
function on_stray_reply(s: Session, why: string)
	{
	if ( ! s?$missed )
		stop_following(s, why);
	else if ( s?$channel && ! s$channel?$ineligible )
		give_up_channel(s, why);
	}

function reply(s: Session, code: count, text: string)
	{
	if ( s?$unreadable )
		return;

	if ( ! s$greeted )
		{
		s$greeted = code >= 200;
		return;
		}

	if ( code == 221 || code == 421 )
		{
		close(s, code == 221 || |s$pending| == 0 ? "" : "the server broke off");
		return;
		}

	# These replies are markers, which only show the progress of a transfer or a checksum.
	if ( code >= 110 && code < 120 )
		return;

	if ( |s$pending| == 0 )
		{
		on_stray_reply(s, "a reply answers no command");
		return;
		}

	if ( code < 200 )
		{
		if ( s$pending[0]$serial == 0 )
			{
			on_stray_reply(s, "an unknown command starts a transfer");
			return;
			}

		on_progress(s, s$pending[0], code, text);
		return;
		}

	local i = answered(s, code);

	if ( i < 0 )
		{
		on_stray_reply(s, "replies come out of order");
		return;
		}

	local p = s$pending[i];
	s$pending[i:i + 1] = vector();

	if ( p$serial > 0 )
		on_finished(s, p, code);
	else if ( p$verb == "USER" || p$verb == "PASS" || p$verb == "ACCT" )
		on_login(s, p, code);
	else if ( p$verb == "AUTH" && code < 400 )
		stop_following(s, "it is encrypted");
	else if ( p$verb == "REIN" && code < 400 )
		stop_following(s, "it starts over");
	else if ( code < 300 )
		on_accepted(s, p, code, text);

	if ( ! s?$unreadable )
		report_commands(s, p$serial > 0 && code >= 300);
	}
