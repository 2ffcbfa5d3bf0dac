# @TEST-DOC: Each transfer that gets no shunt has one row, and a file on a reused port is logged once.
# @TEST-EXEC: decide ack-before-command any-transfer >>decisions
# @TEST-EXEC: decide ack-before-command project-x >>decisions
# @TEST-EXEC: decide no-trigger project-x Spillway::threshold_bytes=20000 >>decisions
# @TEST-EXEC: decide never-named project-x >>decisions
# @TEST-EXEC: decide small-files %INPUT >>decisions
# @TEST-EXEC: TIMES=1 decide long-wait %INPUT >>decisions
# @TEST-EXEC: decide two-triggers any-transfer Spillway::threshold_bytes=20000 >>decisions
# @TEST-EXEC: decide listing-after-yes project-x >>decisions
# @TEST-EXEC: decide listing-after-no project-x >>decisions
# @TEST-EXEC: decide listing-after-yes any-transfer >>decisions
# @TEST-EXEC: btest-diff decisions

@load hosts

redef Spillway::policies += {
	["large"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $min_size=1000000, $triggers=set(Spillway::FTP)),
	["named"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $subjects=set("CN=a"), $triggers=set(Spillway::XROOTD)),
};

# @TEST-START-FILE no-trigger
open A 192.0.2.10:41000 198.51.100.20:22
A> *50000
midstream B 192.0.2.10:41001 198.51.100.20:22
B> *50000
# @TEST-END-FILE

# @TEST-START-FILE never-named
login
> PASV
< 227 (192,0,2,10,195,80)
open D 198.51.100.20:41000 192.0.2.10:50000
wait 60
close D
wait 10
# @TEST-END-FILE

# @TEST-START-FILE small-files
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/a
open D 192.0.2.10:41000 198.51.100.20:50000
open E 192.0.2.10:41001 198.51.100.20:50000
< 150 Go
< 226 Done
> RETR /data/b
< 150 Go
< 226 Done
close D
close E
wait 10
# @TEST-END-FILE

# @TEST-START-FILE long-wait
open A 192.0.2.10:41000 198.51.100.20:1094
A> \x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x04\x00\x00\x07\xdc\c
A< \x00\x00\x00\x00\x00\x00\x00\x08\x00\x00\x05\x11\x00\x00\x00\x01\c
wait 60
close A
# @TEST-END-FILE

# @TEST-START-FILE two-triggers
open A 192.0.2.10:41000 198.51.100.20:1094
A> \x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x04\x00\x00\x07\xdc\c
A< \x00\x00\x00\x00\x00\x00\x00\x08\x00\x00\x05\x11\x00\x00\x00\x01\c
A< *50000
# @TEST-END-FILE

# @TEST-START-FILE listing-after-yes
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
< 226 Done
> PORT 198,51,100,20,195,80
< 200 OK
> LIST /data/genomics/project-x/
open E 192.0.2.10:41001 198.51.100.20:50000
< 150 Go
< 226 Done
wait 10
> QUIT
< 221 Bye
wait 10
close E
close D
# @TEST-END-FILE

# @TEST-START-FILE listing-after-no
login
> PASV
< 227 (192,0,2,10,195,80)
open D 198.51.100.20:41000 192.0.2.10:50000
> RETR /data/private/a
< 150 Go
close D
< 226 Done
> PASV
< 227 (192,0,2,10,195,80)
open E 198.51.100.20:41001 192.0.2.10:50000
> LIST /data/private
< 150 Go
close E
< 226 Done
> QUIT
< 221 Bye
wait 10
# @TEST-END-FILE
