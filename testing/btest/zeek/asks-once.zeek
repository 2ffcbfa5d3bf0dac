# @TEST-DOC: A connection that the switch cannot bypass is asked for once, however many files it carries. A full table is tried again.
# @TEST-EXEC: decide three-files %INPUT code=forbidden >>decisions
# @TEST-EXEC: decide three-files %INPUT code=table_full >>decisions
# @TEST-EXEC: btest-diff decisions

@load project-x

const code = "" &redef;

event zeek_init()
	{
	event Spillway::Bridge::hello_v1("test", F, 86400.0);
	}

event Spillway::log_spillway(rec: Spillway::Info)
	{
	if ( rec$status == "requested" )
		event Spillway::Bridge::refusal_v1(rec$shunt_id, "request", code, code);
	}

# @TEST-START-FILE three-files
login
> PORT 198,51,100,20,195,80
< 200 OK
open D 192.0.2.10:41000 198.51.100.20:50000
repeat 3 > RETR /data/genomics/project-x/{n} ; < 150 Go ; < 226 Done
# @TEST-END-FILE
