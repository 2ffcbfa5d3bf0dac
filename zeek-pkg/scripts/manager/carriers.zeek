##! Tell each connection's worker which shunt carries it, and at its close how
##! many bytes the switch counted. shunted-connections.zeek is the other half.

@load ./state

module Spillway;

redef record Shunt += {
	# Closed connections that wait for its count.
	awaited_by: vector of Flow &optional;
};

redef record Flow += {
	# The id of the last of its carriers that was installed.
	last_installed: string &default="";
};

function count_ended_carriers(f: Flow)
	{
	local unsettled: vector of Shunt;

	for ( _, s in f$carriers )
		if ( ! s$ended )
			unsettled += s;
		else if ( s?$bytes )
			f$bytes = s$bytes + ( f?$bytes ? f$bytes : 0 );

	f$carriers = unsettled;
	}

function set_carrier(f: Flow, s: Shunt)
	{
	if ( f?$carrier && f$carrier$id == s$id )
		return;

	if ( f?$carrier && f$carrier$installed )
		f$last_installed = f$carrier$id;

	count_ended_carriers(f);
	f$carrier = s;
	f$carriers += s;

	local sighting = f$sighting;
	local hidden = grants(s$request$action);

	if ( Cluster::is_enabled() )
		Cluster::publish(Cluster::node_topic(f$node), shunt_began, sighting$id, s$id, hidden);
	else
		event Spillway::shunt_began(sighting$id, s$id, hidden);
	}

function clear_carrier(f: Flow)
	{
	if ( ! f?$carrier )
		return;

	local s = f$carrier;
	delete f$carrier;

	if ( s$installed )
		f$last_installed = s$id;
	else if ( s$sent && s$ended && Cluster::is_enabled() )
		Cluster::publish(Cluster::node_topic(f$node), shunt_never_began, f$sighting$id, f$last_installed);
	else if ( s$sent && s$ended )
		event Spillway::shunt_never_began(f$sighting$id, f$last_installed);

	if ( Cluster::is_enabled() )
		Cluster::publish(Cluster::node_topic(f$node), shunt_ceased, f$sighting$id);
	else
		event Spillway::shunt_ceased(f$sighting$id);
	}

function send_tally(f: Flow)
	{
	for ( _, s in f$carriers )
		if ( s?$bytes )
			f$bytes = s$bytes + ( f?$bytes ? f$bytes : 0 );

	local bytes = f?$bytes ? f$bytes : 0;

	if ( Cluster::is_enabled() )
		Cluster::publish(Cluster::node_topic(f$node), shunt_tallied, f$sighting$uid, f?$bytes, bytes);
	else
		event Spillway::shunt_tallied(f$sighting$uid, f?$bytes, bytes);
	}

# The connection has closed. Its last shunt may go on, for the sake of other streams.
function tally(f: Flow)
	{
	if ( |f$carriers| == 0 )
		return;

	local s = f$carriers[-1];

	if ( s$ended || ! Spillway::Bridge::is_up() )
		{
		send_tally(f);
		return;
		}

	if ( ! s?$awaited_by )
		s$awaited_by = vector();

	s$awaited_by += f;

	# Asking again changes nothing, and the answer has the count so far.
	if ( is_live(s) && |s$awaited_by| == 1 )
		tell(s, T);
	}

hook shunt_heard_of(s: Shunt)
	{
	if ( ! s?$awaited_by )
		return;

	for ( _, f in s$awaited_by )
		send_tally(f);

	delete s$awaited_by;
	}
