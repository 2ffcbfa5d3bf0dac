# @TEST-DOC: A size may be declared or seen.
# @TEST-EXEC: TIMES=1 decide declared %INPUT >>decisions
# @TEST-EXEC: TIMES=1 decide told-by-the-server %INPUT >>decisions
# @TEST-EXEC: TIMES=1 decide another-files-size %INPUT >>decisions
# @TEST-EXEC: TIMES=1 decide seen %INPUT >>decisions
# @TEST-EXEC: TIMES=1 decide small %INPUT >>decisions
# @TEST-EXEC: btest-diff decisions

@load hosts

redef Spillway::policies += {
	["large"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $min_size=40000),
};

# @TEST-START-FILE declared
login
> PORT 198,51,100,20,195,80
< 200 OK
> ALLO 50000
< 200 OK
> STOR /a
# @TEST-END-FILE

# @TEST-START-FILE told-by-the-server
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /a
< 150 Opening BINARY mode data connection for /a (50000 bytes).
# @TEST-END-FILE

# @TEST-START-FILE another-files-size
login
> SIZE /big
< 213 5000000000
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /tiny
# @TEST-END-FILE

# @TEST-START-FILE seen
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
D> *10000
wait 2
D> *40000
# @TEST-END-FILE

# @TEST-START-FILE small
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
D> *10000
# @TEST-END-FILE
