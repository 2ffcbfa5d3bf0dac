##! Delivers the messages of reports.zeek within a standalone Zeek, which is both
##! the manager and the only process that reads packets.

@load ./reports

module Spillway;

function is_manager(): bool
	{
	return T;
	}

function has_live_sensors(): bool
	{
	return reading_live_traffic();
	}

function process_name(): string
	{
	return "zeek";
	}

function send_channel_reported(channel: ChannelReport)
	{
	event Spillway::channel_reported("", ++reports_sent, copy(channel));
	}

function send_connection_reported(report: ConnectionReport)
	{
	event Spillway::connection_reported("", ++reports_sent, copy(report));
	}

function send_search_failed(listener: Endpoint)
	{
	event Spillway::search_failed("", ++reports_sent, listener);
	}

function send_load_measured(sensor: string, asked: time, load: Load)
	{
	event Spillway::load_measured(sensor, asked, load);
	}

function send_flow_tagged(id: conn_id, tag: Tag)
	{
	event Spillway::flow_tagged(id, tag);
	}

function send_host_distrusted(host: addr, reason: string, span: interval)
	{
	event Spillway::host_distrusted(host, reason, span);
	}

function send_listener_opened(manager_started: time, listener: Endpoint, peers: set[addr], poll: string)
	{
	event Spillway::listener_opened(manager_started, listener, peers, poll);
	}

function send_listener_closed(listener: Endpoint)
	{
	event Spillway::listener_closed(listener);
	}

function send_service_shunted(client: addr, server: addr, at: port, shunted: bool)
	{
	event Spillway::service_shunted(client, server, at, shunted);
	}

function send_load_wanted(asked: time)
	{
	event Spillway::load_wanted(asked);
	}

function send_shunt_began(node: string, id: conn_id, shunt_id: string, hidden: bool, since: time)
	{
	event Spillway::shunt_began(id, shunt_id, hidden, since);
	}

function send_shunt_ceased(node: string, id: conn_id)
	{
	event Spillway::shunt_ceased(id);
	}

function send_shunt_never_began(node: string, id: conn_id, before: string)
	{
	event Spillway::shunt_never_began(id, before);
	}

function send_shunt_counted(node: string, uid: string, counted: bool, bytes: count)
	{
	event Spillway::shunt_counted(uid, counted, bytes);
	}
