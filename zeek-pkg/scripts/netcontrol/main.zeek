##! An optional NetControl plugin that lets drop_address, drop_connection and shunt_flow act
##! on the switch. Load it with ``@load spillway/netcontrol``.
##!
##! A drop becomes a block. A shunted flow becomes a whitelist, because NetControl asks only
##! to spare the sensors and not to skip the firewall. Both cover both directions.

@load base/frameworks/netcontrol
@load ../detectors/connections
@load ../lifecycle/main
@load ../policy/windows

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

# Runs before a rule on a connection is decided. A handler that breaks takes over the rule, and
# calls request_for_rule later.
global decide_rule_now: hook(plugin: NetControl::PluginState, r: NetControl::Rule, id: conn_id);

# Examines the frames of every connection, because a rule may name any, and not only one between a
# policy's hosts.
function examine_any(c: connection)
	{
	if ( c?$spillway_framing )
		examine_frame(c);
	else if ( has_packet() && encapsulation_of(c) != "" )
		{
		examine_frames(c);

		# If this packet is the SYN-ACK, the SYN was plain, or it would have been
		# examined.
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

function is_one_host(net: subnet): bool
	{
	return subnet_width(net) == ( is_v4_subnet(net) ? 32 : 128 );
	}

function match_for(orig_h: addr, orig_p: port, resp_h: addr, resp_p: port): Match
	{
	return Match($proto=get_port_transport_proto(resp_p), $orig_h=orig_h, $orig_p=orig_p,
	             $resp_h=resp_h, $resp_p=resp_p);
	}

# Returns the match for a rule. If no shunt can express the rule, the match has neither a prefix
# nor hosts.
function rule_match(r: NetControl::Rule): Match
	{
	local e = r$entity;
	local m = Match();

	if ( r$ty != NetControl::DROP )
		return m;

	if ( e$ty == NetControl::ADDRESS && r$target == NetControl::FORWARD )
		return Match($prefix=e$ip);

	if ( e$ty == NetControl::CONNECTION )
		m = match_for(e$conn$orig_h, e$conn$orig_p, e$conn$resp_h, e$conn$resp_p);

	# A flow can only be whitelisted. A block covers both directions, and would drop more than
	# the rule asks for.
	if ( e$ty == NetControl::FLOW && r$target == NetControl::MONITOR && e$flow?$src_h && e$flow?$dst_h &&
	     e$flow?$src_p && e$flow?$dst_p && is_one_host(e$flow$src_h) && is_one_host(e$flow$dst_h) )
		m = match_for(subnet_to_addr(e$flow$src_h), e$flow$src_p, subnet_to_addr(e$flow$dst_h), e$flow$dst_p);

	return m$proto == tcp || m$proto == udp ? m : Match();
	}

function row_for_match(m: Match): Info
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

# Requests the rule's shunt. Returns the reason why there will be none, or "".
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
		write_row(row_for_match(m), "declined", why_not, facts$control ? "control_channel" : "encapsulation");
		return why_not;
		}

	local expires = r?$expire && r$expire > 0sec;
	local request = ShuntRequest($action=blocks ? BLOCK : WHITELIST, $match=m,
	                             $permanent=blocks && ! expires,
	                             $idle_timeout=blocks ? 0sec : idle_timeout,
	                             $note=r?$location ? r$location : "");

	# The log has a column for an address but not for a prefix, so the prefix goes into the
	# note.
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

	# An address is blocked even if its frames were encapsulated, since its next frames may be
	# plain.
	if ( ! m?$orig_h )
		return m?$prefix && request_for_rule(plugin, r, RuleFacts()) == "";

	local id = conn_id($orig_h=m$orig_h, $orig_p=m$orig_p, $resp_h=m$resp_h, $resp_p=m$resp_p,
	                   $proto=m$proto == tcp ? 6 : 17);

	if ( r$entity?$conn )
		id$ctx = r$entity$conn$ctx;

	if ( ! hook decide_rule_now(plugin, r, id) )
		return T;

	return request_for_rule(plugin, r, facts_of(id)) == "";
	}

function remove_rule(plugin: NetControl::PluginState, r: NetControl::Rule, reason: string): bool
	{
	if ( r$id !in rule_shunts )
		return F;

	release(rule_shunts[r$id]$shunt, reason == "" ? "NetControl removed it" : reason);
	return T;
	}

hook shunt_updated(s: Shunt)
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

# The plugin is active at once, even without a bridge. While any plugin is inactive, NetControl
# fails every rule for every plugin.
event NetControl::init()
	{
	local plugin = NetControl::Plugin($name=function(state: NetControl::PluginState): string { return "Spillway"; },
	                                  $can_expire=T, $add_rule=add_rule, $remove_rule=remove_rule);
	NetControl::activate(NetControl::PluginState($plugin=plugin), netcontrol_priority);
	}
