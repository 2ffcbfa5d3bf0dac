##! Finds out whether the switch can match a connection's frames, and on which VLAN.
##!
##! A shunt's entries match IP directly after the Ethernet header or after one VLAN tag.
##! Zeek decodes many more encapsulations, and the addresses inside them may belong to other
##! hosts on the switch's own network.

@load base/protocols/conn
@load ../reports

module Spillway;

export {
	## Examines the current packet, which must belong to *c*, and the next one in each
	## direction, since the two directions may be encapsulated differently. *answered*
	## says that the current packet is the responder's.
	global examine_frames: function(c: connection, answered: bool &default=F);

	## Runs when a connection shows its first encapsulated frame, at its first plain
	## frame after that, and when it shows a second VLAN.
	global framing_changed: hook(c: connection);
}

redef record connection += {
	# This is set once the connection's frames are being examined.
	spillway_framing: Framing &optional;
};

const vlan_types = set("\x81\x00", "\x88\xa8");
const ethertype_names = table(["\x88\x47"] = "MPLS", ["\x88\x64"] = "PPPoE", ["\x88\xe7"] = "802.1ah",
                              ["\x89\x26"] = "VN-Tag", ["\x91\x00"] = "a VLAN tag of type 0x9100");

# These IPv6 extension headers count as an encapsulation. With routing or destination options,
# Zeek may use other addresses than those in the IPv6 header. Hop-by-hop options and an
# authentication header can come before them.
const ipv6_extensions = set("\x00", "\x2b", "\x33", "\x3c");

# Returns T if there is a current packet. An event that another event raised may run after its
# packet is gone.
function has_packet(): bool
	{
	return get_current_packet_ts() != double_to_time(0);
	}

# Returns the encapsulation of the current packet, which must belong to *c*, or "" if the switch
# can match the packet.
function encapsulation_of(c: connection): string
	{
	if ( c?$tunnel && |c$tunnel| > 0 )
		return fmt("a tunnel (%s)", subst_string(cat(c$tunnel[0]$tunnel_type), "Tunnel::", ""));

	# The kernel may have removed the outer VLAN tag from the frame's bytes, but Zeek still
	# counts that tag.
	local l2 = get_current_packet_header()$l2;

	if ( l2?$inner_vlan )
		return "two VLAN tags";

	if ( l2$encap != LINK_ETHERNET )
		return "";

	local header = get_current_packet()$data[12:25];

	if ( header[:2] in vlan_types )
		header = header[4:];

	local ethertype = header[:2];

	if ( ethertype == "\x08\x00" )
		return "";

	if ( ethertype == "\x86\xdd" )
		return header[8] in ipv6_extensions ? "IPv6 extension headers" : "";

	if ( ethertype in vlan_types )
		return "two VLAN tags";

	return ethertype in ethertype_names ? ethertype_names[ethertype] :
	    "frames of type 0x" + bytestring_to_hexstr(ethertype);
	}

# Returns T if a switch entry for this VLAN would match the current packet.
function is_on_vlan(vlan: count): bool
	{
	local l2 = get_current_packet_header()$l2;

	# A tag that gives only a priority names no VLAN, but its frame is not untagged either.
	if ( vlan == 0 )
		return ! l2?$vlan && get_current_packet()$data[12:14] !in vlan_types;

	return l2?$vlan && l2$vlan == vlan;
	}

function examine_frame(c: connection)
	{
	if ( ! has_packet() )
		return;

	local framing = c$spillway_framing;
	local found = encapsulation_of(c);
	local changed = found == "" ? framing$encapsulation != "" && ! framing$plain : framing$encapsulation == "";

	if ( found == "" )
		framing$plain = T;
	else if ( changed )
		framing$encapsulation = found;

	if ( framing?$vlan && ! is_on_vlan(framing$vlan) )
		{
		delete framing$vlan;
		changed = T;
		}

	if ( changed )
		hook framing_changed(c);
	}

function examine_frames(c: connection, answered: bool &default=F)
	{
	if ( c?$spillway_framing || ! connection_exists(c$id) )
		return;

	c$spillway_framing = Framing($encapsulation=c?$inner_vlan ? "two VLAN tags" : "",
	                             $vlan=c?$vlan ? int_to_count(c$vlan) : 0);
	examine_frame(c);
	ConnThreshold::set_packets_threshold(c, c$orig$num_pkts + 1, T);

	if ( ! answered )
		ConnThreshold::set_packets_threshold(c, c$resp$num_pkts + 1, F);
	}

event conn_packets_threshold_crossed(c: connection, threshold: count, is_orig: bool) &priority=10
	{
	if ( c?$spillway_framing && connection_exists(c$id) )
		examine_frame(c);
	}

event tunnel_changed(c: connection, e: EncapsulatingConnVector)
	{
	if ( c?$spillway_framing )
		examine_frame(c);
	}
