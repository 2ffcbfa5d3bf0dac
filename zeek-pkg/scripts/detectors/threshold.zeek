##! Recognises any TCP or UDP flow by its volume. This covers HTTPS copies, SSH, UDT and
##! anything else that has no fingerprint.
##!
##! Every flow between the policies' hosts is measured, even if no policy accepts this trigger,
##! so that a large transfer without a shunt has a row in the log.

@load ./connections

module Spillway;

export {
	## A flow is recognised once it has carried this many bytes in one direction within
	## :zeek:see:`Spillway::threshold_time`.
	option threshold_bytes = 100000000;

	## The time within which a flow must carry :zeek:see:`Spillway::threshold_bytes`. A
	## slower flow is measured again over its next bytes.
	option threshold_time = 1min;
}

# The current measurement of one direction: when it began, and the byte count at which it ends.
type RateWindow: record {
	since: time;
	goal: count;
};

redef record connection += {
	spillway_rate_windows: table[bool] of RateWindow &optional;
};

# Measuring starts at this packet, and includes the bytes before it. Most connections end sooner,
# and so never cost an event.
const first_measured_packet = 16;

redef ConnThreshold::generic_packet_thresholds += { first_measured_packet };

event zeek_init()
	{
	if ( |policies| == 0 )
		disable_event_group("spillway-threshold");
	}

function start_rate_window(c: connection, is_orig: bool, from: count, since: time)
	{
	c$spillway_rate_windows[is_orig] = RateWindow($since=since, $goal=from + threshold_bytes);
	ConnThreshold::set_bytes_threshold(c, from + threshold_bytes, is_orig);
	}

event conn_generic_packet_threshold_crossed(c: connection, threshold: count) &group="spillway-threshold"
	{
	if ( threshold != first_measured_packet || ! is_in_scope(c$id) ||
	     ! ( is_tcp_port(c$id$resp_p) || is_udp_port(c$id$resp_p) ) || ! connection_exists(c$id) )
		return;

	examine_frames(c);
	c$spillway_rate_windows = table();
	start_rate_window(c, T, 0, c$start_time);
	start_rate_window(c, F, 0, c$start_time);
	}

event ConnThreshold::bytes_threshold_crossed(c: connection, threshold: count, is_orig: bool)
	{
	if ( ! c?$spillway_rate_windows || threshold != c$spillway_rate_windows[is_orig]$goal || ! connection_exists(c$id) )
		return;

	local s = refresh(c);

	if ( network_time() - c$spillway_rate_windows[is_orig]$since > threshold_time )
		{
		start_rate_window(c, is_orig, threshold, network_time());
		return;
		}

	if ( ! s?$sender )
		s$sender = is_orig ? c$id$orig_h : c$id$resp_h;

	# Zeek would have seen a TLS hello by now, unless another protocol wraps it, as XRootD
	# may.
	if ( ! c?$ssl && is_tcp_port(c$id$resp_p) && s$established && XROOTD !in s$triggers )
		s$tls$absent = T;

	if ( THRESHOLD in s$triggers )
		report_again(c);
	else
		recognise(c, THRESHOLD);

	# A UDP flow that has had no answer may still get one, so it is measured again.
	if ( ! s$established && is_udp_port(c$id$resp_p) )
		start_rate_window(c, is_orig, threshold, network_time());
	else
		delete c$spillway_rate_windows;
	}
