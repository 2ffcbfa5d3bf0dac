# @TEST-DOC: Without early bypasses, each connection is asked for once its handshake is complete.
# @TEST-EXEC: decide handshakes %INPUT >>decisions
# @TEST-EXEC: btest-diff decisions

@load project-x

event zeek_init()
	{
	Spillway::Bridge::early_allowed = F;
	}

# @TEST-START-FILE handshakes
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
syn E 192.0.2.10:41001 198.51.100.20:50000
half F 192.0.2.10:41002 198.51.100.20:50000
open G 192.0.2.10:41003 198.51.100.20:50000
open H 203.0.113.9:41004 198.51.100.20:50000
< 226 Done
> RETR /data/private/secret
# @TEST-END-FILE
