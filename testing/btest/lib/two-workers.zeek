##! A cluster in which each worker reads a capture, up to a connection to 203.0.113.2.
##! worker-2 reads first. Then both stay as they are until the manager ends.

@load base/misc/version
@if ( Version::number >= 80100 )
@load frameworks/cluster/backend/broker
@endif

@load spillway

redef exit_only_after_terminate = T;
redef Spillway::Bridge::expected = F;
redef Spillway::worker_silence_limit = 1hr;
redef Broker::default_listen_address = "127.0.0.1";
redef Log::default_rotation_interval = 0sec;
redef Cluster::retry_interval = 1sec;

# Raised on the manager once a worker has read its capture.
global capture_read: event(node: string) &is_used;

module Spillway;

event read_capture() &is_used
	{
	continue_processing();
	}

@if ( Cluster::local_node_type() == Cluster::WORKER )

event zeek_init()
	{
	suspend_processing();
	}

# The heartbeat's timer does not run while the worker is suspended.
event Cluster::node_up(name: string, id: string)
	{
	if ( name == "manager" )
		Cluster::publish(Cluster::manager_topic, worker_alive, Cluster::node, ++reports_sent);
	}

event connection_established(c: connection)
	{
	if ( c$id$resp_h != 203.0.113.2 )
		return;

	suspend_processing();
	Cluster::publish(Cluster::manager_topic, capture_read, Cluster::node);
	}

event Cluster::node_down(name: string, id: string)
	{
	terminate();
	}

@else

global begun = F;

event worker_alive(node: string, seq: count) &priority=-10
	{
	if ( begun || |workers| < 2 )
		return;

	begun = T;
	Cluster::publish(Cluster::node_topic("worker-2"), read_capture);
	}

event capture_read(node: string)
	{
	if ( node == "worker-2" )
		Cluster::publish(Cluster::node_topic("worker-1"), read_capture);
	}

@endif
