# @TEST-DOC: The site can veto a transfer, and switch a policy off and on while it runs.
# @TEST-EXEC: decide veto %INPUT >>decisions
# @TEST-EXEC: decide switch %INPUT >>decisions
# @TEST-EXEC: btest-diff decisions

@load hosts

redef Spillway::policies += {
	["data"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $paths=set("/data")),
};

hook Spillway::approve(t: Spillway::Transfer, policy: string)
	{
	if ( t?$path && ends_with(t$path$literal, ".exe") )
		break;
	}

event connection_established(c: connection)
	{
	local none: set[string];

	if ( c$id$resp_h == 203.0.113.2 )
		Config::set_value("Spillway::disabled_policies", c$id$resp_p == 1/tcp ? set("data") : none);
	}

# @TEST-START-FILE veto
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/a.bam
< 150 Go
< 226 Done
> PORT 198,51,100,20,195,81
< 200 OK
> RETR /data/a.exe
< 150 Go
< 226 Done
# @TEST-END-FILE

# @TEST-START-FILE switch
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
open OFF 203.0.113.1:1 203.0.113.2:1
wait 1
open ON 203.0.113.1:1 203.0.113.2:2
# @TEST-END-FILE
