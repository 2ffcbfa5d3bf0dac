# @TEST-DOC: A transfer that a reporter has joined to its sockets gets shunts for those connections alone, and only if every path is allowed.
# @TEST-EXEC: for case in plain turned ambiguous unverified next-file other-host upload; do cp dialogue $case; CASE=$case decide $case %INPUT >>decisions || exit 1; done
# @TEST-EXEC: btest-diff decisions

@load hosts
@load steps

redef Spillway::threshold_bytes = 20000;

redef Spillway::policies += {
	["x"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $triggers=set(Spillway::DTN),
	                         $paths=set("/data/x/"), $direction=Spillway::OUTBOUND),
};

const given = getenv("CASE");
const own = given == "turned" ? "192.0.2.10 50001 198.51.100.20 42000" : "192.0.2.10 41000 198.51.100.20 50000";

event step(number: count)
	{
	local node = given == "other-host" ? "192.0.2.11" : "192.0.2.10";

	if ( number == 1 )
		{
		event Spillway::Bridge::hello_v1("test", T, 86400.0);
		event Spillway::Bridge::dtn_open_v1("feed", 1, 100.0, "s", "198.51.100.20", node, node, "alice", "CN%3DAlice");
		}
	else if ( number == 2 )
		event Spillway::Bridge::dtn_transfer_v1("feed", 2, 100.0, "s", given == "ambiguous" ? "/data/x/a /private/b" : "/data/x/a",
		                                        given != "unverified", given == "upload" ? "receive" : "send", 0, own);
	else if ( given == "next-file" )
		event Spillway::Bridge::dtn_transfer_v1("feed", number, 100.0, "s", number == 3 ? "/data/x/b" : "/private/c", number == 3,
		                                        "send", 0, own);
	}

# @TEST-START-FILE dialogue
open S 203.0.113.1:1 203.0.113.2:1
open D 192.0.2.10:41000 198.51.100.20:50000
open OTHER 192.0.2.10:41001 198.51.100.20:50000
open P 198.51.100.20:42000 192.0.2.10:50001
open S 203.0.113.1:2 203.0.113.2:2
D> *30000
open S 203.0.113.1:3 203.0.113.2:3
open S 203.0.113.1:4 203.0.113.2:4
# @TEST-END-FILE
