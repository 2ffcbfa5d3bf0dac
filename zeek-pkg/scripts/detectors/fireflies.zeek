##! Recognises the connections that SciTags fireflies name. A firefly is a UDP datagram with a
##! flow's addresses and ports, and its experiment and activity.
##!
##! The firefly and its flow may reach different workers, so each tag goes by way of the manager
##! to all of them.

@load ./fingerprints

module Spillway;

export {
	## The most flows whose fireflies a worker takes up within ten seconds. It ignores
	## the fireflies of any more.
	const max_recent_tags = 50000 &redef;

	## Raised by a signature when a UDP flow begins with a firefly.
	global firefly_seen: event(state: signature_state, data: string);
}

@load-sigs ./fireflies.sig

redef udp_content_ports += { 10514/udp };

# A firefly may be seen before its connection is.
global recent_tags: table[conn_id] of Tag &write_expire=10sec;

# A real one has about 500 bytes. The limit also bounds how deeply the JSON parser recurses.
const max_firefly_bytes = 4096;

# The members of a firefly that matter. Their names in the JSON have hyphens.
type FireflyLifecycle: record {
	state: string;
};

type FireflyContext: record {
	experiment_id: count;
	activity_id: count;
};

type FireflyFlow: record {
	protocol: string;
	src_ip: string;
	src_port: count;
	dst_ip: string;
	dst_port: count;
};

type Firefly: record {
	flow_lifecycle: FireflyLifecycle;
	context: FireflyContext;
	flow_id: FireflyFlow;
};

event zeek_init()
	{
	disable_event_group("spillway-tagged");
	disable_event_group("spillway-fireflies");
	}

function without_hyphens(name: string): string
	{
	return subst_string(name, "-", "_");
	}

function is_well_formed(f: FireflyFlow): bool
	{
	return f$protocol == /tcp|udp/i && is_valid_ip(f$src_ip) && is_valid_ip(f$dst_ip) && f$src_port < 65536 &&
	    f$dst_port < 65536;
	}

function id_of(f: FireflyFlow): conn_id
	{
	local proto = to_lower(f$protocol) == "tcp" ? tcp : udp;
	return conn_id($orig_h=to_addr(f$src_ip), $orig_p=count_to_port(f$src_port, proto), $resp_h=to_addr(f$dst_ip),
	               $resp_p=count_to_port(f$dst_port, proto), $proto=proto == tcp ? 6 : 17);
	}

function reversed(id: conn_id): conn_id
	{
	return conn_id($orig_h=id$resp_h, $orig_p=id$resp_p, $resp_h=id$orig_h, $resp_p=id$orig_p, $proto=id$proto);
	}

function take_firefly(sender: addr, contents: string)
	{
	if ( ( sender !in local_hosts && sender !in remote_hosts ) || |contents| > max_firefly_bytes ||
	     "firefly-json" !in contents )
		return;

	local parsed = from_json(match_pattern(contents, /\{(.|\n)*\}/)$str, Firefly, without_hyphens);

	if ( ! parsed$valid )
		return;

	local firefly = parsed$v as Firefly;

	if ( firefly$flow_lifecycle$state != /start|ongoing/ || ! is_well_formed(firefly$flow_id) )
		return;

	local id = id_of(firefly$flow_id);

	# A third host must not tag the flows of others.
	if ( ( sender != id$orig_h && sender != id$resp_h ) || ! is_in_scope(id) )
		return;

	if ( |recent_tags| < max_recent_tags )
		send_flow_tagged(id, Tag($experiment=firefly$context$experiment_id, $activity=firefly$context$activity_id));
	else
		Reporter::net_weird("spillway_too_many_fireflies");
	}

# A handler of udp_contents costs Zeek something for every UDP packet, so it is off until there
# has been a firefly. The signature matches only the first of each UDP flow.
event firefly_seen(state: signature_state, data: string)
	{
	enable_event_group("spillway-fireflies");
	take_firefly(state$is_orig ? state$conn$id$orig_h : state$conn$id$resp_h, data);
	}

event udp_contents(u: connection, is_orig: bool, contents: string) &group="spillway-fireflies"
	{
	take_firefly(is_orig ? u$id$orig_h : u$id$resp_h, contents);
	}

function tag_connection(c: connection, tag: Tag)
	{
	local s = report_of(c);

	if ( s?$tag && cat(s$tag) == cat(tag) )
		return;

	s$tag = tag;

	if ( SCITAG in s$triggers )
		report_again(c);
	else if ( c?$spillway_framing )
		recognise(c, SCITAG);
	else
		{
		# The connection's frames can be examined only at one of its own packets.
		ConnThreshold::set_packets_threshold(c, c$orig$num_pkts + 1, T);
		ConnThreshold::set_packets_threshold(c, c$resp$num_pkts + 1, F);
		}

	if ( ! c?$spillway_sender_at )
		look_for_sender(c, sender_bytes);
	}

# Senders disagree on which end is the source.
event flow_tagged(id: conn_id, tag: Tag)
	{
	enable_event_group("spillway-tagged");
	delete recent_tags[reversed(id)];

	if ( |recent_tags| < max_recent_tags )
		recent_tags[id] = tag;

	# Zeek finds a connection by either order of its ends.
	if ( connection_exists(id) )
		tag_connection(lookup_connection(id), tag);
	}

event connection_established(c: connection) &group="spillway-tagged" &priority=-1
	{
	for ( _, id in vector(c$id, reversed(c$id)) )
		if ( id in recent_tags )
			tag_connection(c, recent_tags[id]);
	}

event ConnThreshold::packets_threshold_crossed(c: connection, threshold: count, is_orig: bool) &group="spillway-tagged"
	{
	if ( c?$spillway && c$spillway?$tag && connection_exists(c$id) )
		recognise(c, SCITAG);
	}
