##! Judges every transfer again when the policies' answers may have changed: when a window opens
##! or closes, or when a list, an option or the intelligence has changed.

@load ./services
@load ./tracker
@load ./unfollowed

module Spillway;

# The shortest time between two reviews for a change. A feed may bring many thousands of them.
const review_spacing = 0.2sec;

global review_pending = F;
global last_review = double_to_time(0);

function review_everything()
	{
	++verdict_generation;
	review_all_unfollowed();
	review_all_services();

	for ( _, l in listeners )
		review_listener(l);

	for ( uid, f in flows )
		if ( [f$report$id$resp_h, f$report$id$resp_p] !in listeners )
			review_flow(f);
	}

event recheck_due(t: time)
	{
	delete rechecks[t];

	if ( ! zeek_is_terminating() )
		review_everything();
	}

event review_changes()
	{
	review_pending = F;
	last_review = network_time();

	if ( zeek_is_terminating() )
		return;

	review_blocks();
	review_everything();
	}

# Zeek runs an option's handler before it changes the option, so the review waits for an event.
function review_soon()
	{
	++verdict_generation;

	if ( review_pending || ( |shunts| == 0 && |flows| == 0 && |listeners| == 0 ) )
		return;

	review_pending = T;
	local wait = last_review + review_spacing - network_time();

	if ( wait > 0sec && ! reading_traces() )
		schedule wait { review_changes() };
	else
		event review_changes();
	}

hook policy_changed()
	{
	review_soon();
	}

event Spillway::Bridge::hello_v1(session: string, early_bypass: bool, max_lifetime: double) &priority=-5
	{
	review_soon();
	}
