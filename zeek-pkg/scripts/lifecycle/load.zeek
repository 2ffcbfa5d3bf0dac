##! Asks the sensors for their load while a bridge is connected, and passes their answers to
##! the controller's balancer.
##!
##! An answer quotes the time of the request. The manager can therefore measure its age on
##! one clock, and drops an answer that is stale.

@load ../sensor/load
@load ./bridge

module Spillway;

const max_refused_sensors = 1024;

# The names that a warning has been logged for.
global refused_sensors: set[string];

event load_measured(sensor: string, asked: time, load: Load)
	{
	if ( Spillway::Bridge::is_up() && current_time() - asked < load_interval )
		Spillway::Bridge::load(sensor, load$cpu, load$dropped);
	}

event ask_for_loads()
	{
	if ( zeek_is_terminating() )
		return;

	if ( Spillway::Bridge::is_up() )
		send_load_wanted(current_time());

	schedule load_interval { ask_for_loads() };
	}

event zeek_init()
	{
	if ( is_manager() && ! reading_traces() && has_live_sensors() )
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
