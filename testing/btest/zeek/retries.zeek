# @TEST-DOC: A transfer that still runs is asked for again until its hold or refusal has passed. The attempts between leave no row.
# @TEST-EXEC: for code in held table_full; do for early in T F; do decide running %INPUT code=$code early=$early >>decisions; done; done
# @TEST-EXEC: decide running %INPUT code=held ends=held >>decisions
# @TEST-EXEC: decide running %INPUT code=held ends=revoked >>decisions
# @TEST-EXEC: decide running %INPUT code=table_full ends=switch >>decisions
# @TEST-EXEC: decide running %INPUT code=forbidden >>decisions
# @TEST-EXEC: decide running %INPUT code=observed >>decisions
# @TEST-EXEC: decide finished %INPUT code=held >>decisions
# @TEST-EXEC: btest-diff decisions

@load project-x
@load steps

const code = "" &redef;
const ends = "" &redef;
const early = F &redef;

module Spillway;

global refusing = T;
global asked: set[string];
global requests = 0;

event zeek_init()
	{
	event Spillway::Bridge::hello_v1("test", early, 86400.0);
	}

event connection_established(c: connection) &priority=-10
	{
	# Retries go by the wall clock, which a capture does not move.
	for ( _, s in retry_queue )
		s$retry_at = double_to_time(0);

	if ( c$id$resp_h == 203.0.113.2 )
		event Spillway::Bridge::ping_v1("test");
	}

event step(number: count)
	{
	refusing = number < 4;

	if ( number == 6 )
		event Spillway::Bridge::hello_v1("test", early, 86400.0);
	}

# This answers the open requests at each packet, as the controller would.
event new_packet(c: connection, p: pkt_hdr)
	{
	for ( id in unanswered )
		{
		if ( shunts[id]?$ending || shunts[id]$installed )
			next;

		add asked[id];

		if ( ++requests == 1 && ends != "" )
			{
			event Spillway::Bridge::outcome_v1(id, "installed", "", "", 0);
			event Spillway::Bridge::end_code_v1(id, ends, "");
			event Spillway::Bridge::outcome_v1(id, "ended", "", ends, 0);
			}
		else if ( refusing )
			event Spillway::Bridge::refusal_v1(id, "request", code, code);
		else
			event Spillway::Bridge::outcome_v1(id, "installed", "", "", 0);
		}
	}

event zeek_done()
	{
	print fmt("%d requests under %d ids", requests, |asked|);
	}

# @TEST-START-FILE running
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
repeat 6 open S 203.0.113.1:{n} 203.0.113.2:{n} ; S> a
# @TEST-END-FILE

# @TEST-START-FILE finished
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
close D
< 226 Done
wait 10
repeat 6 open S 203.0.113.1:{n} 203.0.113.2:{n} ; S> a
# @TEST-END-FILE
