##! Keeps the gaps that shunts cause out of Zeek's estimate of capture loss. A connection
##! shows such a gap when it returns from a shunt.
##!
##! This takes effect only if misc/capture-loss is loaded before the package, as it is in
##! the stock local.zeek.

@load base/frameworks/notice
@load ../reports

module Spillway;

@ifdef ( CaptureLoss::Info )

redef record connection += {
	# The directions, as values of is_orig, whose next gap was caused by a shunt.
	spillway_gaps_due: set[bool] &optional;
};

# The gaps that shunts have caused since the last row of capture_loss.log.
global shunt_gaps = 0;
# Zeek's gap counters at the time of that row.
global measured = GapStats($ack_events=0, $ack_bytes=0, $gap_events=0, $gap_bytes=0);

event shunt_began(id: conn_id, shunt_id: string, hidden: bool, since: time)
	{
	if ( hidden && connection_exists(id) )
		lookup_connection(id)$spillway_gaps_due = set(T, F);
	}

event content_gap(c: connection, is_orig: bool, seq: count, length: count)
	{
	if ( ! c?$spillway_gaps_due || is_orig !in c$spillway_gaps_due )
		return;

	delete c$spillway_gaps_due[is_orig];

	# Zeek does not count the gap that a close reveals.
	if ( c$orig$state == TCP_ESTABLISHED && c$resp$state == TCP_ESTABLISHED )
		++shunt_gaps;
	}

function without_shunt_gaps(gaps: count): count
	{
	return gaps > shunt_gaps ? gaps - shunt_gaps : 0;
	}

hook Notice::policy(n: Notice::Info) &priority=20
	{
	if ( n$note != CaptureLoss::Too_Much_Loss || shunt_gaps == 0 )
		return;

	local now = get_gap_stats();
	local gaps = without_shunt_gaps(now$gap_events - measured$gap_events);

	if ( gaps < CaptureLoss::too_much_loss * ( now$ack_events - measured$ack_events ) )
		break;
	}

hook CaptureLoss::log_policy(rec: CaptureLoss::Info, id: Log::ID, filter: Log::Filter)
	{
	rec$gaps = without_shunt_gaps(rec$gaps);
	rec$percent_lost = rec$acks == 0 ? 0.0 : 100.0 * rec$gaps / rec$acks;
	shunt_gaps = 0;
	measured = get_gap_stats();
	}

@endif
