# @TEST-DOC: A watched shunt names the control channel that authorised it, and when its data channel was announced.
# @TEST-EXEC: decide third-party %INPUT project-x >>decisions
# @TEST-EXEC: decide third-party %INPUT any-transfer >>decisions
# @TEST-EXEC: decide another-client %INPUT by-user.zeek >>decisions
# @TEST-EXEC: decide both-legs %INPUT project-x >>decisions
# @TEST-EXEC: btest-diff decisions

@load spillway

module Spillway;

event Spillway::log_spillway(rec: Spillway::Info)
	{
	if ( rec$status != "requested" )
		return;

	local r = shunts[rec$shunt_id]$request;

	if ( r?$watch )
		print fmt("watches %s > %s, for %.0f s", r$watch$client, r$watch$server,
		          interval_to_double(rec$ts - r$watch$since));
	else
		print "watches nothing";
	}

# @TEST-START-FILE by-user.zeek
@load hosts

redef Spillway::policies += {
	["alice"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $users=set("alice")),
};
# @TEST-END-FILE

# @TEST-START-FILE third-party
open C 203.0.113.7:40000 192.0.2.10:2811
login
wait 100
> PORT 198,51,100,20,195,80
< 200 OK
wait 30
> RETR /data/genomics/project-x/a
# @TEST-END-FILE

# @TEST-START-FILE another-client
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
< 150 Go
< 226 Done
close C
open B 203.0.113.7:40000 192.0.2.10:2811
login B
B> PORT 198,51,100,20,195,80
B< 200 OK
B> RETR /data/genomics/project-x/b
# @TEST-END-FILE

# @TEST-START-FILE both-legs
open FAR 192.0.2.99:40000 198.51.100.20:2811
open NEAR 192.0.2.99:40001 192.0.2.10:2811
login FAR
login NEAR
FAR> PASV
FAR< 227 (198,51,100,20,195,80)
wait 5
NEAR> PORT 198,51,100,20,195,80
NEAR< 200 OK
FAR> STOR /data/genomics/project-x/a
NEAR> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
# @TEST-END-FILE
