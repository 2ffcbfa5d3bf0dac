##! Recognises any TCP or UDP flow by its volume. This covers HTTPS copies, SSH, UDT and
##! anything else that has no fingerprint.
##!
##! Every flow between the policies' hosts is measured, even if no policy accepts this trigger,
##! so that a large transfer without a shunt has a row in the log.

@load ../rate-window
@load ./connections

module Spillway;

redef record RateWindow += {
	# The byte count at which one direction of a connection takes its next step.
	goal: count &default=0;
};

redef record connection += {
	spillway_rate_windows: table[bool] of RateWindow &optional;
};

# Measuring starts at this packet, and includes the bytes before it. Most connections end sooner,
# and so never cost an event.
const first_measured_packet = 16;

const first_growth_report = 0.05sec;
const last_growth_report = 1sec;

redef ConnThreshold::generic_packet_thresholds += { first_measured_packet };

event zeek_init()
	{
	if ( |policies| == 0 )
		disable_event_group("spillway-threshold");
	}

# Reports a service's connection if it has grown. A short one never reaches its first step, and Zeek
# removes it only some seconds after its close.
event report_growth(c: connection, after: interval)
	{
	if ( c$spillway$closed || ! connection_exists(c$id) )
		return;

	local reported = c$spillway$size;

	if ( refresh(lookup_connection(c$id))$size > reported )
		report_again(c);

	if ( after < last_growth_report )
		schedule 2 * after { report_growth(c, 2 * after) };
	}

function await_step(c: connection, is_orig: bool, w: RateWindow)
	{
	c$spillway_rate_windows[is_orig] = w;
	w$goal += step_bytes();
	ConnThreshold::set_bytes_threshold(c, w$goal, is_orig);
	}

event conn_generic_packet_threshold_crossed(c: connection, threshold: count) &group="spillway-threshold"
	{
	if ( threshold != first_measured_packet || ! is_in_scope(c$id) ||
	     ! ( is_tcp_port(c$id$resp_p) || is_udp_port(c$id$resp_p) ) || ! connection_exists(c$id) )
		return;

	examine_frames(c);

	if ( c?$spillway && c$spillway$to_service )
		{
		send_report(c);
		schedule first_growth_report { report_growth(c, first_growth_report) };
		}

	c$spillway_rate_windows = table();
	await_step(c, T, RateWindow($times=vector(c$start_time)));
	await_step(c, F, RateWindow($times=vector(c$start_time)));
	}

function pass_threshold(c: connection, sender: addr)
	{
	local s = refresh(c);

	if ( ! s?$sender )
		s$sender = sender;

	# Zeek would have seen a TLS hello by now, unless another protocol wraps it, as XRootD
	# may.
	if ( ! c?$ssl && is_tcp_port(c$id$resp_p) && s$established && XROOTD !in s$triggers )
		s$tls$absent = T;

	if ( THRESHOLD in s$triggers )
		report_again(c);
	else
		recognise(c, THRESHOLD);
	}

event ConnThreshold::bytes_threshold_crossed(c: connection, threshold: count, is_orig: bool)
	{
	if ( ! c?$spillway_rate_windows || threshold != c$spillway_rate_windows[is_orig]$goal || ! connection_exists(c$id) )
		return;

	local s = report_of(c);

	if ( ! add_bytes(c$spillway_rate_windows[is_orig], step_bytes()) )
		{
		if ( s$to_service && THRESHOLD !in s$triggers )
			report_again(c);

		await_step(c, is_orig, c$spillway_rate_windows[is_orig]);
		return;
		}

	pass_threshold(c, is_orig ? c$id$orig_h : c$id$resp_h);

	# A service may have to earn its shunt again, and a UDP flow that has had no answer may
	# still get one.
	if ( s$to_service || ( ! s$established && is_udp_port(c$id$resp_p) ) )
		await_step(c, is_orig, RateWindow($times=vector(network_time()), $goal=threshold));
	else
		delete c$spillway_rate_windows;
	}
