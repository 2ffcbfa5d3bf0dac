##! Wait until every worker has answered the manager.
##!
##! A worker's events arrive in order, so its answer comes after all that it had
##! to report. Until then the manager cannot know that it has nothing to report.

@load ../reports

module Spillway;

export {
	## How long the manager waits for every worker's answer, before an early
	## shunt or a NetControl rule on a connection.
	const roll_call_timeout = 0.5sec &redef;
}

type Worker: record {
	seq: count;
	heard: time;
};

type RollCall: record {
	waiting: set[string];
	# Called once. *complete* says that every worker answered in time, with no report lost.
	done: function(complete: bool);
};

# The workers that are heard from.
global workers: table[string] of Worker;

# One for each announced port or NetControl rule at most, and none outlasts the timeout.
global roll_calls: table[string] of RollCall;

# The cluster's workers, whether they run or not. A standalone Zeek has none.
global worker_names: set[string];

event zeek_init() &priority=5
	{
	for ( name, node in Cluster::nodes )
		if ( Cluster::is_enabled() && node$node_type == Cluster::WORKER )
			add worker_names[name];
	}

function workers_heard(): set[string]
	{
	local heard: set[string];

	for ( name in worker_names )
		if ( name in workers )
			add heard[name];

	return heard;
	}

event end_roll_call(id: string, complete: bool)
	{
	if ( id !in roll_calls )
		return;

	local done = roll_calls[id]$done;
	delete roll_calls[id];
	done(complete);
	}

# Returns the id that the caller sends to the workers, for them to pass to answer_roll_call.
function start_roll_call(done: function(complete: bool)): string
	{
	local id = unique_id("R");
	roll_calls[id] = RollCall($waiting=workers_heard(), $done=done);
	schedule roll_call_timeout { end_roll_call(id, F) };
	return id;
	}

# A worker's reports may have been lost, so its answer no longer shows that they have arrived.
function fail_roll_calls()
	{
	for ( id, call in roll_calls )
		{
		# No worker has this name, so no answer can complete the call meanwhile.
		add call$waiting[""];
		event end_roll_call(id, F);
		}
	}

event roll_call_answered(node: string, seq: count, id: string)
	{
	if ( id !in roll_calls )
		return;

	delete roll_calls[id]$waiting[node];

	if ( |roll_calls[id]$waiting| == 0 )
		event end_roll_call(id, T);
	}
