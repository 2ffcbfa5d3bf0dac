##! Sums up which hosts and sizes the policies mention, so that detectors do not report
##! connections that can get no shunt.

@load ./judge

module Spillway;

# The local_nets and remote_nets of all the policies that can request a shunt.
global local_hosts: set[subnet];
global remote_hosts: set[subnet];
# The sizes at which a transfer must be judged again.
global min_sizes: set[count];

event zeek_init()
	{
	for ( _, p in policies )
		{
		if ( p$action != INSPECT )
			{
			local_hosts += p$local_nets;
			remote_hosts += p$remote_nets;
			}

		if ( p?$min_size )
			add min_sizes[p$min_size];
		}
	}

function is_between(id: conn_id, local_nets: set[subnet], remote_nets: set[subnet]): bool
	{
	return ( id$orig_h in local_nets && id$resp_h in remote_nets ) ||
	    ( id$resp_h in local_nets && id$orig_h in remote_nets );
	}

# Returns F if no policy can give the connection a shunt.
function is_in_scope(id: conn_id): bool
	{
	return is_between(id, local_hosts, remote_hosts);
	}

# Logs why a transfer that is out of scope gets no shunt. The worker does this itself, so that the
# manager spends no memory on the connection.
function decline_out_of_scope(c: connection, triggers: set[Trigger])
	{
	write_declined(judge(Transfer($uid=c$uid, $orig_h=c$id$orig_h, $orig_p=c$id$orig_p,
	                              $resp_h=c$id$resp_h, $resp_p=c$id$resp_p, $triggers=triggers)));
	}
