# @TEST-DOC: When a worker's report is lost, a watched shunt is revoked and any other runs on.
# @TEST-EXEC: decide watched %INPUT project-x >>decisions
# @TEST-EXEC: decide not-watched %INPUT any-transfer >>decisions
# @TEST-EXEC: btest-diff decisions

@load spillway

module Spillway;

event connection_established(c: connection)
	{
	if ( c$id$resp_h == 203.0.113.2 )
		++reports_sent;
	}

# @TEST-START-FILE watched
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
open LOSS 203.0.113.1:1 203.0.113.2:1
< 226 Done
> RETR /data/private/secret
# @TEST-END-FILE

# @TEST-START-FILE not-watched
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
open LOSS 203.0.113.1:1 203.0.113.2:1
< 226 Done
> RETR /data/private/secret
# @TEST-END-FILE
