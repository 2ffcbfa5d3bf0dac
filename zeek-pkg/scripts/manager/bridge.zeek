##! The link to spillway-bridge. broker-bridge/spillway_bridge/events.py is the
##! other half, and docs/bridge.md describes the events.

@load base/frameworks/cluster
@load ../reports

module Spillway::Bridge;

export {
	## Whether a bridge is meant to come. If not, this is a dry run.
	const expected = T &redef;

	## Where the manager listens for the bridge's WebSocket; 0/tcp for nowhere.
	const listen_port = 27750/tcp &redef;

	## The bridge counts as lost when it has been silent for this long.
	const silence_limit = 5sec &redef;

	## To the bridge. *seq* counts a session's events from 1, and *sent* is the
	## wall-clock time. Strings are percent-encoded; "" and 0 mean "not given".
	global request_v1: event(session: string, seq: count, sent: double, id: string, action: string,
	                         prefix: string, proto: string, orig_h: string, orig_p: count,
	                         resp_h: string, resp_p: count, lifetime: double, idle_timeout: double,
	                         permanent: bool, mirror: bool, watched: bool, watched_client: string,
	                         watched_server: string, watched_for: double, feed: string, policy: string,
	                         user: string, path: string, note: string);
	global renew_v1: event(session: string, seq: count, sent: double, id: string, lifetime: double);
	global revoke_v1: event(session: string, seq: count, sent: double, id: string, reason: string);
	global load_v1: event(session: string, seq: count, sent: double, id: string, load: double,
	                      dropped: double);
	global sync_v1: event(session: string, seq: count, sent: double, last: bool);
	global pong_v1: event(session: string, seq: count, sent: double);

	## From the bridge.
	global hello_v1: event(session: string, early_bypass: bool, max_lifetime: double);
	global pull_v1: event(session: string);
	global ping_v1: event(session: string);
	global outcome_v1: event(id: string, status: string, action: string, reason: string, bytes: count);
	global refusal_v1: event(id: string, op: string, code: string, reason: string);

	## From a transfer node's reporter, by way of the bridge. *seq* counts a
	## feed's reports, and *clock* is the reporter's own.
	global dtn_alive_v1: event(feed: string, seq: count, clock: double);
	global dtn_open_v1: event(feed: string, seq: count, clock: double, session: string, client: string,
	                          server: string, addresses: string, user: string, subject: string);
	global dtn_command_v1: event(feed: string, seq: count, clock: double, session: string, text: string);
	global dtn_reply_v1: event(feed: string, seq: count, clock: double, session: string, code: count,
	                           text: string);
	global dtn_close_v1: event(feed: string, seq: count, clock: double, session: string, lost: string);
	global dtn_lost_v1: event(feed: string, reason: string);

	## What a shunt covers: a prefix, or two hosts and perhaps their ports.
	type Match: record {
		prefix: subnet &optional;
		proto: transport_proto &default=unknown_transport;
		orig_h: addr &optional;
		orig_p: port &optional;
		resp_h: addr &optional;
		resp_p: port &optional;
	};

	## The control channel that a watched shunt rests on.
	type Watch: record {
		client: addr;
		server: addr;
		## From when Zeek must have seen it without a break.
		since: time;
		## The feed that reports it; "" if a sensor reads it.
		feed: string &default="";
	};

	## What to ask the controller for.
	type Request: record {
		action: Spillway::Action;
		match: Match;
		idle_timeout: interval &default=0sec;
		permanent: bool &default=F;
		mirror: bool &default=F;
		watch: Watch &optional;
		policy: string &default="";
		user: string &default="";
		path: string &default="";
		note: string &default="";
	};

	## Whether a bridge is there. If not, the functions below must not be called.
	global is_up: function(): bool;

	## Whether this is the session of the bridge that is there.
	global is_current: function(session: string): bool;

	## Send one operation.
	global request: function(id: string, r: Request, lifetime: interval);
	global renew: function(id: string, lifetime: interval);
	global revoke: function(id: string, reason: string);
	global load: function(sensor: string, cpu: double, dropped: double);
	global sync: function(last: bool);

	## Raised when a bridge has been silent for too long, or has never come.
	global lost: event();

	## What the controller last said of this client's limits. Until it has,
	## and so in a dry run, early bypasses are assumed.
	global early_allowed = T;
	global longest_lifetime = 3650days;
}

const to_bridge = "spillway/to-bridge";
const to_zeek = "spillway/to-zeek";
const max_text = 4096;
const plain = /[A-Za-z0-9 \/._:\-]*/;

global current = "";
global seq = 0;
global heard: time;
global missed = F;

function is_up(): bool
	{
	return current != "";
	}

function is_current(session: string): bool
	{
	return is_up() && session == current;
	}

function now(): double
	{
	return time_to_double(current_time());
	}

# Zeek's JSON encoder would pass control bytes and bad UTF-8 through as they are.
function encode(text: string): string
	{
	if ( |text| <= max_text && plain == text )
		return text;

	local result = "";

	for ( i, part in split_string_all(text[:max_text], /[^A-Za-z0-9 \/._:\-]/) )
		result += i % 2 == 0 ? part : "%" + bytestring_to_hexstr(part);

	return result;
	}

function request(id: string, r: Request, lifetime: interval)
	{
	local m = r$match;

	Cluster::publish(to_bridge, request_v1, current, ++seq, now(), id, Spillway::word(r$action),
	                 m?$prefix ? cat(m$prefix) : "", m$proto == unknown_transport ? "" : cat(m$proto),
	                 m?$orig_h ? cat(m$orig_h) : "", m?$orig_p ? port_to_count(m$orig_p) : 0,
	                 m?$resp_h ? cat(m$resp_h) : "", m?$resp_p ? port_to_count(m$resp_p) : 0,
	                 r$permanent ? 0.0 : interval_to_double(lifetime),
	                 interval_to_double(r$idle_timeout), r$permanent, r$mirror, r?$watch,
	                 r?$watch ? cat(r$watch$client) : "", r?$watch ? cat(r$watch$server) : "",
	                 r?$watch ? interval_to_double(network_time() - r$watch$since) : 0.0,
	                 r?$watch ? r$watch$feed : "", encode(r$policy), encode(r$user), encode(r$path), encode(r$note));
	}

function renew(id: string, lifetime: interval)
	{
	Cluster::publish(to_bridge, renew_v1, current, ++seq, now(), id, interval_to_double(lifetime));
	}

function revoke(id: string, reason: string)
	{
	Cluster::publish(to_bridge, revoke_v1, current, ++seq, now(), id, encode(reason));
	}

function load(sensor: string, cpu: double, dropped: double)
	{
	Cluster::publish(to_bridge, load_v1, current, ++seq, now(), encode(sensor), cpu, dropped);
	}

function sync(last: bool)
	{
	Cluster::publish(to_bridge, sync_v1, current, ++seq, now(), last);
	}

event hello_v1(session: string, early_bypass: bool, max_lifetime: double) &priority=10
	{
	current = session;
	seq = 0;
	heard = current_time();
	missed = F;
	early_allowed = early_bypass;
	longest_lifetime = double_to_interval(max_lifetime);
	}

event ping_v1(session: string) &priority=10
	{
	if ( ! is_current(session) )
		return;

	heard = current_time();
	Cluster::publish(to_bridge, pong_v1, current, ++seq, now());
	}

event listen_for_silence()
	{
	if ( zeek_is_terminating() )
		return;

	# A bridge that has never come may just be starting.
	if ( ! missed && current_time() - heard > ( is_up() ? 1 : 6 ) * silence_limit )
		{
		current = "";
		missed = T;
		event Spillway::Bridge::lost();
		}

	schedule 1sec { listen_for_silence() };
	}

event zeek_init()
	{
	local live = Cluster::is_enabled() || reading_live_traffic() || exit_only_after_terminate;

	if ( ! expected || ! live || ! Spillway::is_manager() || getenv("ZEEKCTL_DISABLE_LISTEN") != "" )
		return;

	# From 8.1 on, a Zeek that zeekctl has not started has no backend.
	if ( ends_with(cat(Cluster::backend), "_NONE") )
		{
		Reporter::error("Spillway's bridge needs a cluster backend; @load frameworks/cluster/backend/broker");
		return;
		}

	Cluster::subscribe(to_zeek);
	heard = current_time();
	schedule 1sec { listen_for_silence() };

	# Zeek's WebSocket has no authentication, so loopback is not negotiable.
	if ( listen_port != 0/tcp &&
	     ! Cluster::listen_websocket(Cluster::WebSocketServerOptions($listen_addr=127.0.0.1,
	                                                                 $listen_port=listen_port)) )
		Reporter::error(fmt("Spillway cannot listen for its bridge on 127.0.0.1:%d", listen_port));
	}
