##! Recognises GridFTP data channels, XRootD and iperf3 by their first packets. Anyone can
##! fake these fingerprints, so they show only what a connection looks like.

@load base/protocols/ftp
@load ./connections

module Spillway;

export {
	## A host counts as the sender once it has sent this many bytes, and twice as many
	## as the other host. The default is more than a TLS handshake takes.
	option sender_bytes = 12288;

	## Raised by a signature when a connection begins with a GridFTP MODE E block.
	global mode_e_seen: event(state: signature_state, data: string);
	## Raised by a signature when a TLS hello offers HTTP, which Globus never does.
	global ordinary_hello_seen: event(state: signature_state, data: string);
	## Raised by a signature when a TLS hello asks for a session ticket.
	global ticket_hello_seen: event(state: signature_state, data: string);
	## Raised by a signature when a server answers XRootD's handshake.
	global xrootd_seen: event(state: signature_state, data: string);
	## Raised by a signature when a connection begins as those of an iperf3 test do.
	global iperf3_seen: event(state: signature_state, data: string);
	## Raised by a signature when a connection carries the parameters of an iperf3
	## test.
	global iperf3_control_seen: event(state: signature_state, data: string);
}

@load-sigs ./fingerprints.sig

# If Zeek skipped a data channel, it would miss the close, which is what ends the shunt.
redef GridFTP::skip_data = F;

redef record connection += {
	# The byte count at which to look for the sender next.
	spillway_sender_at: count &optional;
	spillway_iperf3: bool &optional;
	# The client's TLS hello offers HTTP, or asks for a session ticket.
	spillway_ordinary: bool &optional;
	spillway_ticket: bool &optional;
};

global null_ciphers: set[count];
const camellia_128_sha = 0x0041;
const aria_128_gcm = 0xc050;

event zeek_init()
	{
	for ( cipher, name in SSL::cipher_desc )
		if ( cipher != 0 && /WITH_NULL/ in name )
			add null_ciphers[cipher];
	}

function look_for_sender(c: connection, bytes: count)
	{
	if ( c$spillway?$sender || ! connection_exists(c$id) )
		return;

	c$spillway_sender_at = bytes;
	ConnThreshold::set_bytes_threshold(c, bytes, T);
	ConnThreshold::set_bytes_threshold(c, bytes, F);
	}

event ConnThreshold::bytes_threshold_crossed(c: connection, threshold: count, is_orig: bool) &priority=5
	{
	if ( ! c?$spillway_sender_at || threshold != c$spillway_sender_at || c$spillway?$sender )
		return;

	local sent = is_orig ? c$orig$size : c$resp$size;
	local received = is_orig ? c$resp$size : c$orig$size;

	if ( sent < 2 * received )
		{
		look_for_sender(c, 2 * threshold);
		return;
		}

	c$spillway$sender = is_orig ? c$id$orig_h : c$id$resp_h;

	# Only this much data shows that the connection is not the iperf3 test's control
	# connection.
	if ( c?$spillway_iperf3 )
		recognise(c, IPERF3);
	else
		report_again(c);
	}

event mode_e_seen(state: signature_state, data: string)
	{
	local c = state$conn;

	if ( c$id$resp_p < 1024/tcp )
		return;

	# In MODE E the sender opens the connection.
	report_of(c)$sender = c$id$orig_h;
	c$spillway$tls$absent = T;
	recognise(c, GRIDFTP_DATA);
	}

event xrootd_seen(state: signature_state, data: string)
	{
	recognise(state$conn, XROOTD);
	look_for_sender(state$conn, sender_bytes);
	}

event iperf3_seen(state: signature_state, data: string)
	{
	local c = state$conn;
	c$spillway_iperf3 = T;
	examine_frames(c);
	report_of(c)$tls$absent = T;
	look_for_sender(c, sender_bytes);
	}

event iperf3_control_seen(state: signature_state, data: string)
	{
	note_control_channel(state$conn);
	}

event ordinary_hello_seen(state: signature_state, data: string)
	{
	state$conn$spillway_ordinary = T;
	}

event ticket_hello_seen(state: signature_state, data: string)
	{
	state$conn$spillway_ticket = T;
	}

# Returns T if the hello looks like that of Globus. Globus offers NULL ciphers unless the data is
# to be encrypted, and as the server name it sends the name on the credential. For encrypted data it
# offers all of OpenSSL's strong ciphers. Other programs do so too, but they ask for a ticket.
function is_globus_hello(c: connection, ciphers: index_vec): bool
	{
	local offered: set[count];

	for ( _, cipher in ciphers )
		add offered[cipher];

	return |offered & null_ciphers| > 0 || ( c$ssl?$server_name && " " in c$ssl$server_name ) ||
	    ( camellia_128_sha in offered && aria_128_gcm in offered && ! c?$spillway_ticket );
	}

function recognise_gridftp(c: connection)
	{
	recognise(c, GRIDFTP_DATA);

	if ( ! c?$spillway_sender_at )
		look_for_sender(c, sender_bytes);
	}

# This is a separate event, so that it runs after the signatures' events for the same packet.
event classify_hello(c: connection, ciphers: index_vec)
	{
	if ( c?$ssl && c$id$resp_p >= 1024/tcp && ! c?$spillway_ordinary && is_globus_hello(c, ciphers) )
		recognise_gridftp(c);
	else
		report_again(c);
	}

event ssl_client_hello(c: connection, version: count, record_version: count, possible_ts: time,
                       client_random: string, session_id: string, ciphers: index_vec,
                       comp_methods: index_vec)
	{
	if ( ( c$id$resp_p >= 1024/tcp || c$spillway_reported ) && is_tcp_port(c$id$resp_p) )
		event classify_hello(c, ciphers);
	}

# Stock Zeek goes by a NULL cipher too, so as a rule the hello has shown the same long before. This
# covers the ports below 1024, and a site's own criteria.
event GridFTP::data_channel_detected(c: connection)
	{
	recognise_gridftp(c);
	}
