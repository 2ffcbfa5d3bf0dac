##! Writes spillway_status.log, which shows when the manager was judging transfers, and by which
##! policies. With it, ``spillway why`` and ``spillway report`` can tell a quiet hour from one
##! that has no data.

@load ./log
@load ./policy/main
@load ./reports

module Spillway;

export {
	## The identifier of the spillway_status.log stream.
	redef enum Log::ID += { STATUS_LOG };

	## The columns of spillway_status.log. The manager writes a row every minute, and when
	## it starts and stops.
	type Status: record {
		## The network time of the row.
		ts: time &log;
		## The time of this manager's previous row. Its first row has its own time here.
		since: time &log;
		## How many rows the manager has written to spillway.log since then.
		rows: count &log;
		## The names of the policies.
		policies: vector of string &log;
	};
}

const status_interval = 1min;

global last_status = double_to_time(0);

event zeek_init() &priority=5
	{
	local stream = Log::Stream($columns=Status, $path="spillway_status");

	# From Zeek 8.1 on, a log would keep only the first 100 names.
@ifdef ( Log::default_max_field_container_elements )
	stream$max_field_container_elements = 0;
	stream$max_total_container_elements = 0;
@endif

	Log::create_stream(STATUS_LOG, stream);
	}

function log_status()
	{
	if ( ! is_manager() || last_status == double_to_time(0) )
		return;

	local names: vector of string;

	for ( name in policies )
		names += name;

	Log::write(STATUS_LOG, Status($ts=network_time(), $since=last_status, $rows=rows_written,
	                              $policies=sort(names, strcmp)));
	last_status = network_time();
	rows_written = 0;
	}

event status_due()
	{
	if ( zeek_is_terminating() )
		return;

	log_status();
	schedule status_interval { status_due() };
	}

event begin_status()
	{
	# A Zeek that only runs a script, and reads no traffic, leaves no log.
	if ( last_status != double_to_time(0) || ! ( reading_traces() || has_live_sensors() || exit_only_after_terminate ) )
		return;

	last_status = network_time();

	if ( is_manager() )
		event status_due();
	}

event network_time_init()
	{
	event begin_status();
	}

# Zeek 8.0 raises network_time_init only at a packet, and a cluster's manager reads none.
event zeek_init()
	{
	if ( has_live_sensors() && ! reading_live_traffic() && ! reading_traces() )
		schedule 1msec { begin_status() };
	}

event zeek_done()
	{
	log_status();
	}
