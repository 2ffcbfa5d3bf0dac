# @TEST-DOC: The code of an end, and not its text, decides whether the connections of an early shunt are asked for one by one.
# @TEST-EXEC: decide control-closes %INPUT code=held text=one >>decisions
# @TEST-EXEC: decide control-closes %INPUT code=revoked text=two >>decisions
# @TEST-EXEC: decide control-closes %INPUT code=idle text=revoked%20by%20nobody >>decisions
# @TEST-EXEC: btest-diff decisions

@load project-x

const code = "" &redef;
const text = "" &redef;

event zeek_init()
	{
	event Spillway::Bridge::hello_v1("test", T, 86400.0);
	}

event Spillway::log_spillway(rec: Spillway::Info)
	{
	if ( rec$status != "requested" || rec?$orig_p )
		return;

	event Spillway::Bridge::end_code_v1(rec$shunt_id, code, "");
	event Spillway::Bridge::outcome_v1(rec$shunt_id, "ended", "", text, 0);
	}

# @TEST-START-FILE control-closes
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
< 226 Done
close C
D> *100
# @TEST-END-FILE
