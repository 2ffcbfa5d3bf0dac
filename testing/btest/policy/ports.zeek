# @TEST-DOC: A condition on the source port waits for the connection.
# @TEST-EXEC: decide ports %INPUT >>decisions
# @TEST-EXEC: btest-diff decisions

@load hosts

redef Spillway::policies += {
	["ports"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $local_ports=set("22", "41000 - 41999"), $remote_ports=set("50000-51000")),
};

# @TEST-START-FILE ports
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
open E 192.0.2.10:39000 198.51.100.20:50000
< 226 Done
> PORT 198,51,100,20,200,0
< 200 OK
> RETR /b
# @TEST-END-FILE
