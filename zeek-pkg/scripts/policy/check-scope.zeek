##! Checks what a policy may combine with the scope SERVICE and with the trigger HANDSHAKE.

@load ../lists/main

module Spillway;

const service_triggers = set(THRESHOLD, HANDSHAKE, XROOTD);
# The conditions that may hold for one connection of a service, and not for the next.
const connection_conditions = vector("direction", "users", "paths", "server_names", "subjects", "experiments",
                                     "activities");

# *fields* has the fields that the policy sets.
function fault_in_scope(p: Policy, fields: table[string] of any): string
	{
	if ( p$scope != SERVICE )
		return "";

	if ( ! grants(p$action) )
		return "the scope SERVICE needs the action BYPASS or WHITELIST";

	for ( _, field in connection_conditions )
		if ( field in fields )
			return fmt("the scope SERVICE hides later connections from Zeek, so %s could not be checked; %s", field,
			           "leave out one of the two");

	if ( p?$local_ports && p?$remote_ports )
		return "the scope SERVICE covers any source port, so give only the server's: local_ports or remote_ports";

	if ( ! ( triggers_of(p) <= service_triggers ) )
		return "the scope SERVICE takes only the triggers THRESHOLD, HANDSHAKE and XROOTD";

	return "";
	}

function fault_in_handshake(p: Policy): string
	{
	if ( ! grants(p$action) || HANDSHAKE !in triggers_of(p) )
		return "";

	if ( ! p?$local_ports && ! p?$remote_ports )
		return "the trigger HANDSHAKE needs the server's port, in local_ports or remote_ports";

	for ( net in p$remote_nets )
		if ( subnet_width(net) == 0 )
			return "the trigger HANDSHAKE is for named hosts; for any peer, use THRESHOLD";

	return "";
	}
