##! Optional: let NetControl's drop_address, drop_connection and shunt_flow act
##! on the switch. Load it with ``@load spillway/netcontrol``.
##!
##! A drop becomes a block. A shunted flow becomes a whitelist: NetControl asks
##! to spare the sensors, not to pass the firewall. Both cover both directions.

@load base/frameworks/netcontrol
@load ./detectors/encapsulation
@load ./manager/lifecycle
@load ./manager/workers
@load ./policy/windows

module Spillway;

export {
	## The plugin's priority among NetControl's plugins.
	const netcontrol_priority: int = +0 &redef;
}

type RuleShunt: record {
	rule: NetControl::Rule;
	plugin: NetControl::PluginState;
	shunt: Shunt;
	added: bool &default=F;
};

redef record Shunt += {
	rule_id: string &optional;
};

global rule_shunts: table[string] of RuleShunt;

# What the sensors know of the connection that a rule names.
type RuleFacts: record {
	framing: Framing &default=Framing();
	control: bool &default=F;
};

# The rules that wait for the workers, each with what they have said so far.
global rule_facts: table[string] of RuleFacts;

# A rule may name any connection, and not only one between a policy's hosts.
function examine_any(c: connection)
	{
	if ( c?$spillway_framing )
		examine_frame(c);
	else if ( has_packet() && encapsulation_of(c) != "" )
		{
		examine_frames(c);

		# If this is the answer, the first frame was plain.
		if ( c?$spillway_framing && "h" in c$history )
			c$spillway_framing$plain = T;
		}
	}

event new_connection(c: connection) &priority=10
	{
	examine_any(c);
	}

event connection_established(c: connection) &priority=10
	{
	examine_any(c);
	}

function facts_of(id: conn_id): RuleFacts
	{
	if ( ! connection_exists(id) )
		return RuleFacts();

	local c = lookup_connection(id);
	return RuleFacts($framing=c?$spillway_framing ? c$spillway_framing : Framing($plain=T),
	                 $control=c?$spillway && c$spillway$control);
	}

event rule_facts_reported(rule_id: string, facts: RuleFacts)
	{
	if ( rule_id !in rule_facts )
		return;

	local known = rule_facts[rule_id];
	known$control = known$control || facts$control;
	known$framing$plain = known$framing$plain || facts$framing$plain;

	if ( facts$framing$encapsulation != "" )
		known$framing$encapsulation = facts$framing$encapsulation;
	}

event rule_facts_requested(rule_id: string, id: conn_id, roll_call: string)
	{
	Cluster::publish(Cluster::manager_topic, rule_facts_reported, rule_id, facts_of(id));
	answer_roll_call(roll_call);
	}

function is_one_host(net: subnet): bool
	{
	return subnet_width(net) == ( is_v4_subnet(net) ? 32 : 128 );
	}

function match_for(orig_h: addr, orig_p: port, resp_h: addr, resp_p: port): Spillway::Bridge::Match
	{
	return Spillway::Bridge::Match($proto=get_port_transport_proto(resp_p), $orig_h=orig_h, $orig_p=orig_p,
	                               $resp_h=resp_h, $resp_p=resp_p);
	}

# The match for a rule; one with neither prefix nor hosts if no shunt can express it.
function rule_match(r: NetControl::Rule): Spillway::Bridge::Match
	{
	local e = r$entity;
	local m = Spillway::Bridge::Match();

	if ( r$ty != NetControl::DROP )
		return m;

	if ( e$ty == NetControl::ADDRESS && r$target == NetControl::FORWARD )
		return Spillway::Bridge::Match($prefix=e$ip);

	if ( e$ty == NetControl::CONNECTION )
		m = match_for(e$conn$orig_h, e$conn$orig_p, e$conn$resp_h, e$conn$resp_p);

	# To block both directions of a flow would drop more than was asked for.
	if ( e$ty == NetControl::FLOW && r$target == NetControl::MONITOR && e$flow?$src_h && e$flow?$dst_h &&
	     e$flow?$src_p && e$flow?$dst_p && is_one_host(e$flow$src_h) && is_one_host(e$flow$dst_h) )
		m = match_for(subnet_to_addr(e$flow$src_h), e$flow$src_p, subnet_to_addr(e$flow$dst_h), e$flow$dst_p);

	return m$proto == tcp || m$proto == udp ? m : Spillway::Bridge::Match();
	}

function row_for_match(m: Spillway::Bridge::Match): Info
	{
	local row = Info($ts=network_time(), $status="", $trigger="netcontrol");

	if ( m?$prefix )
		row$orig_h = subnet_to_addr(m$prefix);
	else
		{
		row$proto = m$proto;
		row$orig_h = m$orig_h;
		row$orig_p = m$orig_p;
		row$resp_h = m$resp_h;
		row$resp_p = m$resp_p;
		}

	return row;
	}

# Ask for the rule's shunt. Returns why there will be none, or "".
function request_for_rule(plugin: NetControl::PluginState, r: NetControl::Rule, facts: RuleFacts): string
	{
	local m = rule_match(r);
	local blocks = r$target == NetControl::FORWARD;
	local why_not = "";

	if ( rules_out(facts$framing, blocks ? BLOCK : WHITELIST) )
		why_not = unmatchable(facts$framing);
	else if ( facts$control && ! blocks )
		why_not = "a control channel is never shunted";

	if ( why_not != "" )
		{
		write_row(row_for_match(m), "declined", why_not);
		return why_not;
		}

	local expires = r?$expire && r$expire > 0sec;
	local request = Spillway::Bridge::Request($action=blocks ? BLOCK : WHITELIST, $match=m,
	                                          $permanent=blocks && ! expires,
	                                          $idle_timeout=blocks ? 0sec : idle_timeout,
	                                          $note=r?$location ? r$location : "");

	# The log's columns hold an address, not a prefix.
	if ( m?$prefix && ! is_one_host(m$prefix) )
		request$note = strip(fmt("%s %s", m$prefix, request$note));

	local deadline = request$permanent ? Spillway::Windows::never :
	    network_time() + ( expires ? r$expire : max_lifetime );
	local s = request_shunt(request, deadline, row_for_match(m));

	if ( s$ended )
		return s$reason;

	s$rule_id = r$id;
	rule_shunts[r$id] = RuleShunt($rule=r, $plugin=plugin, $shunt=s);
	return "";
	}

function add_rule(plugin: NetControl::PluginState, r: NetControl::Rule): bool
	{
	local m = rule_match(r);

	# An address is blocked however it was seen, since its next packets may be plain.
	if ( ! m?$orig_h )
		return m?$prefix && request_for_rule(plugin, r, RuleFacts()) == "";

	local id = conn_id($orig_h=m$orig_h, $orig_p=m$orig_p, $resp_h=m$resp_h, $resp_p=m$resp_p,
	                   $proto=m$proto == tcp ? 6 : 17);

	if ( r$entity?$conn )
		id$ctx = r$entity$conn$ctx;

	if ( |workers_heard()| == 0 || |rule_facts| >= max_shunts )
		return request_for_rule(plugin, r, facts_of(id)) == "";

	rule_facts[r$id] = RuleFacts();

	local roll_call = start_roll_call(function [plugin, r](complete: bool)
		{
		local fault = request_for_rule(plugin, r, rule_facts[r$id]);
		delete rule_facts[r$id];

		if ( fault != "" )
			event NetControl::rule_error(r, plugin, fault);
		});

	Cluster::publish(Cluster::worker_topic, rule_facts_requested, r$id, id, roll_call);
	return T;
	}

function remove_rule(plugin: NetControl::PluginState, r: NetControl::Rule, reason: string): bool
	{
	if ( r$id !in rule_shunts )
		return F;

	release(rule_shunts[r$id]$shunt, reason == "" ? "NetControl removed it" : reason);
	return T;
	}

hook shunt_heard_of(s: Shunt)
	{
	if ( ! s?$rule_id )
		return;

	local entry = rule_shunts[s$rule_id];

	if ( ! s$ended )
		{
		if ( ! entry$added )
			event NetControl::rule_added(entry$rule, entry$plugin);

		entry$added = T;
		return;
		}

	delete rule_shunts[s$rule_id];

	if ( ! entry$added )
		event NetControl::rule_error(entry$rule, entry$plugin, s$reason);
	else if ( s?$ending )
		event NetControl::rule_removed(entry$rule, entry$plugin);
	else
		event NetControl::rule_timeout(entry$rule, NetControl::FlowInfo($byte_count=s?$bytes ? s$bytes : 0),
		                               entry$plugin);
	}

# It is active at once, bridge or no bridge: NetControl fails every rule, for
# every plugin, while one of them is not.
event NetControl::init()
	{
	local plugin = NetControl::Plugin($name=function(state: NetControl::PluginState): string { return "Spillway"; },
	                                  $can_expire=T, $add_rule=add_rule, $remove_rule=remove_rule);
	NetControl::activate(NetControl::PluginState($plugin=plugin), netcontrol_priority);
	}
