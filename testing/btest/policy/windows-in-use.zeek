# @TEST-DOC: A bypass ends with its window and its grace; a transfer is picked up when a window opens.
# @TEST-EXEC: TIMES=1 decide closes %INPUT >>decisions
# @TEST-EXEC: TIMES=1 decide opens %INPUT >>decisions
# @TEST-EXEC: TIMES=1 decide another-policy-withholds %INPUT >>decisions
# @TEST-EXEC: TIMES=1 decide expired %INPUT >>decisions
# @TEST-EXEC: btest-diff decisions

@load hosts

redef Spillway::policies += {
	["friday"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $paths=set("/data"), $windows=set("Fri 02:00-08:00"), $grace=2min, $expires="2026-12-31"),
	["audit"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $windows=set("05:00-05:01"), $action=Spillway::INSPECT),
};

# @TEST-START-FILE closes
at 2026-12-25T07:59:00+00:00
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
at 2026-12-25T08:00:00+00:00
< 226 Done
> RETR /data/genomics/project-x/during-the-grace
< 125 Reusing
open B 198.51.100.20:40001 192.0.2.10:2811
login B
B> PORT 198,51,100,20,195,81
B< 200 OK
B> RETR /data/genomics/project-x/too-late-to-start
at 2026-12-25T08:02:00+00:00
# @TEST-END-FILE

# @TEST-START-FILE opens
at 2026-12-25T01:59:00+00:00
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
at 2026-12-25T02:00:00+00:00
# @TEST-END-FILE

# @TEST-START-FILE another-policy-withholds
at 2026-12-25T04:59:00+00:00
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
at 2026-12-25T05:00:00+00:00
D> *10
at 2026-12-25T05:01:00+00:00
# @TEST-END-FILE

# @TEST-START-FILE expired
at 2027-01-01T03:00:00+00:00
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
# @TEST-END-FILE
