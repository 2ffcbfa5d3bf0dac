##! Keep the gap that a connection shows when it comes back from a shunt out of
##! the estimate of capture loss. This takes effect if misc/capture-loss was
##! loaded before the package, as it is in the stock local.zeek.

@load base/frameworks/notice
@load ./reports

module Spillway;

@ifdef ( CaptureLoss::Info )

redef record connection += {
	# The directions whose next gap is the stretch that a shunt hid.
	spillway_gaps_due: set[bool] &optional;
};

# Since the last measurement.
global own_gaps = 0;
global measured = GapStats($ack_events=0, $ack_bytes=0, $gap_events=0, $gap_bytes=0);

event shunt_began(id: conn_id, shunt_id: string, hidden: bool)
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
		++own_gaps;
	}

function less_own(gaps: count): count
	{
	return gaps > own_gaps ? gaps - own_gaps : 0;
	}

hook Notice::policy(n: Notice::Info) &priority=20
	{
	if ( n$note != CaptureLoss::Too_Much_Loss || own_gaps == 0 )
		return;

	local now = get_gap_stats();
	local gaps = less_own(now$gap_events - measured$gap_events);

	if ( gaps < CaptureLoss::too_much_loss * ( now$ack_events - measured$ack_events ) )
		break;
	}

hook CaptureLoss::log_policy(rec: CaptureLoss::Info, id: Log::ID, filter: Log::Filter)
	{
	rec$gaps = less_own(rec$gaps);
	rec$percent_lost = rec$acks == 0 ? 0.0 : 100.0 * rec$gaps / rec$acks;
	own_gaps = 0;
	measured = get_gap_stats();
	}

@endif
