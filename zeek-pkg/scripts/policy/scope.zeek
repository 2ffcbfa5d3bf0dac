##! Sums up which hosts and sizes the policies mention, so that detectors do not report
##! connections that can get no shunt.

@load ../lists/main

module Spillway;

# The local_nets and remote_nets of all the policies that can request a shunt. They may also have
# networks that a list has since lost, which only makes the manager decline more connections.
global local_hosts: set[subnet];
global remote_hosts: set[subnet];
# The sizes at which a transfer must be judged again.
global min_sizes: set[count];

hook nets_added() &priority=10
	{
	local_hosts = set();
	remote_hosts = set();

	for ( _, p in policies )
		if ( p$action != INSPECT )
			{
			local_hosts += p$local_nets;
			remote_hosts += p$remote_nets;
			}
	}

event zeek_init() &priority=98
	{
	hook nets_added();

	for ( _, p in policies )
		if ( p?$min_size )
			add min_sizes[p$min_size];
	}

# Returns F if no policy can give the connection a shunt.
function is_in_scope(id: conn_id): bool
	{
	return ( id$orig_h in local_hosts && id$resp_h in remote_hosts ) ||
	    ( id$resp_h in local_hosts && id$orig_h in remote_hosts );
	}
