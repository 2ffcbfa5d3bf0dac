##! Reports a session's data channel and its transfers to the manager whenever they change.

@load ./session
@load ./syntax

module Spillway::FTP;

export {
	## Stops following a session because part of it cannot be read. Its data channel
	## then gets no bypass or whitelist.
	global stop_following: function(s: Session, why: string);

	## Notes that part of a session was missed. Its data channel then gets no bypass or
	## whitelist, but later ones can under a policy that needs no user or path.
	global miss_part: function(s: Session, why: string);

	## Ends a session. If *doubt* is given, it says why the session may only seem to
	## have ended, and the user and the paths become unknown.
	global close: function(s: Session, doubt: string &default="");
}

function command_for(s: Session, p: Pending, request: Request, can_resolve: bool): Spillway::Command
	{
	local sent = request?$path ? request$path : p$arg;
	local path = Spillway::Paths::unknown(sent, "a command ahead of it may change what the path means");

	if ( ! p?$path && can_resolve )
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

# Returns the queued transfers that will use the current data channel.
function queued_commands(s: Session): vector of Spillway::Command
	{
	local commands: vector of Spillway::Command;
	local cwd_may_change = F;
	local tainting = F;

	for ( _, p in s$pending )
		{
		if ( p$verb in active_verbs || p$verb in passive_verbs )
			break;

		cwd_may_change = cwd_may_change || p$verb in directory_verbs;
		tainting = tainting || ! is_harmless(p$verb, p$arg);

		if ( p$serial == 0 )
			next;

		local request = parse_transfer(p$verb, p$arg, s$client);

		if ( ( s$delayed || request$announces ) && ! p$started )
			break;

		local relative = ! request?$path || /^\// !in request$path;
		commands += command_for(s, p, request, ! tainting && ! ( cwd_may_change && relative ));
		}

	return commands;
	}

# Reports the data channel if its transfers or their size have changed. *failed* says that the
# last transfer has just failed.
function report_commands(s: Session, failed: bool &default=F)
	{
	if ( ! s?$channel )
		return;

	local commands = queued_commands(s);

	if ( s?$last && ( failed || |commands| == 0 ) )
		commands[0:0] = vector(s$last);

	if ( s$next_size <= s$channel$size && |commands| == |s$channel$commands| &&
	     cat(commands) == cat(s$channel$commands) )
		return;

	if ( |commands| > 0 && s$next_size > s$channel$size )
		s$channel$size = s$next_size;

	s$channel$commands = commands;
	s$channel$secured = s$secured;
	Spillway::report_channel(s$channel);
	}

function retire_channel(s: Session)
	{
	if ( ! s?$channel )
		return;

	s$channel$retired = network_time();
	Spillway::report_channel(s$channel);
	delete s$channel;
	delete s$last;
	}

function give_up_channel(s: Session, why: string)
	{
	s$pending = vector();

	if ( s?$channel )
		{
		s$channel$ineligible = "the control channel cannot be followed: " + why;
		Spillway::report_channel(s$channel);
		}
	}

function stop_following(s: Session, why: string)
	{
	if ( s?$unreadable )
		return;

	s$unreadable = why;
	give_up_channel(s, why);
	}

function miss_part(s: Session, why: string)
	{
	if ( s?$unreadable )
		return;

	# The missed part may have had another login, a rename or a link.
	s$missed = why;
	s$taint = "part of the control channel was missed: " + why;
	s$greeted = T;
	delete s$user;
	give_up_channel(s, why);
	}

function stop_for_flood(s: Session, why: string)
	{
	s$flooded = T;
	stop_following(s, why);
	}

function close(s: Session, doubt: string)
	{
	if ( s?$channel && doubt != "" )
		{
		delete s$channel$user;

		for ( _, c in s$channel$commands )
			c$path = Spillway::Paths::unknown(c$path$literal, doubt);
		}

	retire_channel(s);

	if ( ! s?$unreadable )
		s$unreadable = "it is closed";
	}

# Replaces the session's data channel with a new one on these listeners, and reports both.
function announce(s: Session, listeners: Endpoints, passive: bool, since: time, peer_known: bool)
	{
	if ( ++s$unused > max_unused_channels )
		{
		stop_for_flood(s, "too many data channels were announced and not used");
		return;
		}

	retire_channel(s);
	s$delayed = F;

	if ( |listeners| == 0 || ! ( s$logged_in || s?$missed ) )
		return;

	local channel = Spillway::ChannelReport($id=fmt("%s-%d", s$uid, ++s$announcements), $uid=s$uid,
	                                  $listeners=listeners, $passive=passive, $announced=since - s$report_delay,
	                                  $secured=s$secured, $commands=vector(),
	                                  $client=s$client, $server=s$server, $framing=s$framing);

	# Many clients ignore a passive address that is not the server's own.
	if ( passive && |listeners| == 1 && listeners[0]$h != s$server )
		channel$listeners += Spillway::Endpoint($h=s$server, $p=listeners[0]$p);
	else if ( peer_known && ! ( passive && s$client == unknown_host ) )
		channel$peer = passive ? s$client : s$server;

	for ( _, listener in listeners )
		if ( listener$p < 1024/tcp )
			channel$ineligible = "the announced port is below 1024";

	if ( s?$user )
		channel$user = s$user;

	if ( s?$source )
		channel$source = s$source;

	s$channel = channel;
	channel$commands = queued_commands(s);
	Spillway::report_channel(channel);
	}
