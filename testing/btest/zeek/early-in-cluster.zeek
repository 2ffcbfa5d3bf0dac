# @TEST-DOC: In a cluster, an early bypass waits for every worker. One has a connection that it would cover on port 50000, and none on 50001.
# @TEST-PORT: PORT
# @TEST-EXEC: run-cluster %INPUT >decisions
# @TEST-EXEC: btest-diff decisions

@load two-workers
@load project-x

redef Spillway::worker_poll_timeout = 1min;

global settled: set[port];

event Spillway::log_spillway(rec: Spillway::Info)
	{
	print fmt("%s %s from %s", rec$resp_p, rec$status, rec?$orig_p ? cat(rec$orig_p) : "any port");

	if ( rec?$orig_p || rec$resp_p == 50001/tcp )
		add settled[rec$resp_p];

	if ( |settled| == 2 )
		terminate();
	}

# @TEST-START-FILE worker-2
open OLD 192.0.2.10:39000 198.51.100.20:50000
open END 203.0.113.1:1 203.0.113.2:1
# @TEST-END-FILE

# @TEST-START-FILE worker-1
at 2026-12-25T03:01:00+00:00
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
open B 198.51.100.20:40001 192.0.2.10:2811
login B
B> PORT 198,51,100,20,195,81
B< 200 OK
B> RETR /data/genomics/project-x/b
open E 192.0.2.10:41001 198.51.100.20:50001
open END 203.0.113.1:1 203.0.113.2:1
# @TEST-END-FILE
