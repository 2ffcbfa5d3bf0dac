##! Measures the load of a process that reads packets, whenever the manager asks.
##! lifecycle/load.zeek asks, and passes the answer to the controller's balancer.

@load ../reports

module Spillway;

export {
	## The name under which this process reports its load. The controller takes
	## "worker-1-2" for a process of the sensor "worker-1". If the option is empty, the
	## name of the cluster node is used, or "zeek" if there is no cluster.
	option sensor_name = "";

	## How often each process reports its load.
	const load_interval = 5sec &redef;
}

# A process's running totals.
type Usage: record {
	elapsed: interval;
	busy: interval;
	received: count;
	dropped: count;
};

global last_usage: Usage;
global usage_known = F;

function share(part: double, whole: double): double
	{
	return part <= 0.0 ? 0.0 : part >= whole ? 1.0 : part / whole;
	}

# Returns the load between two readings, limited to the range from 0 to 1. Zeek's helper threads
# can take a process beyond one core, and a packet source may reset its counters.
function load_between(before: Usage, after: Usage): Load
	{
	local dropped = 0.0 + after$dropped - before$dropped;
	local received = 0.0 + after$received - before$received;

	return Load($cpu=share(interval_to_double(after$busy - before$busy),
	                       interval_to_double(after$elapsed - before$elapsed)),
	            $dropped=received < 0.0 ? 0.0 : share(dropped, dropped + received));
	}

event load_wanted(asked: time)
	{
	if ( ! reading_live_traffic() || reading_traces() )
		return;

	local process = get_proc_stats();
	local packets = get_net_stats();
	local usage = Usage($elapsed=process$real_time, $busy=process$user_time + process$system_time,
	                    $received=packets$pkts_recvd, $dropped=packets$pkts_dropped);
	local span = usage_known ? usage$elapsed - last_usage$elapsed : 0sec;

	# Requests that queued up during a stall arrive too close together to measure anything.
	if ( usage_known && |span| < |load_interval| / 2 )
		return;

	# The first request only starts the measurement, which leaves out Zeek's start-up. The
	# first request after an outage does the same.
	if ( usage_known && span < 3 * load_interval )
		send_load_measured(sensor_name != "" ? sensor_name : process_name(), asked,
		                   load_between(last_usage, usage));

	last_usage = usage;
	usage_known = T;
	}
