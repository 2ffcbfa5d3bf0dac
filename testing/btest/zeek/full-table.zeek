# @TEST-DOC: A block that finds the table full is asked for again. A bypass leaves Zeek's table meanwhile.
# @TEST-EXEC: decide one-of-each %INPUT >>decisions
# @TEST-EXEC: btest-diff decisions

@load project-x

redef Spillway::policies += {
	["private"] = Spillway::Policy($local_nets=set(192.0.2.0/24), $remote_nets=set(198.51.100.0/24),
	                               $paths=set("/data/private"), $action=Spillway::BLOCK),
};

module Spillway;

event zeek_init()
	{
	event Spillway::Bridge::hello_v1("test", T, 86400.0);
	}

event retry()
	{
	# Retries go by the wall clock, which a capture does not move.
	for ( _, s in shunts )
		s$asked = double_to_time(0);

	event Spillway::Bridge::ping_v1("test");
	}

event Spillway::Bridge::ping_v1(session: string) &priority=-10
	{
	for ( id, s in shunts )
		if ( s$asked != double_to_time(0) )
			event Spillway::Bridge::outcome_v1(id, "installed", word(s$request$action), "", 0);
	}

event log_spillway(rec: Info)
	{
	if ( rec$status == "requested" )
		event Spillway::Bridge::refusal_v1(rec$shunt_id, "request", "table_full", "no%20room");
	else if ( rec$status == "refused" )
		event retry();
	}

# @TEST-START-FILE one-of-each
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
< 226 Done
> PORT 198,51,100,20,195,81
< 200 OK
> RETR /data/private/secret
open D 192.0.2.10:41000 198.51.100.20:50001
# @TEST-END-FILE
