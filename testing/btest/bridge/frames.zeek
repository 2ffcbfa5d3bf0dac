# @TEST-DOC: Zeek sends the frames that the bridge's own tests replay, and logs the bridge's answers.
# @TEST-REQUIRES: python3 -c 'import spillway_bridge'
# @TEST-PORT: PORT
# @TEST-EXEC: make-pcap dialogue trace.pcap
# @TEST-EXEC: btest-bg-run zeek "zeek -C -r ../trace.pcap %INPUT"
# @TEST-EXEC: record-frames $PORT >frames
# @TEST-EXEC: btest-bg-wait 30
# @TEST-EXEC: btest-diff frames
# @TEST-EXEC: zeek-cut status action reason bytes <zeek/spillway.log | sort >rows
# @TEST-EXEC: btest-diff rows

@load base/misc/version
@if ( Version::number >= 80100 )
@load frameworks/cluster/backend/broker
@endif

@load hosts

redef exit_only_after_terminate = T;
redef Spillway::Bridge::listen_port = to_port(getenv("PORT"));

redef Spillway::policies += {
	["one"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $paths=set("/one"), $note="ticket #1"),
	["two"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $paths=set("/two"),
	                           $windows=set("Fri 02:00-04:00")),
	["bad"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $paths=set("/bad"),
	                           $action=Spillway::BLOCK),
};

event zeek_init()
	{
	suspend_processing();
	}

event Spillway::Bridge::hello_v1(session: string, early_bypass: bool, max_lifetime: double) &priority=-10
	{
	if ( session == "first" )
		continue_processing();
	}

module Spillway;

# Only the second load is recent enough to be sent.
event Spillway::Bridge::ping_v1(session: string)
	{
	event load_measured("stale", current_time() - 1min, Load($cpu=1.0, $dropped=1.0));
	event load_measured("worker-1-2", current_time(), Load($cpu=0.5, $dropped=0.25));
	}

event Cluster::websocket_client_lost(endpoint: Cluster::EndpointInfo, code: count, reason: string)
	{
	terminate();
	}

# @TEST-START-FILE dialogue
login
> PORT 198,51,100,20,195,80
< 200 OK
wait 120
> RETR /one/"100%" donn\xc3\xa9es \xe9.bam
< 226 Done
> RETR /two/b
< 226 Done
> RETR /elsewhere
< 226 Done
> EPRT |1|198.51.100.20|50001|
< 200 OK
> RETR /bad/a
open D 192.0.2.10:41000 198.51.100.20:50001
# @TEST-END-FILE
