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

# The members of a firefly that matter have names of their own. They are picked out one by one,
# because from_json would log an error for each damaged datagram.
const firefly_member = /\"(state|protocol|(src|dst)-(ip|port)|(experiment|activity)-id)\"[ \t\r\n]*:[ \t\r\n]*(\"[^\"]{1,45}\"|[0-9]+)/;
const firefly_formats = table(["state"] = /start|ongoing/, ["protocol"] = /tcp|udp/,
                              ["src-ip"] = /[0-9a-f:.]+/, ["dst-ip"] = /[0-9a-f:.]+/,
                              ["src-port"] = /[0-9]{1,5}/, ["dst-port"] = /[0-9]{1,5}/,
                              ["experiment-id"] = /[0-9]{1,9}/, ["activity-id"] = /[0-9]{1,9}/);

event zeek_init()
	{
	disable_event_group("spillway-tagged");
	disable_event_group("spillway-fireflies");
	}

# Returns the members that are well-formed, by name.
function members_of(firefly: string): table[string] of string
	{
	local members: table[string] of string;

	for ( _, member in find_all_ordered(firefly, firefly_member) )
		{
		local parts = split_string1(to_lower(gsub(member, /[\" \t\r\n]/, "")), /:/);

		if ( parts[1] == firefly_formats[parts[0]] )
			members[parts[0]] = parts[1];
		}

	return members;
	}

function reversed(id: conn_id): conn_id
	{
	return conn_id($orig_h=id$resp_h, $orig_p=id$resp_p, $resp_h=id$orig_h, $resp_p=id$orig_p, $proto=id$proto);
	}

function take_firefly(sender: addr, contents: string)
	{
	if ( ( sender !in local_hosts && sender !in remote_hosts ) || "firefly-json" !in contents )
		return;

	local m = members_of(contents);

	if ( |m| < |firefly_formats| || ! is_valid_ip(m["src-ip"]) || ! is_valid_ip(m["dst-ip"]) ||
	     to_count(m["src-port"]) > 65535 || to_count(m["dst-port"]) > 65535 )
		return;

	local id = conn_id($orig_h=to_addr(m["src-ip"]), $orig_p=to_port(m["src-port"] + "/" + m["protocol"]),
	                   $resp_h=to_addr(m["dst-ip"]), $resp_p=to_port(m["dst-port"] + "/" + m["protocol"]),
	                   $proto=m["protocol"] == "tcp" ? 6 : 17);

	# A third host must not tag the flows of others.
	if ( ( sender != id$orig_h && sender != id$resp_h ) || ! is_in_scope(id) )
		return;

	if ( |recent_tags| < max_recent_tags )
		send_flow_tagged(id, Tag($experiment=to_count(m["experiment-id"]), $activity=to_count(m["activity-id"])));
	else
		Reporter::net_weird("spillway_too_many_fireflies");
	}

# A handler of udp_contents costs Zeek something for every UDP packet, so it is off until a
# policy's host sends a firefly. The signature matches only the first of each UDP flow.
event firefly_seen(state: signature_state, data: string)
	{
	local sender = state$is_orig ? state$conn$id$orig_h : state$conn$id$resp_h;

	if ( sender in local_hosts || sender in remote_hosts )
		enable_event_group("spillway-fireflies");

	take_firefly(sender, data);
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
