##! Watches the TCP connections whose hosts and port a policy names with the trigger HANDSHAKE or
##! the scope SERVICE.
##!
##! A service's connection is reported once it is long enough to be measured, or once the service
##! has a shunt. So the manager spends nothing on the many that end sooner.

@load ./fingerprints

module Spillway;

global handshake_policies: vector of Policy;
global service_policies: vector of Policy;

# The services whose connections the manager wants to know of at once.
global shunted_services: set[addr, addr, port];

# The latest connections of the other services, which are reported if their service gets a shunt.
# Some have closed, since a hook to remove them would cost more than it saves.
global quiet_members: table[addr, addr, port] of set[conn_id] &read_expire=tcp_inactivity_timeout;
const max_quiet_members = 256;

# No service has a higher port than this, which rules out most source ports at once.
global highest_service_port = 0/tcp;

function highest_port(p: Policy): port
	{
	if ( ! p?$local_ports && ! p?$remote_ports )
		return 65535/tcp;

	local ranges = p?$local_ports ? p$local_ports : p$remote_ports;
	local highest = is_list(ranges) ? 65535 : 0;

	for ( range in ranges )
		highest = parsed_ports[range][1] > highest ? parsed_ports[range][1] : highest;

	return count_to_port(highest, tcp);
	}

event zeek_init()
	{
	for ( _, p in policies )
		{
		if ( p?$triggers && ( HANDSHAKE in p$triggers || is_list(p$triggers) ) && p$action != INSPECT )
			handshake_policies += p;

		if ( p$scope != SERVICE )
			next;

		service_policies += p;

		if ( highest_port(p) > highest_service_port )
			highest_service_port = highest_port(p);
		}

	watches_handshakes = |handshake_policies| + |service_policies| > 0;
	}

# Returns T if the policy has both hosts and the server's port. A policy that names only the
# client's ports has no server's.
function names_server(p: Policy, client: addr, server: addr, at: port): bool
	{
	if ( server in p$local_nets && client in p$remote_nets &&
	     ( p?$local_ports ? has_port(p$local_ports, at) : ! p?$remote_ports ) )
		return T;

	return server in p$remote_nets && client in p$local_nets &&
	    ( p?$remote_ports ? has_port(p$remote_ports, at) : ! p?$local_ports );
	}

function is_service(client: addr, server: addr, at: port): bool
	{
	for ( _, p in service_policies )
		if ( names_server(p, client, server, at) )
			return T;

	return F;
	}

function note_quiet_member(id: conn_id)
	{
	if ( [id$orig_h, id$resp_h, id$resp_p] in quiet_members &&
	     |quiet_members[id$orig_h, id$resp_h, id$resp_p]| < max_quiet_members )
		add quiet_members[id$orig_h, id$resp_h, id$resp_p][id];
	else if ( |quiet_members| < max_indexed_connections )
		quiet_members[id$orig_h, id$resp_h, id$resp_p] = set(id);
	}

hook connection_answered(c: connection)
	{
	local id = c$id;
	local to_service = id$resp_p <= highest_service_port && is_service(id$orig_h, id$resp_h, id$resp_p);
	local from_service = id$orig_p <= highest_service_port && is_service(id$resp_h, id$orig_h, id$orig_p);

	if ( to_service || from_service )
		{
		report_of(c)$to_service = to_service;
		c$spillway$from_service = from_service;
		}

	for ( _, p in handshake_policies )
		if ( HANDSHAKE in p$triggers && names_server(p, id$orig_h, id$resp_h, id$resp_p) )
			{
			examine_frames(c, T);
			recognise(c, HANDSHAKE);

			if ( p?$direction )
				look_for_sender(c, sender_bytes);
			}

	if ( c$spillway_reported )
		return;

	if ( from_service || ( to_service && [id$orig_h, id$resp_h, id$resp_p] in shunted_services ) )
		{
		examine_frames(c, T);
		send_report(c);
		}
	else if ( to_service )
		note_quiet_member(id);
	}

# Reports a connection without any of its packets at hand. Its frames are examined before it can
# earn anything.
function report_quiet_member(c: connection)
	{
	if ( c$spillway_reported || ! c?$spillway )
		return;

	c$spillway$framing$vlan = c?$vlan ? int_to_count(c$vlan) : 0;
	send_report(c);
	}

event service_shunted(client: addr, server: addr, at: port, shunted: bool)
	{
	if ( ! shunted )
		{
		delete shunted_services[client, server, at];
		return;
		}

	add shunted_services[client, server, at];

	if ( [client, server, at] !in quiet_members )
		return;

	for ( id in quiet_members[client, server, at] )
		if ( connection_exists(id) )
			report_quiet_member(lookup_connection(id));

	delete quiet_members[client, server, at];
	}
