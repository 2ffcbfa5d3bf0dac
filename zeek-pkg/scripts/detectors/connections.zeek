##! Follow the connections that the manager needs to know of: those that a
##! detector has recognised, and those that touch an announced port.

@load base/protocols/conn
@load base/protocols/ssl
@load ../log
@load ../policy/judge
@load ../reports

module Spillway;

export {
	## Each worker remembers at most this many connections between policies' hosts.
	const max_indexed_connections = 200000 &redef;

	## Tell the package that a detector has recognised a connection as a transfer.
	global recognise: function(c: connection, trigger: Trigger);

	## Tell the package that a connection is a control channel, which is never shunted.
	global note_control_channel: function(c: connection);

	## Raised for each new connection whose hosts may be those of a policy.
	global of_interest: hook(c: connection);
}

redef record connection += {
	spillway: Sighting &optional;
	spillway_reported: bool &default=F;
};

global local_hosts: set[subnet];
global remote_hosts: set[subnet];
global min_sizes: set[count];

global announced: set[addr, port];

# A port may be announced after a connection has reached it: because the news
# came by way of the manager, or because someone hopes to hide a connection
# that is already open. So connections must be found again from a port.
global by_hosts: table[addr, addr] of set[conn_id];
global by_listener: table[addr, port] of set[conn_id];
global indexed = 0;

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

function is_between(id: conn_id, near: set[subnet], far: set[subnet]): bool
	{
	return ( id$orig_h in near && id$resp_h in far ) || ( id$resp_h in near && id$orig_h in far );
	}

function sighting_of(c: connection): Sighting
	{
	if ( ! c?$spillway )
		c$spillway = Sighting($uid=c$uid, $id=c$id, $start=c$start_time);

	return c$spillway;
	}

function own_subjects(chain: vector of Files::Info): set[string]
	{
	local subjects: set[string];

	# With proxy certificates, the owner's own is further along the chain.
	for ( _, f in chain )
		if ( f?$x509 && ! ( f$x509?$basic_constraints && f$x509$basic_constraints$ca ) &&
		     f$x509$certificate?$subject )
			add subjects[f$x509$certificate$subject];

	return subjects;
	}

function note_tls(tls: TLS, ssl: SSL::Info)
	{
	tls$absent = F;
	tls$server_name = ssl?$server_name ? ssl$server_name[:256] : "";

	if ( ssl$established && ssl?$cert_chain && |ssl$cert_chain| > 0 )
		{
		tls$subjects = own_subjects(ssl$cert_chain);

		if ( ssl?$client_cert_chain )
			tls$subjects += own_subjects(ssl$client_cert_chain);
		}
	}

function refresh(c: connection): Sighting
	{
	local s = sighting_of(c);

	# The sensors get their copy before the firewall has had its say. Only the
	# handshake's last packet shows that both of the others got through.
	if ( is_tcp_port(c$id$resp_p) )
		s$established = /^S.*h.*[AD]/ in c$history;
	else
		s$established = /D/ in c$history && /d/ in c$history;

	s$control = s$control || ( c?$ftp && "FTP" in c$service );
	s$size = c$orig$num_bytes_ip > c$resp$num_bytes_ip ? c$orig$num_bytes_ip : c$resp$num_bytes_ip;

	if ( c?$ssl )
		note_tls(s$tls, c$ssl);

	return s;
	}

hook report_close(c: connection)
	{
	c$spillway$closed = T;
	report_sighting(c$spillway);
	}

function report(c: connection)
	{
	report_sighting(refresh(c));

	if ( c$spillway_reported )
		return;

	c$spillway_reported = T;
	Conn::register_removal_hook(c, report_close);

	if ( connection_exists(c$id) )
		for ( size in min_sizes )
			{
			ConnThreshold::set_bytes_threshold(c, size, T);
			ConnThreshold::set_bytes_threshold(c, size, F);
			}
	}

function report_again(c: connection)
	{
	if ( c$spillway_reported && ! c$spillway$closed )
		report(c);
	}

function recognise(c: connection, trigger: Trigger)
	{
	local s = refresh(c);

	if ( s$control || s$closed || trigger in s$triggers )
		return;

	add s$triggers[trigger];

	if ( c$spillway_reported || is_between(c$id, local_hosts, remote_hosts) )
		{
		report(c);
		return;
		}

	# No policy can give it a shunt, so the manager need not spend memory on it.
	local v = judge(Transfer($uid=c$uid, $orig_h=c$id$orig_h, $orig_p=c$id$orig_p,
	                         $resp_h=c$id$resp_h, $resp_p=c$id$resp_p, $triggers=s$triggers));
	write_declined(v);
	}

function note_control_channel(c: connection)
	{
	if ( ! sighting_of(c)$control )
		{
		c$spillway$control = T;
		report_again(c);
		}
	}

hook unindex(c: connection)
	{
	local id = c$id;
	--indexed;
	delete by_hosts[id$orig_h, id$resp_h][id];

	if ( |by_hosts[id$orig_h, id$resp_h]| == 0 )
		delete by_hosts[id$orig_h, id$resp_h];

	if ( [id$resp_h, id$resp_p] !in by_listener )
		return;

	delete by_listener[id$resp_h, id$resp_p][id];

	if ( |by_listener[id$resp_h, id$resp_p]| == 0 )
		delete by_listener[id$resp_h, id$resp_p];
	}

function index(c: connection)
	{
	local id = c$id;

	if ( indexed >= max_indexed_connections )
		{
		Reporter::conn_weird("spillway_too_many_connections", c, "", "Spillway");
		return;
		}

	++indexed;
	Conn::register_removal_hook(c, unindex);

	if ( [id$orig_h, id$resp_h] !in by_hosts )
		by_hosts[id$orig_h, id$resp_h] = set();

	add by_hosts[id$orig_h, id$resp_h][id];

	if ( id$resp_p < 1024/tcp )
		return;

	if ( [id$resp_h, id$resp_p] !in by_listener )
		by_listener[id$resp_h, id$resp_p] = set();

	add by_listener[id$resp_h, id$resp_p][id];
	}

event new_connection(c: connection)
	{
	if ( is_between(c$id, local_hosts, remote_hosts) )
		hook of_interest(c);
	}

event connection_established(c: connection)
	{
	local id = c$id;

	if ( is_between(id, local_hosts, remote_hosts) )
		index(c);

	if ( |announced| > 0 && ( [id$resp_h, id$resp_p] in announced || [id$orig_h, id$orig_p] in announced ) )
		report(c);
	}

event connection_first_ACK(c: connection)
	{
	if ( c$spillway_reported )
		report_again(c);
	}

event ssl_established(c: connection) &priority=-4
	{
	report_again(c);
	}

event ConnThreshold::bytes_threshold_crossed(c: connection, threshold: count, is_orig: bool)
	{
	if ( threshold in min_sizes )
		report_again(c);
	}

event listener_opened(listener: Endpoint, peers: set[addr])
	{
	add announced[listener$h, listener$p];

	local found: set[conn_id];

	if ( [listener$h, listener$p] in by_listener )
		found += by_listener[listener$h, listener$p];

	for ( peer in peers )
		if ( [listener$h, peer] in by_hosts )
			for ( id in by_hosts[listener$h, peer] )
				if ( id$orig_p == listener$p )
					add found[id];

	for ( id in found )
		if ( connection_exists(id) )
			report(lookup_connection(id));
	}

event listener_closed(listener: Endpoint)
	{
	delete announced[listener$h, listener$p];
	}
