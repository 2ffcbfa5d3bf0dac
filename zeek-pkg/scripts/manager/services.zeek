##! Adds up the connections from one host to another's port, whichever workers see them, and
##! judges them as one service.
##!
##! A service's shunt hides all but the handshake and the close of later connections. So the service
##! is judged without any one connection's facts. Where it gets no shunt, each connection may still
##! earn its own.

@load ../lifecycle/adoption
@load ./review

module Spillway;

export {
	## The most services that the manager follows. Further ones get no shunt of their own.
	const max_services = 20000 &redef;
}

# While a service has fresh traffic and no shunt, it is judged anew this often, and gets another
# row. controller/spillway/explain/services.py relies on this.
const service_rows_interval = 10min;

function keep_if_in_use(t: table[addr, addr, port] of Service, client: addr, server: addr, at: port): interval
	{
	local s = t[client, server, at];
	local in_use = |s$flows| > 0 || has_shunt(s$target) || network_time() - s$active < threshold_time;
	return in_use ? 1min : 0sec;
	}

global services: table[addr, addr, port] of Service &create_expire=1min &expire_func=keep_if_in_use;

# The uids of the connections that a server has opened from a service's port to its client. A
# service's shunt would cover them too.
global opened_by_server: table[addr, addr, port] of set[string];

function judge_service(s: Service): Verdict
	{
	local t = s$transfer;
	local v = judge(copy(t), prior_grant_of(s$target));
	recheck_at(v$recheck);

	if ( grants(v$action) && s$has_control_channel )
		return decline(v, "control_channel", "a control channel is never shunted");

	if ( grants(v$action) && [t$orig_h, t$resp_h, t$resp_p] in opened_by_server )
		return decline(v, "shared_port", "it would cover a connection from the service's port");

	if ( grants(v$action) && s$over_limit )
		return decline(v, "limit", "there are more connections than the manager follows");

	# A block is for the connection that earns it.
	return v$action == BLOCK ? decline(v, "block", "the policy blocks it") : v;
	}

# Logs why the service gets no shunt, unless the row of a connection gives the same cause.
function explain_service(s: Service, v: Verdict)
	{
	local uid = s$transfer$uid;
	local has_own_row = uid in flows && |flows[uid]$report$triggers| > 0 && v$code != "shared_port";

	# A short connection's row cannot say that its service has passed the threshold.
	if ( has_own_row && v$code in veto_codes && THRESHOLD in s$transfer$triggers )
		has_own_row = flows[uid]$vetoed || THRESHOLD in flows[uid]$report$triggers;

	if ( v$code != s$explained && v$code != "min_size" && ! has_own_row && ! has_shunt(s$target) && |s$flows| > 0 )
		write_declined(v);

	s$explained = v$code;
	}

function review_service(s: Service)
	{
	if ( |s$transfer$triggers| == 0 || zeek_is_terminating() )
		return;

	local v = judge_service(s);
	local before = cat(s$covers, has_shunt(s$target) ? s$target$shunt$id : "");

	if ( v$action == INSPECT )
		explain_service(s, v);
	else if ( |s$flows| > 0 || has_shunt(s$target) )
		{
		s$explained = "";
		grant_target(s$target, v, vector(v));
		}

	s$covers = v$action != INSPECT && s$target?$shunt && ! ( s$target$shunt$refused && s$target$shunt$ended );

	if ( s$announced != ( s$covers && has_shunt(s$target) ) )
		{
		s$announced = ! s$announced;
		send_service_shunted(s$transfer$orig_h, s$transfer$resp_h, s$transfer$resp_p, s$announced);
		}

	if ( before == cat(s$covers, has_shunt(s$target) ? s$target$shunt$id : "") )
		return;

	# The connections that still qualify get their own shunts before the service's is revoked.
	for ( uid in s$flows )
		update_flow(flows[uid]);

	if ( v$action == INSPECT && revoke_target(s$target, v) )
		for ( uid in s$flows )
			update_flow(flows[uid]);
	}

event review_service_soon(client: addr, server: addr, at: port)
	{
	if ( [client, server, at] !in services )
		return;

	local s = services[client, server, at];
	review_service(s);

	for ( uid in s$flows )
		if ( flows[uid]?$active_shunt && ! is_live(flows[uid]$active_shunt) )
			update_flow(flows[uid]);
	}

function review_all_services()
	{
	for ( _, s in services )
		review_service(s);
	}

function new_service(t: Transfer): Service
	{
	t$service = T;
	return services[t$orig_h, t$resp_h, t$resp_p] = Service($transfer=t, $active=network_time(), $next_row=network_time(),
	                                                        $window=RateWindow($times=vector(network_time())));
	}

# Makes the connection a member of its service, if the service's shunt could cover it.
function join_service(f: Flow)
	{
	local id = f$report$id;
	local t = Transfer($uid=f$report$uid, $orig_h=id$orig_h, $resp_h=id$resp_h, $resp_p=id$resp_p, $triggers=set());

	if ( f$report$framing?$vlan )
		t$vlan = f$report$framing$vlan;

	if ( [id$orig_h, id$resp_h, id$resp_p] !in services && |services| >= max_services )
		{
		Reporter::net_weird("spillway_too_many_services");
		return;
		}

	local s = [id$orig_h, id$resp_h, id$resp_p] in services ? services[id$orig_h, id$resp_h, id$resp_p] : new_service(t);

	# On another VLAN the same addresses may be other hosts.
	if ( s$transfer?$vlan && ! ( t?$vlan && t$vlan == s$transfer$vlan ) )
		return;

	add s$flows[f$report$uid];
	f$service = s;
	}

# Counts a member's report towards its service, and judges the service if that may change anything.
function count_report(s: Service, f: Flow, report: ConnectionReport)
	{
	local found: set[Trigger];
	s$active = network_time();

	if ( report$established && report$framing$encapsulation == "" )
		{
		found = report$triggers - f$counted_triggers;
		f$counted_triggers += found;
		s$transfer$size += report$size - f$counted_bytes;

		if ( add_bytes(s$window, report$size - f$counted_bytes) )
			add found[THRESHOLD];

		f$counted_bytes = report$size;
		}

	local is_news = ! ( found <= s$transfer$triggers ) || ( report$control && ! s$has_control_channel );
	s$transfer$triggers += found;
	s$has_control_channel = s$has_control_channel || report$control;

	if ( |found| > 0 && ! has_shunt(s$target) )
		{
		s$transfer$uid = report$uid;

		if ( network_time() >= s$next_row )
			{
			s$next_row = network_time() + service_rows_interval;
			s$target$request_key = "";
			s$explained = "";
			}
		}

	if ( is_news || ( ! has_shunt(s$target) && ( |found| > 0 || report$first ) ) )
		review_service(s);
	}

hook flow_reported(f: Flow, report: ConnectionReport)
	{
	local id = report$id;

	if ( report$from_service && report$first )
		{
		if ( [id$resp_h, id$orig_h, id$orig_p] !in opened_by_server )
			opened_by_server[id$resp_h, id$orig_h, id$orig_p] = set();

		add opened_by_server[id$resp_h, id$orig_h, id$orig_p][report$uid];

		if ( [id$resp_h, id$orig_h, id$orig_p] in services )
			review_service(services[id$resp_h, id$orig_h, id$orig_p]);
		}

	if ( report$to_service && ! f?$service && ! report$closed )
		join_service(f);

	if ( f?$service )
		count_report(f$service, f, report);
	}

# The manager would not learn when this connection ends, so the service has no shunt until it is forgotten.
hook flow_over_limit(report: ConnectionReport)
	{
	local id = report$id;

	if ( report$from_service && [id$resp_h, id$orig_h, id$orig_p] in services )
		{
		local s = services[id$resp_h, id$orig_h, id$orig_p];
		s$over_limit = T;
		review_service(s);
		}
	}

hook flow_forgotten(f: Flow)
	{
	local id = f$report$id;

	if ( f?$service )
		delete f$service$flows[f$report$uid];

	if ( [id$resp_h, id$orig_h, id$orig_p] !in opened_by_server )
		return;

	delete opened_by_server[id$resp_h, id$orig_h, id$orig_p][f$report$uid];

	if ( |opened_by_server[id$resp_h, id$orig_h, id$orig_p]| == 0 )
		{
		delete opened_by_server[id$resp_h, id$orig_h, id$orig_p];
		event review_service_soon(id$resp_h, id$orig_h, id$orig_p);
		}
	}

hook shunt_updated(s: Shunt)
	{
	local m = s$request$match;

	if ( ! s$request$service || ! s$ended || [m$orig_h, m$resp_h, m$resp_p] !in services )
		return;

	# The traffic that comes after the end is another transfer.
	if ( s$installed )
		services[m$orig_h, m$resp_h, m$resp_p]$next_row = network_time();

	if ( ! s?$ending )
		event review_service_soon(m$orig_h, m$resp_h, m$resp_p);
	}

hook retry_wanted(s: Shunt)
	{
	if ( s$request$service )
		event review_service_soon(s$request$match$orig_h, s$request$match$resp_h, s$request$match$resp_p);
	}

hook shunt_adopted(s: Shunt, t: Transfer) &priority=5
	{
	if ( ! t$service )
		return;

	local service = [t$orig_h, t$resp_h, t$resp_p] in services ? services[t$orig_h, t$resp_h, t$resp_p] : new_service(t);

	if ( has_shunt(service$target) )
		{
		release(s, "a newer shunt covers its service");
		return;
		}

	service$transfer = t;
	service$target = Target($shunt=s, $prior=PriorGrant($policy=s$request$policy, $until=s$deadline));
	service$covers = T;
	review_service(service);

	for ( uid in service$flows )
		update_flow(flows[uid]);
	}
