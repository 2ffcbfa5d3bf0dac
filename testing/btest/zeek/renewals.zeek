# @TEST-DOC: A shunt is renewed when its deadline moves. When one of its streams closes, Zeek only asks for its count.
# @TEST-EXEC: make-pcap streams trace.pcap
# @TEST-EXEC: zeek -C -r trace.pcap %INPUT >output
# @TEST-EXEC: btest-diff output

@load hosts

redef Spillway::policies += {
	["one"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $paths=set("/one")),
	["two"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $paths=set("/two"), $windows=set("02:00-04:00")),
};

global shunt_id = "";

event zeek_init()
	{
	event Spillway::Bridge::hello_v1("test", T, 86400.0);
	}

event Spillway::log_spillway(rec: Spillway::Info)
	{
	shunt_id = rec$shunt_id;
	}

module Spillway::Bridge;

event connection_established(c: connection)
	{
	if ( c$id$resp_h != 203.0.113.2 )
		return;

	print fmt("operations sent: %d", seq);
	seq = 0;
	event Spillway::Bridge::outcome_v1(shunt_id, "installed", "", "", 0);
	}

# @TEST-START-FILE streams
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /one/a
open D 192.0.2.10:41000 198.51.100.20:50000
open E 192.0.2.10:41001 198.51.100.20:50000
open SYNC_AND_REQUEST 203.0.113.1:1 203.0.113.2:1
< 226 Done
> RETR /two/b
open REQUEST_AND_RENEWAL 203.0.113.1:2 203.0.113.2:1
close E
wait 10
open REQUEST 203.0.113.1:3 203.0.113.2:1
# @TEST-END-FILE
