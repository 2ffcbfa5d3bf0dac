##! Reports to the manager the connections that a detector has recognised, and those that go
##! to or from an announced port.

@load base/protocols/conn
@load base/protocols/ftp
@load base/protocols/ssl
@load ../policy/judge
@load ../policy/scope
@load ../reports
@load ./encapsulation

module Spillway;

export {
	## The most connections between the policies' hosts that each worker indexes by
	## port. While a worker has more, newly announced ports get no early shunt.
	const max_indexed_connections = 200000 &redef;

	## Marks a connection as a transfer that was recognised by *trigger*, and reports
	## it. Every detector of data connections calls this.
	global recognise: function(c: connection, trigger: Trigger);

	## Marks a connection as a control channel, which is never shunted.
	global note_control_channel: function(c: connection);
}

redef record connection += {
	spillway: ConnectionReport &optional;
	spillway_reported: bool &default=F;
	# The id under which the connection is indexed. It is a copy, because Zeek may flip the
	# connection's roles later.
	spillway_indexed: conn_id &optional;
};

const max_handshake_packets = 16;

# The ports that the manager follows, of which there are at most max_listeners.
global announced: set[addr, port];
# The start time of the manager that announced them.
global known_manager_start = double_to_time(0);

# An index of the open connections by each of their ends. A port may be announced after a
# connection has reached it, either because the announcement came by way of the manager, or
# because a client hopes to hide a connection that is already open.
global by_endpoint: table[addr, port] of set[conn_id];
# The ports below 1024 that connections have gone to. Those connections are too many to index, but
# their few ports can be tried one by one.
global service_ports: set[port];
global indexed = 0;
# The number of open connections for which the index had no room.
global unindexed = 0;
# The open transfers that were out of scope when they were recognised, by uid. A list may yet gain
# their hosts.
global out_of_scope_transfers: table[string] of connection;

# The number of open connections that have been reported.
global open_reported = 0;

# Runs when a connection of a policy's local host is answered, if *watches_handshakes* is set. A
# second handler of connection_established would cost something for every other connection too.
global connection_answered: hook(c: connection);
global watches_handshakes = F;

event zeek_init()
	{
	disable_event_group("spillway-reported");
	}

function report_of(c: connection): ConnectionReport
	{
	if ( ! c?$spillway )
		c$spillway = ConnectionReport($uid=c$uid, $id=c$id, $start=c$start_time);

	return c$spillway;
	}

# Returns the subjects of the chain's certificates, except those of certificate authorities.
function own_subjects(chain: vector of Files::Info): set[string]
	{
	local subjects: set[string];

	# With proxy certificates, the owner's certificate is not the first in the chain.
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

# Updates the connection's report from Zeek's own state, and returns it.
function refresh(c: connection): ConnectionReport
	{
	local s = report_of(c);

	# The sensors get their copy of a packet before the firewall filters it. Only the
	# handshake's last packet shows that the other two got through.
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
	refresh(c)$closed = T;
	c$spillway$first = F;
	report_connection(c$spillway);

	if ( --open_reported == 0 )
		disable_event_group("spillway-reported");
	}

function send_report(c: connection)
	{
	refresh(c)$first = ! c$spillway_reported;
	report_connection(c$spillway);

	if ( c$spillway_reported )
		return;

	c$spillway_reported = T;
	Conn::register_removal_hook(c, report_close);

	if ( ++open_reported == 1 )
		enable_event_group("spillway-reported");

	if ( ! connection_exists(c$id) )
		return;

	# This threshold catches the handshake's last packet. A handler for connection_first_ACK
	# would run for every connection.
	if ( ! c$spillway$established && is_tcp_port(c$id$resp_p) )
		ConnThreshold::set_packets_threshold(c, c$orig$num_pkts + 1, T);

	for ( size in min_sizes )
		{
		ConnThreshold::set_bytes_threshold(c, size, T);
		ConnThreshold::set_bytes_threshold(c, size, F);
		}
	}

# Reports the connection's new state if the manager already follows it.
function report_again(c: connection)
	{
	if ( c$spillway_reported && ! c$spillway$closed )
		send_report(c);
	}

hook framing_changed(c: connection)
	{
	report_again(c);
	}

hook forget_out_of_scope(c: connection)
	{
	delete out_of_scope_transfers[c$uid];
	}

# Logs why a transfer that is out of scope gets no shunt. The worker does this itself, so that the
# manager spends no memory on the connection.
function decline_out_of_scope(c: connection)
	{
	if ( ! Conn::register_removal_hook(c, forget_out_of_scope) )
		return;

	out_of_scope_transfers[c$uid] = c;
	write_declined(judge(Transfer($uid=c$uid, $orig_h=c$id$orig_h, $orig_p=c$id$orig_p,
	                              $resp_h=c$id$resp_h, $resp_p=c$id$resp_p, $triggers=c$spillway$triggers)));
	}

hook nets_added()
	{
	for ( _, c in out_of_scope_transfers )
		if ( ! c$spillway_reported && is_in_scope(c$id) && connection_exists(c$id) )
			send_report(c);
	}

function recognise(c: connection, trigger: Trigger)
	{
	local s = refresh(c);

	if ( s$control || s$closed || trigger in s$triggers )
		return;

	add s$triggers[trigger];
	examine_frames(c);

	if ( c$spillway_reported || is_in_scope(c$id) )
		send_report(c);
	else
		decline_out_of_scope(c);
	}

function note_control_channel(c: connection)
	{
	if ( ! report_of(c)$control )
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
	if ( c?$spillway_indexed || ! is_in_scope(c$id) )
		return;

	if ( indexed >= max_indexed_connections )
		{
		Reporter::conn_weird("spillway_too_many_connections", c, "", "Spillway");

		if ( Conn::register_removal_hook(c, forget_unindexed) )
			++unindexed;

		return;
		}

	# The frames are examined now, because a later search of the index has none of the
	# connection's packets at hand.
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
	send_report(c);
	}

event connection_established(c: connection)
	{
	local id = c$id;

	if ( id$orig_h in local_hosts || id$resp_h in local_hosts )
		{
		if ( id$resp_p < 1024/tcp )
			add service_ports[id$resp_p];
		else
			index(c, T);

		if ( watches_handshakes )
			hook connection_answered(c);
		}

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

	# The packet may have been a retransmitted SYN.
	if ( refresh(c)$established )
		report_again(c);
	else if ( threshold < max_handshake_packets )
		ConnThreshold::set_packets_threshold(c, threshold + 1, T);
	}

event ssl_established(c: connection) &priority=-4 &group="spillway-reported"
	{
	if ( c$spillway_reported )
		report_again(c);
	}

event ConnThreshold::bytes_threshold_crossed(c: connection, threshold: count, is_orig: bool)
	{
	if ( threshold in min_sizes )
		report_again(c);
	}

event listener_opened(manager_started: time, listener: Endpoint, peers: set[addr], poll: string)
	{
	# A manager that has restarted will never close the ports that its predecessor announced.
	if ( manager_started != known_manager_start )
		clear_table(announced);

	known_manager_start = manager_started;
	add announced[listener$h, listener$p];

	if ( unindexed > 0 )
		send_search_failed(listener);

	local found: set[conn_id];

	if ( [listener$h, listener$p] in by_endpoint )
		found += by_endpoint[listener$h, listener$p];

	for ( peer in peers )
		for ( service in service_ports )
			add found[conn_id($orig_h=listener$h, $orig_p=listener$p, $resp_h=peer, $resp_p=service, $proto=6)];

	for ( id in found )
		if ( connection_exists(id) )
			send_report(lookup_connection(id));
	}

event listener_closed(listener: Endpoint)
	{
	delete announced[listener$h, listener$p];
	}
