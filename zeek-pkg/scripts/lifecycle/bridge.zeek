##! Exchanges events with spillway-bridge, and keeps track of its session.
##! broker-bridge/spillway_bridge/events.py is the other end, and
##! docs/reference/bridge.md describes the events.
##!
##! Every event to the bridge begins with *session*, *seq* and *sent*. *seq* counts the
##! session's events from 1, and *sent* is the wall-clock time. In both directions text is
##! percent-encoded, and "" and 0 mean "not given".

@load base/frameworks/cluster
@load ../reports
@load ./types

module Spillway::Bridge;

export {
	## Whether Zeek waits for a bridge. With F it only logs its decisions.
	const expected = T &redef;

	## The loopback port on which the manager accepts the bridge's WebSocket. With
	## 0/tcp the manager does not listen.
	const listen_port = 27750/tcp &redef;

	## The bridge counts as lost when it has been silent for this long.
	const silence_limit = 5sec &redef;

	## Asks the controller for a shunt. Repeating a request changes nothing. *vlan*
	## counts only if *has_vlan* is set, and 0 then means untagged frames.
	global request_v2: event(session: string, seq: count, sent: double, id: string, action: string,
	                         prefix: string, proto: string, orig_h: string, orig_p: count,
	                         resp_h: string, resp_p: count, lifetime: double, idle_timeout: double,
	                         permanent: bool, mirror: bool, watched: bool, watched_client: string,
	                         watched_server: string, watched_for: double, feed: string, policy: string,
	                         user: string, path: string, note: string, has_vlan: bool, vlan: count,
	                         facts: string, service: bool);
	## Asks the controller to move a shunt's deadline to *lifetime* seconds from now.
	global renew_v1: event(session: string, seq: count, sent: double, id: string, lifetime: double);
	## Asks the controller to end a shunt.
	global revoke_v1: event(session: string, seq: count, sent: double, id: string, reason: string);
	## Gives the controller the CPU load and the share of dropped packets of the
	## process *id*.
	global load_v1: event(session: string, seq: count, sent: double, id: string, load: double,
	                      dropped: double);
	## Ends one batch of a resynchronisation. *last* says that no batch follows.
	global sync_v1: event(session: string, seq: count, sent: double, last: bool);
	## Asks for a page of this client's live shunts. *after* is "" or comes from the last page.
	global list_v1: event(session: string, seq: count, sent: double, after: string);
	## Answers the bridge's ping.
	global pong_v1: event(session: string, seq: count, sent: double);

	## Raised when the bridge starts a session. It gives the controller's limits for
	## this client.
	global hello_v1: event(session: string, early_bypass: bool, max_lifetime: double);
	## Raised when the bridge is ready for the next batch of a resynchronisation.
	global pull_v1: event(session: string);
	## Raised regularly while the bridge's session lasts.
	global ping_v1: event(session: string);
	## Raised when the controller has installed or ended a shunt. *action* is the
	## action as installed, and *bytes* is the switch's count so far.
	global outcome_v1: event(id: string, status: string, action: string, reason: string, bytes: count);
	## Raised just before the :zeek:see:`Spillway::Bridge::outcome_v1` of a shunt that
	## has ended. *code* says why, such as "deadline" or "held". *note* is the revoking
	## client's own reason. It is "" if the outcome's reason has a caveat to add.
	global end_code_v1: event(id: string, code: string, note: string);
	## Raised for each shunt of a page that has a policy and is not watched. *age* and
	## *lifetime* are the seconds since it was installed and until its deadline.
	global live_v1: event(id: string, action: string, mirror: bool, proto: string, orig_h: string,
	                      orig_p: count, resp_h: string, resp_p: count, has_vlan: bool, vlan: count,
	                      age: double, lifetime: double, policy: string, user: string, path: string,
	                      facts: string);
	## Raised after the page's *sent* shunts. *after* is "" if this was the last page.
	global listed_v1: event(session: string, sent: count, after: string);
	## Raised when the controller has refused the operation *op*.
	global refusal_v1: event(id: string, op: string, code: string, reason: string);

	## Raised when a transfer node's reporter shows that it is running. In all the
	## reporter's events, *seq* counts the feed's reports, and *clock* is the
	## reporter's own time.
	global dtn_alive_v1: event(feed: string, seq: count, clock: double);
	## Raised when a client has logged in to a transfer node. *addresses* lists the
	## hosts whose transfers the reporter may report, with spaces between them.
	global dtn_open_v1: event(feed: string, seq: count, clock: double, session: string, client: string,
	                          server: string, addresses: string, user: string, subject: string);
	## Raised for each command of a reported session.
	global dtn_command_v1: event(feed: string, seq: count, clock: double, session: string, text: string);
	## Raised for each reply of a reported session.
	global dtn_reply_v1: event(feed: string, seq: count, clock: double, session: string, code: count,
	                           text: string);
	## Raised when a reported session moves a file over its own connections. *paths*
	## has a word for each path, and *connections* has four for each connection: the
	## node's address and port, and then the peer's.
	global dtn_transfer_v1: event(feed: string, seq: count, clock: double, session: string, paths: string,
	                              verified: bool, direction: string, size: count, connections: string);
	## Raised when a reported session ends. If *lost* is not empty, it says why the
	## reporter can no longer follow the session.
	global dtn_close_v1: event(feed: string, seq: count, clock: double, session: string, lost: string);
	## Raised when the controller has lost a reporter's feed.
	global dtn_lost_v1: event(feed: string, reason: string);

	## Returns T while a bridge has a session. The functions that send an operation
	## must be called only then.
	global is_up: function(): bool;

	## Returns T if no bridge will come, so that Zeek only logs its decisions.
	global is_dry_run: function(): bool;

	## Returns T if *session* is the session of the connected bridge.
	global is_current: function(session: string): bool;

	## Sends :zeek:see:`Spillway::Bridge::request_v2`.
	global request: function(id: string, r: Spillway::ShuntRequest, lifetime: interval);
	## Sends :zeek:see:`Spillway::Bridge::renew_v1`.
	global renew: function(id: string, lifetime: interval);
	## Sends :zeek:see:`Spillway::Bridge::revoke_v1`.
	global revoke: function(id: string, reason: string);
	## Sends :zeek:see:`Spillway::Bridge::load_v1`.
	global load: function(sensor: string, cpu: double, dropped: double);
	## Sends :zeek:see:`Spillway::Bridge::list_v1`.
	global list: function(after: string);
	## Sends :zeek:see:`Spillway::Bridge::sync_v1`.
	global sync: function(last: bool);

	## Raised when the bridge has been silent for too long, or has never connected.
	global lost: event();

	## Whether the controller allows this client early bypasses. It is T until the
	## first session starts, and therefore in a dry run.
	global early_allowed = T;
	## The longest lifetime that the controller allows this client's shunts.
	global longest_lifetime = 3650days;
}

const to_bridge = "spillway/to-bridge";
const to_zeek = "spillway/to-zeek";
const max_text = 4096;
const plain = /[A-Za-z0-9 \/._:,\"{}\[\]\-]*/;

global current_session = "";
global seq = 0;
global heard: time;
global loss_reported = F;

function is_up(): bool
	{
	return current_session != "";
	}

function is_dry_run(): bool
	{
	return ! expected || ! ( Spillway::has_live_sensors() || exit_only_after_terminate );
	}

function is_current(session: string): bool
	{
	return is_up() && session == current_session;
	}

function now(): double
	{
	return time_to_double(current_time());
	}

# Percent-encodes the text, because Zeek's JSON encoder passes control bytes and invalid UTF-8
# through unchanged.
function encode(text: string): string
	{
	if ( |text| <= max_text && plain == text )
		return text;

	local result = "";

	for ( i, part in split_string_all(text[:max_text], /[^A-Za-z0-9 \/._:,\"{}\[\]\-]/) )
		result += i % 2 == 0 ? part : "%" + bytestring_to_hexstr(part);

	return result;
	}

function request(id: string, r: Spillway::ShuntRequest, lifetime: interval)
	{
	local m = r$match;

	Cluster::publish(to_bridge, request_v2, current_session, ++seq, now(), id, Spillway::word(r$action),
	                 m?$prefix ? cat(m$prefix) : "", m$proto == unknown_transport ? "" : cat(m$proto),
	                 m?$orig_h ? cat(m$orig_h) : "", m?$orig_p ? port_to_count(m$orig_p) : 0,
	                 m?$resp_h ? cat(m$resp_h) : "", m?$resp_p ? port_to_count(m$resp_p) : 0,
	                 r$permanent ? 0.0 : interval_to_double(lifetime),
	                 interval_to_double(r$idle_timeout), r$permanent, r$mirror, r?$watch,
	                 r?$watch ? cat(r$watch$client) : "", r?$watch ? cat(r$watch$server) : "",
	                 r?$watch ? interval_to_double(network_time() - r$watch$since) : 0.0,
	                 r?$watch ? r$watch$feed : "", encode(r$policy), encode(r$user), encode(r$path), encode(r$note),
	                 m?$vlan, m?$vlan ? m$vlan : 0, encode(r$facts), r$service);
	}

function renew(id: string, lifetime: interval)
	{
	Cluster::publish(to_bridge, renew_v1, current_session, ++seq, now(), id, interval_to_double(lifetime));
	}

function revoke(id: string, reason: string)
	{
	Cluster::publish(to_bridge, revoke_v1, current_session, ++seq, now(), id, encode(reason));
	}

function load(sensor: string, cpu: double, dropped: double)
	{
	Cluster::publish(to_bridge, load_v1, current_session, ++seq, now(), encode(sensor), cpu, dropped);
	}

function list(after: string)
	{
	Cluster::publish(to_bridge, list_v1, current_session, ++seq, now(), encode(after));
	}

function sync(last: bool)
	{
	Cluster::publish(to_bridge, sync_v1, current_session, ++seq, now(), last);
	}

event hello_v1(session: string, early_bypass: bool, max_lifetime: double) &priority=10
	{
	current_session = session;
	seq = 0;
	heard = current_time();
	loss_reported = F;
	early_allowed = early_bypass;
	longest_lifetime = double_to_interval(max_lifetime);
	}

event ping_v1(session: string) &priority=10
	{
	if ( ! is_current(session) )
		return;

	heard = current_time();
	Cluster::publish(to_bridge, pong_v1, current_session, ++seq, now());
	}

event check_silence()
	{
	if ( zeek_is_terminating() )
		return;

	# A bridge that has never connected gets longer, since it may still be starting.
	if ( ! loss_reported && current_time() - heard > ( is_up() ? 1 : 6 ) * silence_limit )
		{
		current_session = "";
		loss_reported = T;
		event Spillway::Bridge::lost();
		}

	schedule 1sec { check_silence() };
	}

event zeek_init()
	{
	if ( is_dry_run() || ! Spillway::is_manager() || getenv("ZEEKCTL_DISABLE_LISTEN") != "" )
		return;

	# From Zeek 8.1 on, a Zeek that zeekctl has not started has no cluster backend.
	if ( ends_with(cat(Cluster::backend), "_NONE") )
		{
		Reporter::error("Spillway's bridge needs a cluster backend; @load frameworks/cluster/backend/broker");
		return;
		}

	Cluster::subscribe(to_zeek);
	heard = current_time();
	schedule 1sec { check_silence() };

	# Zeek's WebSocket has no authentication, so it listens only on loopback.
	if ( listen_port != 0/tcp &&
	     ! Cluster::listen_websocket(Cluster::WebSocketServerOptions($listen_addr=127.0.0.1,
	                                                                 $listen_port=listen_port)) )
		Reporter::error(fmt("Spillway cannot listen for its bridge on 127.0.0.1:%d", listen_port));
	}
