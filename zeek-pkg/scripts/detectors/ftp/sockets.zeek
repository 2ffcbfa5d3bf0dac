##! Makes a data channel of the connections that a transfer node's reporter has found among a
##! session's own sockets. Such a channel owns those connections and no others.

@load ./reported

module Spillway::FTP;

# The most connections that one channel remembers. It is then replaced by a new one.
const max_channel_sockets = 1024;

type Sockets: table[addr, port, addr, port] of time;

# Parses four words for each connection: the node's address and port, and then the peer's.
function parse_sockets(text: string, until: time): Sockets
	{
	local sockets: Sockets;
	local words = split_string(text, / /);
	local i = 0;

	while ( i + 4 <= |words| )
		{
		local own = to_port(words[i + 1] + "/tcp");
		local other = to_port(words[i + 3] + "/tcp");

		# A client can have the server connect anywhere, but a data channel below port 1024
		# earns nothing.
		if ( own >= 1024/tcp && other >= 1024/tcp )
			sockets[to_addr(words[i]), own, to_addr(words[i + 2]), other] = until;

		i += 4;
		}

	return sockets;
	}

# Returns the session's channel if it has one of these connections, or else a new channel.
function channel_for(s: Session, sockets: Sockets): Spillway::ChannelReport
	{
	if ( s?$channel && s$channel?$sockets && |s$channel$sockets| < max_channel_sockets )
		for ( [own_h, own_p, other_h, other_p] in sockets )
			if ( [own_h, own_p, other_h, other_p] in s$channel$sockets )
				return s$channel;

	retire_channel(s);
	return s$channel = Spillway::ChannelReport($id=fmt("%s-%d", s$uid, ++s$announcements), $uid=s$uid,
	    $client=s$client, $server=s$server, $listeners=vector(), $sockets=table(), $passive=T, $secured=T,
	    $announced=network_time() - s$report_delay, $user=s$user, $source=s$source);
	}

# The kernel does not tell which end accepted a connection, so both are listed.
function add_sockets(channel: Spillway::ChannelReport, sockets: Sockets)
	{
	local listed: set[Spillway::Endpoint];

	for ( _, known in channel$listeners )
		add listed[known];

	for ( [own_h, own_p, other_h, other_p], until in sockets )
		{
		channel$sockets[own_h, own_p, other_h, other_p] = until;

		for ( _, end in vector(Spillway::Endpoint($h=own_h, $p=own_p), Spillway::Endpoint($h=other_h, $p=other_p)) )
			if ( end !in listed )
				{
				add listed[end];
				channel$listeners += end;
				}
		}
	}

event Spillway::Bridge::dtn_transfer_v1(feed: string, seq: count, clock: double, session: string, paths: string,
                                        verified: bool, direction: string, size: count, connections: string)
	{
	if ( ! accept_session_report(feed, seq, clock, session) )
		return;

	local s = feeds[feed]$sessions[session];
	local sockets = parse_sockets(connections, network_time() + s$report_delay);

	if ( |sockets| == 0 || s?$unreadable )
		return;

	local channel = channel_for(s, sockets);
	local serials: table[string] of count;

	for ( _, earlier in channel$commands )
		serials[earlier$path$literal] = earlier$serial;

	add_sockets(channel, sockets);
	channel$size = size;
	channel$commands = vector();

	for ( _, text in split_string(paths, / /) )
		{
		local path = Spillway::Paths::resolve(Spillway::Paths::unknown("", "unknown"), unescape_URI(text));
		channel$commands += Spillway::Command($path=path, $listing=! verified,
		                                      $serial=path$literal in serials ? serials[path$literal] : ++s$transfers);

		if ( direction != "" )
			channel$commands[-1]$download = direction == "send";
		}

	Spillway::report_channel(channel);
	}
