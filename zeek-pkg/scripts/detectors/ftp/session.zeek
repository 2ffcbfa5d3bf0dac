##! The state of one FTP or GridFTP control channel.
##!
##! It takes commands and replies as plain values, wherever they come from, and
##! reports each data channel whenever what is known of it changes. A command
##! counts from the moment it is seen if it could revoke a shunt, and otherwise
##! only once the server has accepted it.

@load ../../policy/paths
@load ./syntax

module Spillway::FTP;

export {
	## A session with more unanswered commands than this is no longer followed.
	option max_pending_commands = 256;

	## Nor is one that announces more data channels than this in a row, and
	## completes no transfer on them.
	option max_unused_channels = 64;

	## A command that the server has not finished with.
	type Pending: record {
		verb: string;
		arg: string;
		sent: time;
		serial: count &default=0;
		## The server has begun the transfer.
		started: bool &default=F;
		## Set once nothing ahead in the queue can change it.
		path: Spillway::Path &optional;
	};

	## One control channel. Only the first three fields are the caller's to set.
	type Session: record {
		uid: string;
		client: addr;
		server: addr;
		## Why the dialogue is no longer followed.
		blind: string &optional;
		## The reason is one of the limits above.
		flooded: bool &default=F;
		greeted: bool &default=F;
		logged_in: bool &default=F;
		user: string &optional;
		cwd: Spillway::Path &default=Spillway::Paths::unknown("", "unknown");
		## Why paths no longer tell which file is meant.
		taint: string &optional;
		secured: bool &default=F;
		## The next transfer will be told its data channel by the server.
		delayed: bool &default=F;
		next_size: count &default=0;
		## The last file that SIZE was asked about, and the answer.
		sized: string &optional;
		size: count &default=0;
		transfers: count &default=0;
		announcements: count &default=0;
		unused: count &default=0;
		pending: vector of Pending &default=vector();
		channel: Spillway::Channel &optional;
		last: Spillway::Command &optional;
	};

	## Take a line from the client, without its line end.
	global command: function(s: Session, line: string);

	## Take a whole reply from the server; *text* is without the code.
	global reply: function(s: Session, code: count, text: string);

	## Part of the dialogue is hidden. Nothing more is granted on its word.
	global lose_sight: function(s: Session, why: string);

	## The control channel is over. If *doubt* is given, it may only seem so.
	global close: function(s: Session, doubt: string &default="");
}

const active_verbs = set("PORT", "EPRT", "SPOR");
const passive_verbs = set("PASV", "EPSV", "SPAS");
const moving_verbs = set("CWD", "XCWD", "CDUP", "XCUP");
const securing_verbs = set("DCAU", "DCSC", "PROT");

# These cannot make a path mean another file. Whatever is not listed here might:
# RNTO, SITE SYMLINKTO and SITE CHROOT, and any that we have never heard of.
const harmless_verbs = set("ABOR", "ACCT", "ALLO", "AUTH", "CKSM", "CLNT", "CSID", "DELE", "FEAT",
                           "HASH", "HELP", "HOST", "LANG", "MDTM", "MFMT", "MKD", "MLSC", "MLST",
                           "MODE", "NOOP", "OPTS", "PASS", "PBSZ", "PRET", "PWD", "QUIT", "REST",
                           "RMD", "RNFR", "SBUF", "SCKS", "SIZE", "STAT", "STRU", "SYST", "TREV",
                           "TYPE", "USER", "XMKD", "XPWD", "XRMD") |
    active_verbs | passive_verbs | moving_verbs | securing_verbs | downloads | uploads | listings;
const harmless_site = /^(HELP|CLIENTINFO|TASKID|VERSION|WHOAMI|CHMOD|CHGRP|UTIME|UMASK|IDLE|RDEL|TRNC)( |$)/i |
    /^(SYMLINKFROM|STORATTR|[A-Z]*BUF(SIZE|SIZ|SZ)?)( |$)/i;

function is_harmless(p: Pending): bool
	{
	return p$verb in harmless_verbs || ( p$verb == "SITE" && harmless_site in p$arg );
	}

function command_for(s: Session, p: Pending, request: Request, settled: bool): Spillway::Command
	{
	local sent = request?$path ? request$path : p$arg;
	local path = Spillway::Paths::unknown(sent, "a command ahead of it may change what the path means");

	if ( ! p?$path && settled )
		{
		if ( ! request?$path )
			p$path = Spillway::Paths::unknown(sent, "the command does not name its file plainly");
		else if ( s?$taint )
			p$path = Spillway::Paths::unknown(sent, s$taint);
		else
			p$path = Spillway::Paths::resolve(s$cwd, sent);
		}

	return Spillway::Command($serial=p$serial, $download=request$download, $listing=request$listing,
	                         $path=p?$path ? p$path : path);
	}

# The queued transfers that will use the present channel.
function queued_commands(s: Session): vector of Spillway::Command
	{
	local commands: vector of Spillway::Command;
	local moving = F;
	local tainting = F;

	for ( _, p in s$pending )
		{
		if ( p$verb in active_verbs || p$verb in passive_verbs )
			break;

		moving = moving || p$verb in moving_verbs;
		tainting = tainting || ! is_harmless(p);

		if ( p$serial == 0 )
			next;

		local request = parse_transfer(p$verb, p$arg, s$client);

		if ( ( s$delayed || request$announces ) && ! p$started )
			break;

		local relative = ! request?$path || /^\// !in request$path;
		commands += command_for(s, p, request, ! tainting && ! ( moving && relative ));
		}

	return commands;
	}

function publish(s: Session, failed: bool &default=F)
	{
	if ( ! s?$channel )
		return;

	local commands = queued_commands(s);

	if ( s?$last && ( failed || |commands| == 0 ) )
		commands[0:0] = vector(s$last);

	if ( cat(commands) == cat(s$channel$commands) && s$next_size <= s$channel$size )
		return;

	if ( |commands| > 0 && s$next_size > s$channel$size )
		s$channel$size = s$next_size;

	s$channel$commands = commands;
	s$channel$secured = s$secured;
	Spillway::report_channel(s$channel);
	}

function retire(s: Session)
	{
	if ( ! s?$channel )
		return;

	s$channel$retired = network_time();
	Spillway::report_channel(s$channel);
	delete s$channel;
	delete s$last;
	}

function lose_sight(s: Session, why: string)
	{
	if ( s?$blind )
		return;

	s$blind = why;
	s$pending = vector();

	if ( s?$channel )
		{
		s$channel$barred = "the control channel cannot be followed: " + why;
		Spillway::report_channel(s$channel);
		}
	}

function flood(s: Session, why: string)
	{
	s$flooded = T;
	lose_sight(s, why);
	}

function close(s: Session, doubt: string)
	{
	if ( s?$channel && doubt != "" )
		{
		delete s$channel$user;

		for ( _, c in s$channel$commands )
			c$path = Spillway::Paths::unknown(c$path$literal, doubt);
		}

	retire(s);

	if ( ! s?$blind )
		s$blind = "it is closed";
	}

function announce(s: Session, listeners: Endpoints, passive: bool, since: time, peer_known: bool)
	{
	if ( ++s$unused > max_unused_channels )
		{
		flood(s, "too many data channels were announced and not used");
		return;
		}

	retire(s);
	s$delayed = F;

	if ( |listeners| == 0 || ! s$logged_in )
		return;

	local channel = Spillway::Channel($id=fmt("%s-%d", s$uid, ++s$announcements), $uid=s$uid,
	                                  $listeners=listeners, $passive=passive, $announced=since,
	                                  $secured=s$secured, $commands=vector(),
	                                  $client=s$client, $server=s$server);

	# Many clients ignore a passive address that is not the server's own.
	if ( passive && |listeners| == 1 && listeners[0]$h != s$server )
		channel$listeners += Spillway::Endpoint($h=s$server, $p=listeners[0]$p);
	else if ( peer_known )
		channel$peer = passive ? s$client : s$server;

	for ( _, listener in listeners )
		if ( listener$p < 1024/tcp )
			channel$barred = "the announced port is below 1024";

	if ( s?$user )
		channel$user = s$user;

	s$channel = channel;
	channel$commands = queued_commands(s);
	Spillway::report_channel(channel);
	}

function command(s: Session, line: string)
	{
	if ( s?$blind )
		return;

	local parts = split_string1(lstrip(line, " \t"), /[ \t]+/);

	if ( parts[0] != /[A-Za-z][A-Za-z0-9]{2,7}/ )
		{
		lose_sight(s, "a command is invalid");
		return;
		}

	if ( |s$pending| >= max_pending_commands )
		{
		flood(s, "too many commands are unanswered");
		return;
		}

	local p = Pending($verb=to_upper(parts[0]), $arg="", $sent=network_time());

	# What is cut is still too long to be taken for a path.
	if ( |parts| == 2 && p$verb != "PASS" )
		p$arg = parts[1][:Spillway::Paths::max_length + 1];

	if ( is_transfer(p$verb) && |p$arg| > Spillway::Paths::max_length )
		{
		lose_sight(s, "a transfer command is too long");
		return;
		}

	if ( is_transfer(p$verb) )
		p$serial = ++s$transfers;

	if ( p$verb == "RETR" && s?$sized && s$sized == p$arg )
		s$next_size = s$size;

	s$pending += p;

	if ( p$serial > 0 )
		publish(s);
	}

function on_login(s: Session, p: Pending, code: count)
	{
	if ( p$verb == "USER" )
		{
		# Some servers say 230 to a second login, and stay with the first.
		if ( s$logged_in && code < 400 )
			lose_sight(s, "it logs in a second time");

		if ( s$logged_in )
			return;

		delete s$user;

		if ( code < 400 && p$arg == /[\x20-\x7e]{1,256}/ )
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
	else if ( p$verb in moving_verbs )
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
	else if ( ! is_harmless(p) )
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

	publish(s);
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

	# The channel stays open, and what it carries next is anyone's guess.
	if ( code >= 300 )
		s$last$path = Spillway::Paths::unknown(s$last$path$literal, "the command failed");
	}

# The command that a final reply answers; -1 if that is uncertain. Some servers
# answer or refuse other commands in mid-transfer, which must not pass for its end.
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

function reply(s: Session, code: count, text: string)
	{
	if ( s?$blind )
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

	# Markers tell how far a transfer or a checksum has come.
	if ( code >= 110 && code < 120 )
		return;

	if ( |s$pending| == 0 )
		{
		lose_sight(s, "a reply answers no command");
		return;
		}

	if ( code < 200 )
		{
		if ( s$pending[0]$serial == 0 )
			{
			lose_sight(s, "an unknown command starts a transfer");
			return;
			}

		on_progress(s, s$pending[0], code, text);
		return;
		}

	local i = answered(s, code);

	if ( i < 0 )
		{
		lose_sight(s, "replies come out of order");
		return;
		}

	local p = s$pending[i];
	s$pending[i:i + 1] = vector();

	if ( p$serial > 0 )
		on_finished(s, p, code);
	else if ( p$verb == "USER" || p$verb == "PASS" || p$verb == "ACCT" )
		on_login(s, p, code);
	else if ( p$verb == "AUTH" && code < 400 )
		lose_sight(s, "it is encrypted");
	else if ( p$verb == "REIN" && code < 400 )
		lose_sight(s, "it starts over");
	else if ( code < 300 )
		on_accepted(s, p, code, text);

	if ( ! s?$blind )
		publish(s, p$serial > 0 && code >= 300);
	}
