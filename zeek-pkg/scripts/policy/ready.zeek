##! Finds the moment at which the manager has read all that its verdicts depend on: the lists'
##! files, and those of Zeek's configuration and intelligence frameworks.

@load base/frameworks/config
@load base/frameworks/intel
@load ../lists/reader

module Spillway;

export {
	## How long the manager waits for those files after it has started.
	const ready_timeout = 30sec &redef;

	## Raised once on the manager, when it has read the files of the lists, of
	## Config::config_files and of Intel::read_files.
	global policy_ready: event();
}

# Zeek looks for changes in the files of Config and Intel at each heartbeat of its threads. At the
# default of one second, a change could take longer than that to end a shunt.
@if ( Threading::heartbeat_interval == 1sec )
redef Threading::heartbeat_interval = 0.25sec;
@endif

# The names of the input streams that have not been read once yet.
global awaited_streams: set[string];
global awaited_lists = 0;
global policy_is_ready = F;

event become_ready()
	{
	if ( policy_is_ready || zeek_is_terminating() )
		return;

	policy_is_ready = T;

	for ( stream in awaited_streams )
		Reporter::warning(fmt("Spillway goes on without the input %s, which has not been read", stream));

	event policy_ready();
	}

function stop_awaiting(stream: string)
	{
	delete awaited_streams[stream];

	if ( |awaited_streams| == 0 )
		event become_ready();
	}

hook list_tried(stream: string)
	{
	stop_awaiting(stream);

	if ( --awaited_lists == 0 && reading_traces() )
		continue_processing();
	}

event Input::end_of_data(name: string, source: string) &priority=-10
	{
	if ( name in awaited_streams )
		stop_awaiting(name);
	}

event zeek_init() &priority=9
	{
	if ( ! is_manager() )
		return;

	awaited_streams += table_keys(readers);
	awaited_lists = |readers|;

	# A capture would otherwise be judged before the lists are there.
	if ( awaited_lists > 0 && reading_traces() )
		suspend_processing();

	for ( path in Config::config_files )
		if ( file_size(path) >= 0 )
			add awaited_streams["config-" + path];

	for ( path in Intel::read_files )
		if ( file_size(path[0] == "/" || Intel::path_prefix == "" ? path : Intel::path_prefix + "/" + path) > 0 )
			add awaited_streams["intel-" + path];

	if ( |awaited_streams| == 0 )
		event become_ready();
	else if ( ! reading_traces() )
		schedule ready_timeout { become_ready() };
	}

# A site's own input stream may have changed a global set that a policy holds.
event Input::end_of_data(name: string, source: string)
	{
	if ( name in readers || /^(config|intel)-/ in name )
		return;

	hook nets_added();
	hook policy_changed();
	}
