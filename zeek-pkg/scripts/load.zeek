##! Report each packet-reading process's load to the controller's balancer.
##!
##! The manager asks, and only while it has a bridge. The answer quotes the time
##! of the question, so its age is told by one clock, and none is ever queued.

@load ./manager/bridge
@load ./reports

module Spillway;

export {
	## The name that this process reports under. The controller takes
	## "worker-1-2" for a process of the sensor "worker-1". If it is empty,
	## the cluster node's name is used, or "zeek" when there is no cluster.
	option sensor_name = "";

	## How often each process reports.
	const load_interval = 5sec &redef;
}

# A process's running totals.
type Usage: record {
	elapsed: interval;
	busy: interval;
	received: count;
	dropped: count;
};

# Both are shares, from 0 to 1.
type Load: record {
	cpu: double;
	dropped: double;
};

const max_refused_sensors = 1024;

global last_usage: Usage;
global usage_known = F;
global refused_sensors: set[string];

function share(part: double, whole: double): double
	{
	return part <= 0.0 ? 0.0 : part >= whole ? 1.0 : part / whole;
	}

# Zeek's helper threads can take a process beyond one core, and a packet source may reset its counts.
function load_between(before: Usage, after: Usage): Load
	{
	local dropped = 0.0 + after$dropped - before$dropped;
	local received = 0.0 + after$received - before$received;

	return Load($cpu=share(interval_to_double(after$busy - before$busy),
	                       interval_to_double(after$elapsed - before$elapsed)),
	            $dropped=received < 0.0 ? 0.0 : share(dropped, dropped + received));
	}

event load_measured(sensor: string, asked: time, load: Load)
	{
	if ( Spillway::Bridge::is_up() && current_time() - asked < load_interval )
		Spillway::Bridge::load(sensor, load$cpu, load$dropped);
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

	# Questions that piled up during a stall come too close together to measure anything.
	if ( usage_known && |span| < |load_interval| / 2 )
		return;

	# The first question only starts the count, which leaves start-up out. So does one after an outage.
	if ( usage_known && span < 3 * load_interval )
		{
		local sensor = sensor_name != "" ? sensor_name : Cluster::is_enabled() ? Cluster::node : "zeek";
		local load = load_between(last_usage, usage);

		if ( Cluster::is_enabled() )
			Cluster::publish(Cluster::manager_topic, load_measured, sensor, asked, load);
		else
			event load_measured(sensor, asked, load);
		}

	last_usage = usage;
	usage_known = T;
	}

event ask_for_loads()
	{
	if ( zeek_is_terminating() )
		return;

	if ( Spillway::Bridge::is_up() && Cluster::is_enabled() )
		Cluster::publish(Cluster::worker_topic, load_wanted, current_time());
	else if ( Spillway::Bridge::is_up() )
		event load_wanted(current_time());

	schedule load_interval { ask_for_loads() };
	}

event zeek_init()
	{
	if ( is_manager() && ! reading_traces() && ( Cluster::is_enabled() || reading_live_traffic() ) )
		schedule load_interval { ask_for_loads() };
	}

event Spillway::Bridge::refusal_v1(id: string, op: string, code: string, reason: string)
	{
	if ( op != "load" || id in refused_sensors || |refused_sensors| >= max_refused_sensors )
		return;

	add refused_sensors[id];
	Reporter::warning(fmt("Spillway: the controller refuses the load of %s (see Spillway::sensor_name): %s",
	                      unescape_URI(id), unescape_URI(reason)));
	}
