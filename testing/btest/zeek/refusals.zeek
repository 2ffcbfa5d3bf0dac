# @TEST-DOC: A refusal raises a notice. Where an early bypass is refused, each connection is asked for; a shunt that an operator ended is not.
# @TEST-EXEC: decide too-wide %INPUT >>decisions
# @TEST-EXEC: decide ended-by-an-operator %INPUT refuse=F >>decisions
# @TEST-EXEC: btest-diff decisions

@load project-x

const refuse = T &redef;

event zeek_init()
	{
	event Spillway::Bridge::hello_v1("test", T, 86400.0);
	}

event Spillway::log_spillway(rec: Spillway::Info)
	{
	if ( rec$status != "requested" )
		return;

	if ( refuse && ! rec?$orig_p )
		event Spillway::Bridge::refusal_v1(rec$shunt_id, "request", "too_wide", "early_bypass%20is%20off");
	else
		event Spillway::Bridge::outcome_v1(rec$shunt_id, "installed", "", "", 0);

	if ( ! refuse )
		{
		event Spillway::Bridge::end_code_v1(rec$shunt_id, "revoked", "");
		event Spillway::Bridge::outcome_v1(rec$shunt_id, "ended", "", "revoked%20by%20admin", 0);
		}
	}

event Notice::log_notice(rec: Notice::Info)
	{
	print fmt("%s: %s", rec$note, rec$msg);
	}

# @TEST-START-FILE too-wide
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
open E 192.0.2.10:41001 198.51.100.20:50000
# @TEST-END-FILE

# @TEST-START-FILE ended-by-an-operator
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
open E 192.0.2.10:41001 198.51.100.20:50000
# @TEST-END-FILE
