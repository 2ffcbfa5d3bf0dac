##! Reports a TCP connection as soon as it is answered, if a policy names its hosts and its port,
##! and has the trigger HANDSHAKE or the scope SERVICE.

@load ./fingerprints

module Spillway;

global handshake_policies: vector of Policy;
global service_policies: vector of Policy;

event zeek_init()
	{
	for ( _, p in policies )
		{
		if ( p?$triggers && ( HANDSHAKE in p$triggers || is_list(p$triggers) ) && p$action != INSPECT )
			handshake_policies += p;

		if ( p$scope == SERVICE )
			service_policies += p;
		}

	if ( |handshake_policies| + |service_policies| == 0 )
		disable_event_group("spillway-handshakes");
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

event connection_established(c: connection) &group="spillway-handshakes" &priority=1
	{
	local id = c$id;

	if ( ! is_in_scope(id) )
		return;

	local to_service = is_service(id$orig_h, id$resp_h, id$resp_p);
	local from_service = is_service(id$resp_h, id$orig_h, id$orig_p);

	if ( to_service || from_service )
		{
		examine_frames(c, T);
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

	if ( ( to_service || from_service ) && ! c$spillway_reported )
		send_report(c);
	}
