# @TEST-DOC: Only a connection that exists is blocked, so that announcing a port cannot get it blocked.
# @TEST-EXEC: decide announced-only %INPUT >>decisions
# @TEST-EXEC: decide connected %INPUT >>decisions
# @TEST-EXEC: decide low-port %INPUT >>decisions
# @TEST-EXEC: btest-diff decisions

@load hosts

redef Spillway::policies += {
	["private"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $paths=set("/data/private"), $action=Spillway::BLOCK),
};

# @TEST-START-FILE announced-only
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/private/nothing
< 550 No
# @TEST-END-FILE

# @TEST-START-FILE connected
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/private/secret
open D 192.0.2.10:41000 198.51.100.20:50000
# @TEST-END-FILE

# @TEST-START-FILE low-port
login
> PORT 198,51,100,20,0,22
< 200 OK
> RETR /data/private/secret
open D 192.0.2.10:41000 198.51.100.20:22
# @TEST-END-FILE
