# @TEST-DOC: A cluster's manager takes a node's reports itself, and does not mistake itself for a silent worker.
# @TEST-PORT: PORT
# @TEST-EXEC: btest-bg-run manager "CLUSTER_NODE=manager ZEEKPATH=$ZEEKPATH:.. zeek %INPUT"
# @TEST-EXEC: btest-bg-wait 30
# @TEST-EXEC: btest-diff manager/.stdout

@load base/misc/version
@if ( Version::number >= 80100 )
@load frameworks/cluster/backend/broker
@endif

@load hosts

redef Spillway::Bridge::listen_port = 0/tcp;
redef Spillway::worker_silence_limit = 0sec;

redef Spillway::policies += {
	["a"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $paths=set("/a"), $triggers=set(Spillway::DTN)),
};

event zeek_init()
	{
	schedule 0.1sec { Spillway::Bridge::hello_v1("test", T, 86400.0) };
	}

event Spillway::Bridge::hello_v1(session: string, early_bypass: bool, max_lifetime: double)
	{
	event Spillway::Bridge::dtn_open_v1("feed", 1, 0.0, "s", "", "192.0.2.10", "192.0.2.10", "alice", "");
	event Spillway::Bridge::dtn_command_v1("feed", 2, 0.0, "s", "PORT 198,51,100,20,195,80");
	event Spillway::Bridge::dtn_reply_v1("feed", 3, 0.0, "s", 200, "");
	event Spillway::Bridge::dtn_command_v1("feed", 4, 0.0, "s", "RETR /a/b");
	}

global requested = F;

module Spillway;

event check_heartbeats() &priority=-10
	{
	if ( requested )
		event Spillway::Bridge::dtn_lost_v1("feed", "its reporter was lost");
	}

event Spillway::log_spillway(rec: Spillway::Info)
	{
	print rec$status, rec?$reason ? rec$reason : "";
	requested = T;

	if ( rec$status == "revoked" )
		terminate();
	}

# @TEST-START-FILE cluster-layout.zeek
redef Cluster::manager_is_logger = T;
redef Cluster::nodes = {
	["manager"] = Cluster::Node($node_type=Cluster::MANAGER, $ip=127.0.0.1, $p=to_port(getenv("PORT"))),
};
redef Broker::default_listen_address = "127.0.0.1";
# @TEST-END-FILE
