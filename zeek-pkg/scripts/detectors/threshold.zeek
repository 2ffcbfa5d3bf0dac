##! Recognise any TCP or UDP flow by its volume: HTTPS copies, SSH, UDT and
##! whatever else has no fingerprint.

@load ./connections

module Spillway;

export {
	## A flow triggers once it has carried this many bytes in one direction...
	option threshold_bytes = 100000000;

	## ...within this time. A slower one is measured afresh over its next bytes.
	option threshold_time = 1min;
}

# One direction's present measurement.
type Lap: record {
	since: time;
	goal: count;
};

redef record connection += {
	spillway_laps: table[bool] of Lap &optional;
};

# Most connections end before this packet, and so never cost an event. The bytes before it still count.
const first_measured_packet = 16;

redef ConnThreshold::generic_packet_thresholds += { first_measured_packet };

# Only flows between these are measured.
global measured_local: set[subnet];
global measured_remote: set[subnet];

event zeek_init()
	{
	for ( _, p in policies )
		if ( p$action != INSPECT && THRESHOLD in triggers_of(p) )
			{
			measured_local += p$local_nets;
			measured_remote += p$remote_nets;
			}

	if ( |measured_local| == 0 )
		disable_event_group("spillway-threshold");
	}

function start_lap(c: connection, is_orig: bool, from: count, since: time)
	{
	c$spillway_laps[is_orig] = Lap($since=since, $goal=from + threshold_bytes);
	ConnThreshold::set_bytes_threshold(c, from + threshold_bytes, is_orig);
	}

event conn_generic_packet_threshold_crossed(c: connection, threshold: count) &group="spillway-threshold"
	{
	if ( threshold != first_measured_packet || ! is_between(c$id, measured_local, measured_remote) ||
	     ! ( is_tcp_port(c$id$resp_p) || is_udp_port(c$id$resp_p) ) || ! connection_exists(c$id) )
		return;

	examine_frames(c);
	c$spillway_laps = table();
	start_lap(c, T, 0, c$start_time);
	start_lap(c, F, 0, c$start_time);
	}

event ConnThreshold::bytes_threshold_crossed(c: connection, threshold: count, is_orig: bool)
	{
	if ( ! c?$spillway_laps || threshold != c$spillway_laps[is_orig]$goal || ! connection_exists(c$id) )
		return;

	local s = refresh(c);

	if ( network_time() - c$spillway_laps[is_orig]$since > threshold_time )
		{
		start_lap(c, is_orig, threshold, network_time());
		return;
		}

	if ( ! s?$sender )
		s$sender = is_orig ? c$id$orig_h : c$id$resp_h;

	# Zeek would have seen a TLS hello by now, unless it hides in another protocol.
	if ( ! c?$ssl && is_tcp_port(c$id$resp_p) && s$established && XROOTD !in s$triggers )
		s$tls$absent = T;

	if ( THRESHOLD in s$triggers )
		report_again(c);
	else
		recognise(c, THRESHOLD);

	# UDP may yet be answered.
	if ( ! s$established && is_udp_port(c$id$resp_p) )
		start_lap(c, is_orig, threshold, network_time());
	else
		delete c$spillway_laps;
	}
