# @TEST-DOC: A shunt that runs out just before its renewal arrives is asked for again.
# @TEST-EXEC: decide back-to-back %INPUT >>decisions
# @TEST-EXEC: btest-diff decisions

@load hosts

redef Spillway::policies += {
	["first"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $windows=set("03:00-04:00")),
	["second"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $windows=set("04:00-05:00")),
};

global latest = "";

event Spillway::log_spillway(rec: Spillway::Info)
	{
	if ( rec$status == "requested" )
		latest = rec$shunt_id;
	}

event connection_established(c: connection)
	{
	if ( c$id$resp_h == 203.0.113.2 )
		{
		event Spillway::Bridge::end_code_v1(latest, "deadline", "");
		event Spillway::Bridge::outcome_v1(latest, "ended", "", "reached%20its%20deadline", 0);
		}
	}

# @TEST-START-FILE back-to-back
at 2026-12-25T03:59:00+00:00
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
at 2026-12-25T04:00:00+00:00
open LAPSE 203.0.113.1:1 203.0.113.2:1
# @TEST-END-FILE
