##! Decides when to ask again for a shunt that the controller has refused or ended for a reason
##! that may pass, such as a hold or a full table.
##!
##! The controller does not say when that has happened, so Zeek tries every few seconds. The
##! manager asks only if the transfer still runs and is still approved.

@load ../policy/main
@load ./main

module Spillway;

# The codes of the refusals and ends that may pass at any time.
const passing_codes = set("held", "revoked", "table_full", "switch_error", "switch", "unwatched", "clock", "limit",
	"elsewhere");

redef record Shunt += {
	# The wall-clock time from which the shunt may be asked for again.
	retry_at: time &optional;
	retry_due: bool &default=F;
	# The number of the bridge's session in which the shunt ended.
	ended_in: count &default=0;
};

# Runs when a shunt may be asked for again.
global retry_wanted: hook(s: Shunt);

# The shunts that wait for their *retry_at*, oldest first. None waits longer than the bridge's
# session, and each has a target, so the limits on the manager's state bound this too.
global retry_queue: table[string] of Shunt &ordered;
global bridge_sessions = 0;

# Returns T if it is time to ask again for a shunt that has ended. Any refusal may have passed in a
# new session, which begins whenever a reload has changed this client's limits.
function may_retry(s: Shunt): bool
	{
	return s$retry_due || ( s$ended && ( s$refused || s$code == "config" ) && s$ended_in != bridge_sessions );
	}

hook shunt_updated(s: Shunt) &priority=10
	{
	if ( ! s$ended || s?$ending )
		return;

	s$ended_in = bridge_sessions;

	# The shunt reached its old deadline before its renewal reached the controller.
	if ( s$renewed && s$code == "deadline" && time_left(s) > retry_after )
		s$retry_due = T;
	else if ( s$code in passing_codes && grants(s$request$action) && controller_reachable() )
		{
		s$retry_at = current_time() + retry_after;
		retry_queue[s$id] = s;
		}
	}

event Spillway::Bridge::hello_v1(session: string, early_bypass: bool, max_lifetime: double) &priority=5
	{
	++bridge_sessions;
	}

event Spillway::Bridge::ping_v1(session: string)
	{
	local due: vector of Shunt;

	for ( _, s in retry_queue )
		if ( |due| == batch_size || current_time() < s$retry_at )
			break;
		else
			due += s;

	for ( _, s in due )
		{
		delete retry_queue[s$id];
		s$retry_due = T;
		hook retry_wanted(s);
		}
	}
