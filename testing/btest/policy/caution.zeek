# @TEST-DOC: The most cautious action wins, and a fact that is hidden withholds.
# @TEST-EXEC: decide actions %INPUT >>decisions
# @TEST-EXEC: decide gsi-stream-get-dcau %INPUT >>decisions
# @TEST-EXEC: btest-diff decisions

@load hosts

redef Spillway::policies += {
	["bypass"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $paths=set("/data"), $note="ticket 1"),
	["mirror"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $paths=set("/data/mirrored"), $mirror=T),
	["whitelist"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $paths=set("/data/mirrored/listed"), $action=Spillway::WHITELIST),
	["inspect"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $paths=set("/data/mirrored/listed/kept"), $action=Spillway::INSPECT),
	["block"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $paths=set("/data/blocked"), $action=Spillway::BLOCK),
	["any"] = Spillway::Policy($local_nets=campus, $remote_nets=partner),
};

# @TEST-START-FILE actions
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/a
< 150 Go
< 226 Done
> PORT 198,51,100,20,195,81
< 200 OK
> RETR /data/mirrored/a
< 150 Go
< 226 Done
> PORT 198,51,100,20,195,82
< 200 OK
> RETR /data/mirrored/listed/a
< 150 Go
< 226 Done
> PORT 198,51,100,20,195,83
< 200 OK
> RETR /data/mirrored/listed/kept/a
< 150 Go
< 226 Done
> PORT 198,51,100,20,195,84
< 200 OK
> RETR /data/blocked/a
open D 192.0.2.10:41000 198.51.100.20:50004
< 150 Go
< 226 Done
> PORT 198,51,100,20,195,85
< 200 OK
> RETR ~/hidden
< 150 Go
< 226 Done
> PORT 198,51,100,20,195,99
< 200 OK
> MLSD /data/blocked/
< 150 Go
< 226 Done
# @TEST-END-FILE
