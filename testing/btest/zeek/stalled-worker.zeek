# @TEST-DOC: While a worker does not answer, a transfer gets an exact bypass and no early one.
# @TEST-PORT: PORT
# @TEST-EXEC: run-cluster %INPUT >decisions
# @TEST-EXEC: btest-diff decisions

@load two-workers
@load project-x

# worker-2 hangs, from the end of its capture until the manager has decided.
event connection_established(c: connection) &priority=-10
	{
	while ( Cluster::node == "worker-2" && file_size("../decided") < 0 )
		sleep(0.1sec);
	}

event Spillway::log_spillway(rec: Spillway::Info)
	{
	print fmt("%s from %s", rec$status, rec?$orig_p ? cat(rec$orig_p) : "any port");
	close(open("../decided"));
	terminate();
	}

# @TEST-START-FILE worker-2
open END 203.0.113.1:1 203.0.113.2:1
# @TEST-END-FILE

# @TEST-START-FILE worker-1
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
open END 203.0.113.1:1 203.0.113.2:1
# @TEST-END-FILE
