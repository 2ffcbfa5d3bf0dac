##! Tells each connection's worker which shunt carries the connection and, when it closes,
##! how many bytes the switch counted. sensor/shunted-connections.zeek handles these
##! messages.

@load ./state

module Spillway;

redef record Shunt += {
	# The closed connections that wait for this shunt's byte count.
	awaited_by: vector of Flow &optional;
};

redef record Flow += {
	# The id of the connection's last shunt that was installed.
	last_installed: string &default="";
};

# A service's count is that of a great many connections, so it is left out.
function add_count(f: Flow, s: Shunt)
	{
	if ( s?$bytes && ! s$request$service )
		f$bytes = s$bytes + ( f?$bytes ? f$bytes : 0 );
	}

function count_ended_shunts(f: Flow)
	{
	local unended: vector of Shunt;

	for ( _, s in f$uncounted_shunts )
		if ( ! s$ended )
			unended += s;
		else
			add_count(f, s);

	f$uncounted_shunts = unended;
	}

function set_active_shunt(f: Flow, s: Shunt)
	{
	if ( f?$active_shunt && f$active_shunt$id == s$id )
		return;

	if ( f?$active_shunt && f$active_shunt$installed )
		f$last_installed = f$active_shunt$id;

	count_ended_shunts(f);
	f$active_shunt = s;
	f$uncounted_shunts += s;
	send_shunt_began(f$node, f$report$id, s$id, grants(s$request$action), s$requested);
	}

function clear_active_shunt(f: Flow)
	{
	if ( ! f?$active_shunt )
		return;

	local s = f$active_shunt;
	delete f$active_shunt;

	if ( s$installed )
		f$last_installed = s$id;
	else if ( s$sent && s$ended )
		send_shunt_never_began(f$node, f$report$id, f$last_installed);

	send_shunt_ceased(f$node, f$report$id);
	}

function send_byte_count(f: Flow)
	{
	for ( _, s in f$uncounted_shunts )
		add_count(f, s);

	send_shunt_counted(f$node, f$report$uid, f?$bytes, f?$bytes ? f$bytes : 0);
	}

# Sends a closed connection's byte count to its worker, once the controller has given the current
# count. The connection's last shunt may continue for other streams.
function request_byte_count(f: Flow)
	{
	if ( |f$uncounted_shunts| == 0 )
		return;

	local s = f$uncounted_shunts[-1];

	if ( s$ended || s$request$service || ! controller_reachable() )
		{
		send_byte_count(f);
		return;
		}

	if ( ! s?$awaited_by )
		s$awaited_by = vector();

	s$awaited_by += f;

	# Repeating the request changes nothing, and the outcome has the count so far.
	if ( is_live(s) && |s$awaited_by| == 1 )
		send_state(s, T);
	}

hook shunt_updated(s: Shunt)
	{
	if ( ! s?$awaited_by )
		return;

	for ( _, f in s$awaited_by )
		send_byte_count(f);

	delete s$awaited_by;
	}
