##! Follow the connections that the manager needs to know of: those that a
##! detector has recognised, and those that touch an announced port.

@load base/protocols/conn
@load base/protocols/ftp
@load base/protocols/ssl
@load ../log
@load ../policy/judge
@load ../reports
@load ./encapsulation

module Spillway;

export {
	## Each worker remembers at most this many connections between policies' hosts.
	const max_indexed_connections = 200000 &redef;

	## Tell the package that a detector has recognised a connection as a transfer.
	global recognise: function(c: connection, trigger: Trigger);

	## Tell the package that a connection is a control channel, which is never shunted.
	global note_control_channel: function(c: connection);
}

redef record connection += {
	spillway: Sighting &optional;
	spillway_reported: bool &default=F;
	# Zeek may flip a connection's roles after it has been indexed.
	spillway_indexed: conn_id &optional;
};

const max_handshake_packets = 16;

global local_hosts: set[subnet];
global remote_hosts: set[subnet];
global min_sizes: set[count];

# The manager's listeners, so no more than max_listeners, and when that manager started.
global announced: set[addr, port];
global announcer = double_to_time(0);

# A port may be announced after a connection has reached it: because the news
# came by way of the manager, or because someone hopes to hide a connection
# that is already open. So connections must be found again from a port.
#
# Most connections go to a well-known port. Those are too many to index, but
# their few ports can be tried one by one.
global by_endpoint: table[addr, port] of set[conn_id];
global service_ports: set[port];
global indexed = 0;
# Open connections that found the index full.
global unindexed = 0;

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

	if ( c?$spillway_framing )
		s$framing = c$spillway_framing;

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

	if ( ! connection_exists(c$id) )
		return;

	# The handshake's last packet. Handling connection_first_ACK would tax every connection.
	if ( ! c$spillway$established && is_tcp_port(c$id$resp_p) )
		ConnThreshold::set_packets_threshold(c, c$orig$num_pkts + 1, T);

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

hook framing_changed(c: connection)
	{
	report_again(c);
	}

function recognise(c: connection, trigger: Trigger)
	{
	local s = refresh(c);

	if ( s$control || s$closed || trigger in s$triggers )
		return;

	add s$triggers[trigger];

	if ( c$spillway_reported || is_between(c$id, local_hosts, remote_hosts) )
		{
		examine_frames(c);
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

function ends_of(id: conn_id): vector of Endpoint
	{
	return vector(Endpoint($h=id$orig_h, $p=id$orig_p), Endpoint($h=id$resp_h, $p=id$resp_p));
	}

hook unindex(c: connection)
	{
	--indexed;

	for ( _, end in ends_of(c$spillway_indexed) )
		if ( [end$h, end$p] in by_endpoint )
			{
			delete by_endpoint[end$h, end$p][c$spillway_indexed];

			if ( |by_endpoint[end$h, end$p]| == 0 )
				delete by_endpoint[end$h, end$p];
			}
	}

hook forget_unindexed(c: connection)
	{
	--unindexed;
	}

function index(c: connection, answered: bool)
	{
	if ( c?$spillway_indexed || ! is_between(c$id, local_hosts, remote_hosts) )
		return;

	if ( indexed >= max_indexed_connections )
		{
		Reporter::conn_weird("spillway_too_many_connections", c, "", "Spillway");

		if ( Conn::register_removal_hook(c, forget_unindexed) )
			++unindexed;

		return;
		}

	# A survey may find it when none of its packets is at hand.
	examine_frames(c, answered);

	++indexed;
	c$spillway_indexed = copy(c$id);
	Conn::register_removal_hook(c, unindex);

	for ( _, end in ends_of(c$id) )
		{
		if ( [end$h, end$p] !in by_endpoint )
			by_endpoint[end$h, end$p] = set();

		add by_endpoint[end$h, end$p][c$spillway_indexed];
		}
	}

function report_if_announced(c: connection)
	{
	if ( [c$id$resp_h, c$id$resp_p] !in announced && [c$id$orig_h, c$id$orig_p] !in announced )
		return;

	examine_frames(c);
	report(c);
	}

event connection_established(c: connection)
	{
	if ( c$id$resp_p < 1024/tcp )
		add service_ports[c$id$resp_p];
	else
		index(c, T);

	if ( |announced| > 0 )
		report_if_announced(c);
	}

event partial_connection(c: connection)
	{
	index(c, F);
	report_if_announced(c);
	}

event ConnThreshold::packets_threshold_crossed(c: connection, threshold: count, is_orig: bool)
	{
	if ( ! is_orig || ! c$spillway_reported || c$spillway$established || ! connection_exists(c$id) )
		return;

	# That packet may have been the SYN once more.
	if ( refresh(c)$established )
		report_again(c);
	else if ( threshold < max_handshake_packets )
		ConnThreshold::set_packets_threshold(c, threshold + 1, T);
	}

event ssl_established(c: connection) &priority=-4
	{
	if ( c$spillway_reported )
		report_again(c);
	}

event ConnThreshold::bytes_threshold_crossed(c: connection, threshold: count, is_orig: bool)
	{
	if ( threshold in min_sizes )
		report_again(c);
	}

event listener_opened(manager_started: time, listener: Endpoint, peers: set[addr], roll_call: string)
	{
	# A manager that has restarted will never close the last one's ports.
	if ( manager_started != announcer )
		clear_table(announced);

	announcer = manager_started;
	add announced[listener$h, listener$p];

	if ( unindexed > 0 )
		report_failed_survey(listener);

	local found: set[conn_id];

	if ( [listener$h, listener$p] in by_endpoint )
		found += by_endpoint[listener$h, listener$p];

	for ( peer in peers )
		for ( service in service_ports )
			add found[conn_id($orig_h=listener$h, $orig_p=listener$p, $resp_h=peer, $resp_p=service, $proto=6)];

	for ( id in found )
		if ( connection_exists(id) )
			report(lookup_connection(id));

	if ( roll_call != "" )
		answer_roll_call(roll_call);
	}

event listener_closed(listener: Endpoint)
	{
	delete announced[listener$h, listener$p];
	}
