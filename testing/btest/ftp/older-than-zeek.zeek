# @TEST-DOC: A control channel whose start or middle was missed earns a bypass under a policy on hosts, and none that needs its user or path.
# @TEST-EXEC: decide session-older-than-zeek any-transfer >>decisions
# @TEST-EXEC: decide session-older-than-zeek %INPUT >>decisions
# @TEST-EXEC: decide server-speaks-first any-transfer >>decisions
# @TEST-EXEC: decide server-speaks-first project-x >>decisions
# @TEST-EXEC: decide after-a-gap any-transfer >>decisions
# @TEST-EXEC: decide after-a-gap %INPUT >>decisions
# @TEST-EXEC: decide paired-wrongly any-transfer >>decisions
# @TEST-EXEC: decide not-ftp any-transfer >>decisions
# @TEST-EXEC: btest-diff decisions

@load any-transfer

redef Spillway::policies += {
	["guests"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $users=set("guest"), $action=Spillway::INSPECT),
};

# @TEST-START-FILE server-speaks-first
midstream C 192.0.2.10:7777 198.51.100.20:40000
repeat 30 C> 112-Perf Marker ; C>  Stripe Bytes Transferred: 1000000 ; C> 112 End.
C< PORT 198,51,100,20,195,80
C> 226 Done
C> 200 OK
C< RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
C> 150 Go
# @TEST-END-FILE

# @TEST-START-FILE after-a-gap
login
unseen > REIN
< 220 Ready
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
# @TEST-END-FILE

# @TEST-START-FILE paired-wrongly
midstream C 198.51.100.20:40000 192.0.2.10:2811
> PORT 198,51,100,20,195,80
< 200 NOOP done
< 500 No
# @TEST-END-FILE

# @TEST-START-FILE not-ftp
open C 198.51.100.20:40000 192.0.2.10:119
< 200 News
> PORT 198,51,100,20,195,80
< 200 OK
# @TEST-END-FILE
