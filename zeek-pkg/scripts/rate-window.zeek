##! Measures whether bytes come fast enough to pass the threshold. Workers measure each flow, and
##! the manager measures each service.

module Spillway;

export {
	## A flow or a service is recognised once it has carried this many bytes within
	## :zeek:see:`Spillway::threshold_time`.
	option threshold_bytes = 10000000;

	## The time within which those bytes must come. Only the latest count, so an
	## earlier quiet time does not matter.
	option threshold_time = 1min;
}

# The window slides in steps, and this many of them make up the threshold.
const window_steps = 10;

type RateWindow: record {
	# The times of the latest steps, oldest first. At first this has only the start.
	times: vector of time;
	# The bytes since the last step.
	rest: count &default=0;
};

function step_bytes(): count
	{
	return threshold_bytes == 0 ? 1 : ( threshold_bytes - 1 ) / window_steps + 1;
	}

# Counts more bytes. Returns T if they complete a step with which the window passes the threshold.
function add_bytes(w: RateWindow, bytes: count): bool
	{
	local steps = ( w$rest + bytes ) / step_bytes();
	local added = 0;
	w$rest = ( w$rest + bytes ) % step_bytes();

	while ( added < steps && ++added <= window_steps + 1 )
		w$times += network_time();

	if ( steps == 0 || |w$times| <= window_steps )
		return F;

	w$times = w$times[|w$times| - window_steps - 1:];
	return network_time() - w$times[0] <= threshold_time;
	}
