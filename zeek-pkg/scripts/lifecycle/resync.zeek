##! Sends every shunt's state again when a bridge starts a session, and repeats the operations that
##! the controller has not answered.

@load ./main

module Spillway;

# The ids of the shunts to send to a new session, and how many of them have been sent.
global resync_queue: vector of string;
global resync_position = 0;

function send_batch()
	{
	local sent = 0;

	while ( sent < batch_size && resync_position < |resync_queue| )
		{
		local id = resync_queue[++resync_position - 1];

		if ( id in shunts )
			{
			send_state(shunts[id]);
			++sent;
			}
		}

	Spillway::Bridge::sync(resync_position == |resync_queue|);
	}

event Spillway::Bridge::hello_v1(session: string, early_bypass: bool, max_lifetime: double)
	{
	resync_queue = vector();
	resync_position = 0;
	clear_table(unanswered);

	# Revokes are sent first.
	for ( _, ending in vector(T, F) )
		for ( id, s in shunts )
			if ( s?$ending == ending )
				resync_queue += id;

	send_batch();
	}

event Spillway::Bridge::pull_v1(session: string)
	{
	if ( Spillway::Bridge::is_current(session) )
		send_batch();
	}

event Spillway::Bridge::ping_v1(session: string)
	{
	local due: vector of Shunt;

	if ( Spillway::Bridge::is_current(session) )
		for ( id in unanswered )
			if ( |due| < batch_size && current_time() - shunts[id]$asked > retry_after )
				due += shunts[id];

	for ( _, s in due )
		send_state(s);
	}

event Spillway::Bridge::lost()
	{
	NOTICE(Notice::Info($note=Bridge_Lost,
	                    $msg="No spillway-bridge joins Zeek to the controller; nothing can be shunted or revoked"));
	}
