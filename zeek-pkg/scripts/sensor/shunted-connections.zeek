##! Adapts Zeek to connections whose middle it does not see. Such a connection gets one
##! conn.log row with the switch's byte count, and raises no false weirds.
##! manager/active-shunts.zeek sends the events that this file handles.

@load base/frameworks/notice/weird
@load base/protocols/conn
@load ../lifecycle/main
@load ../reports

module Spillway;

export {
	## The columns that Spillway adds to conn.log.
	redef record Conn::Info += {
		## The id of the last shunt that carried this connection.
		spillway_shunt: string &log &optional;
		## The bytes that the switch had counted on the connection's shunts when it
		## closed, in both directions. Parallel streams on one early shunt all show
		## their total, and a service's shunt does not count.
		spillway_bytes: count &log &optional;
	};

	## The weirds that are not logged for a shunted connection. Zeek raises these when
	## sequence numbers jump.
	option expected_weirds: set[string] = {
		"TCP_ack_underflow_or_misorder",
		"TCP_seq_underflow_or_misorder",
		"FIN_advanced_last_seq",
		"above_hole_data_without_any_acks",
		"excessive_data_without_further_acks",
		"pending_data_when_closed",
		"window_recision",
	};

	## How long a conn.log row waits for the switch's byte count.
	const tally_timeout = 10sec &redef;
}

redef record connection += {
	spillway_shunt: string &optional;
};

# A conn.log row that waits for the switch's byte count.
type Delayed: record {
	row: Conn::Info;
	token: Log::DelayToken;
};

# The uids of open connections that a shunt has hidden from Zeek.
global hidden_uids: set[string];
global delayed: table[string] of Delayed &create_expire=2 * tally_timeout;

event zeek_init()
	{
	Log::set_max_delay_interval(Conn::LOG, tally_timeout);

	# The hook that delays a row would otherwise run for every row of every log.
	disable_event_group("spillway-delay");
	}

hook finalize_shunted(c: connection)
	{
	delete hidden_uids[c$uid];

	if ( ! c?$spillway_shunt )
		return;

	c$conn$spillway_shunt = c$spillway_shunt;

	if ( ! zeek_is_terminating() )
		enable_event_group("spillway-delay");
	}

hook Log::log_stream_policy(rec: any, id: Log::ID) &group="spillway-delay"
	{
	if ( id != Conn::LOG )
		return;

	local row = rec as Conn::Info;

	if ( row?$spillway_shunt )
		delayed[row$uid] = Delayed($row=row, $token=Log::delay(id, row));

	disable_event_group("spillway-delay");
	}

event shunt_counted(uid: string, counted: bool, bytes: count)
	{
	if ( uid !in delayed )
		return;

	if ( counted )
		delayed[uid]$row$spillway_bytes = bytes;

	Log::delay_finish(Conn::LOG, delayed[uid]$row, delayed[uid]$token);
	delete delayed[uid];
	}

event shunt_began(id: conn_id, shunt_id: string, hidden: bool, since: time)
	{
	if ( ! connection_exists(id) )
		return;

	local c = lookup_connection(id);

	# Zeek keeps a connection for some seconds after its close.
	if ( hidden && ( /[Rr]/ in c$history || ( /F/ in c$history && /f/ in c$history ) ) && c$start_time + c$duration < since )
		return;

	c$spillway_shunt = shunt_id;
	Conn::register_removal_hook(c, finalize_shunted);

	if ( ! hidden )
		return;

	# Without a longer timeout, Zeek would take the silence for the end of the connection, and
	# its close for a new one.
	add hidden_uids[c$uid];
	set_inactivity_timeout(id, network_time() - c$start_time + max_lifetime + tcp_inactivity_timeout);
	}

event shunt_never_began(id: conn_id, before: string)
	{
	if ( ! connection_exists(id) )
		return;

	local c = lookup_connection(id);
	c$spillway_shunt = before;

	if ( before != "" )
		return;

	delete c$spillway_shunt;
	delete hidden_uids[c$uid];
	}

event shunt_ceased(id: conn_id)
	{
	if ( ! connection_exists(id) )
		return;

	# The timeout counts from the last packet seen, which may be hours ago.
	local c = lookup_connection(id);
	local unseen = network_time() - ( c$start_time + c$duration );
	set_inactivity_timeout(id, unseen + ( is_tcp_port(id$resp_p) ? tcp_inactivity_timeout : udp_inactivity_timeout ));
	}

hook Weird::log_policy(rec: Weird::Info, id: Log::ID, filter: Log::Filter)
	{
	if ( rec?$uid && rec$uid in hidden_uids && rec$name in expected_weirds )
		break;
	}
