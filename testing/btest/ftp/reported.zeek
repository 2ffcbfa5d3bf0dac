# @TEST-DOC: A node's reports count only for a policy that names them, only for its own addresses, and only while none is missing or late.
# @TEST-EXEC: for case in plain other-host lost-report late-report lost-session lost-feed new-bridge; do cp dialogue $case; CASE=$case decide $case %INPUT trusting.zeek >>decisions || exit 1; done
# @TEST-EXEC: cp dialogue unnamed && decide unnamed %INPUT project-x >>decisions
# @TEST-EXEC: cp dialogue by-name && decide by-name %INPUT by-name.zeek >>decisions
# @TEST-EXEC: cp dialogue exception && decide exception %INPUT trusting.zeek exception.zeek >>decisions
# @TEST-EXEC: cp dialogue by-hosts && CASE=lost-feed decide by-hosts %INPUT any-transfer >>decisions
# @TEST-EXEC: btest-diff decisions

@load hosts

const fault = getenv("CASE");

# The reports come after the data connection that they announce has begun.
event send_reports()
	{
	event Spillway::Bridge::hello_v1("test", F, 86400.0);
	event Spillway::Bridge::dtn_open_v1("feed", 1, 100.0, "s", "", fault == "other-host" ? "192.0.2.11" : "192.0.2.10",
	                                    fault == "other-host" ? "192.0.2.11" : "192.0.2.10", "alice", "CN%3DAlice");
	event Spillway::Bridge::dtn_command_v1("feed", 2, 100.0, "s", "PORT%20198,51,100,20,195,80");
	event Spillway::Bridge::dtn_reply_v1("feed", 3, 100.0, "s", 200, "");
	event Spillway::Bridge::dtn_command_v1("feed", 4, 100.0, "s", "RETR%20/data/genomics/project-x/a");
	}

event fail()
	{
	if ( fault == "lost-report" )
		event Spillway::Bridge::dtn_alive_v1("feed", 6, 100.0);
	else if ( fault == "late-report" )
		event Spillway::Bridge::dtn_alive_v1("feed", 5, 90.0);
	else if ( fault == "lost-session" )
		event Spillway::Bridge::dtn_close_v1("feed", 5, 100.0, "s", "a%20line%20is%20missing");
	else if ( fault == "lost-feed" )
		event Spillway::Bridge::dtn_lost_v1("feed", "its%20reporter%20was%20lost");
	else if ( fault == "new-bridge" )
		event Spillway::Bridge::hello_v1("another", F, 86400.0);
	}

event connection_established(c: connection)
	{
	if ( c$id$resp_p == 50000/tcp )
		{
		Spillway::recognise(c, Spillway::GRIDFTP_DATA);
		schedule 0.1sec { send_reports() };
		schedule 0.8sec { fail() };
		}
	}

module Spillway;

event Spillway::log_spillway(rec: Spillway::Info)
	{
	if ( rec$status == "requested" && shunts[rec$shunt_id]$request?$watch )
		print "rests on", shunts[rec$shunt_id]$request$watch$feed;
	}

# @TEST-START-FILE trusting.zeek
@load hosts

redef Spillway::policies += {
	["project-x"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $triggers=set(Spillway::DTN),
	                                 $paths=set("/data/genomics/project-x/")),
};
# @TEST-END-FILE

# @TEST-START-FILE by-name.zeek
@load hosts

redef Spillway::policies += {
	["alice"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $triggers=set(Spillway::DTN),
	                             $users=set("alice"), $subjects=set("CN=Alice")),
};
# @TEST-END-FILE

# @TEST-START-FILE exception.zeek
redef Spillway::policies += {
	["not-bob"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $users=set("bob"),
	                               $action=Spillway::INSPECT),
};
# @TEST-END-FILE

# @TEST-START-FILE dialogue
open D 192.0.2.10:41000 198.51.100.20:50000
repeat 4 wait 0.3 ; D> *100
close D
# @TEST-END-FILE
