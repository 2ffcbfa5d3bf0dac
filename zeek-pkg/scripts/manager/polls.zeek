##! Lets the manager wait until every worker has answered a request.
##!
##! A worker's events arrive in order, so its answer follows everything that it had to
##! report. Until the answer arrives, the manager cannot know that the worker has nothing to
##! report. cluster.zeek sends and receives the answers.

@load ../reports

module Spillway;

export {
	## How long the manager waits for every worker's answer before it decides on an
	## early shunt, or on a NetControl rule for a connection.
	const worker_poll_timeout = 0.5sec &redef;
}

type Worker: record {
	# The number of the worker's last report, and the wall-clock time at which it arrived.
	seq: count;
	heard: time;
};

type Poll: record {
	# The workers that have not answered yet.
	waiting: set[string];
	# This is called once. *complete* says that every worker answered in time, and no report
	# was lost.
	done: function(complete: bool);
};

# The nodes whose reports are arriving, by name.
global workers: table[string] of Worker;

# The running polls, by id. There is at most one for each announced port or NetControl rule, and
# none outlasts the timeout.
global polls: table[string] of Poll;

# The names of the cluster's workers, whether or not they run. A standalone Zeek has none.
global worker_names: set[string];

function live_workers(): set[string]
	{
	local heard: set[string];

	for ( name in worker_names )
		if ( name in workers )
			add heard[name];

	return heard;
	}

event end_poll(id: string, complete: bool)
	{
	if ( id !in polls )
		return;

	local done = polls[id]$done;
	delete polls[id];
	done(complete);
	}

# Starts a poll and returns its id. The caller sends the id to the workers, which pass it to
# answer_poll.
function start_poll(done: function(complete: bool)): string
	{
	local id = unique_id("R");
	polls[id] = Poll($waiting=live_workers(), $done=done);
	schedule worker_poll_timeout { end_poll(id, F) };
	return id;
	}

# Ends every poll as incomplete. After a worker's reports may have been lost, its answer no longer
# shows that they have arrived.
function fail_polls()
	{
	for ( id, poll in polls )
		{
		# No worker has this name, so no answer can complete the poll before the event
		# below runs.
		add poll$waiting[""];
		event end_poll(id, F);
		}
	}
