# @TEST-DOC: Under a hold or an observe-only controller, Zeek asks once for each file, raises no notice, and names no shunt in conn.log.
# @TEST-EXEC: decide two-files %INPUT code=held >>decisions
# @TEST-EXEC: zeek-cut id.resp_p spillway_shunt <conn.log | sort -u >>decisions
# @TEST-EXEC: decide two-files %INPUT code=observed >>decisions
# @TEST-EXEC: decide under-way %INPUT code=observed exact=T >>decisions
# @TEST-EXEC: zeek-cut id.resp_p spillway_shunt <conn.log | sort -u >>decisions
# @TEST-EXEC: btest-diff decisions

@load project-x

const code = "" &redef;
const exact = F &redef;

event zeek_init()
	{
	event Spillway::Bridge::hello_v1("test", ! exact, 86400.0);
	}

event Spillway::log_spillway(rec: Spillway::Info)
	{
	if ( rec$status == "requested" )
		event Spillway::Bridge::refusal_v1(rec$shunt_id, "request", code, "the%20reason");
	}

event Notice::log_notice(rec: Notice::Info)
	{
	print fmt("%s: %s", rec$note, rec$msg);
	}

# @TEST-START-FILE two-files
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
open E 192.0.2.10:41001 198.51.100.20:50000
< 226 Done
> RETR /data/genomics/project-x/b
< 150 Go
D> *2000
< 226 Done
close C
close D
close E
# @TEST-END-FILE

# @TEST-START-FILE under-way
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
D> *2000
close D
< 226 Done
# @TEST-END-FILE
