# @TEST-DOC: Neither worker sees enough for the threshold, but the service passes it. A firefly on one worker tags a connection on the other.
# @TEST-PORT: PORT
# @TEST-EXEC: run-cluster %INPUT >decisions
# @TEST-EXEC: btest-diff decisions

@load two-workers
@load hosts

redef Spillway::threshold_bytes = 50000;

redef Spillway::policies += {
	["store"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $remote_ports=set("443"),
	                             $scope=Spillway::SERVICE),
	["tagged"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $experiments=set("2")),
};

global requests = 0;

event Spillway::log_spillway(rec: Spillway::Info)
	{
	print fmt("%s %s from %s by %s", rec$resp_p, rec$status, rec?$orig_p ? cat(rec$orig_p) : "any port", rec$trigger);

	if ( ++requests == 2 )
		terminate();
	}

# @TEST-START-FILE worker-2
open X 198.51.100.20:42286 192.0.2.10:1094
X> hello
open A 192.0.2.10:41000 198.51.100.20:443
A< *35000
open END 203.0.113.1:1 203.0.113.2:1
# @TEST-END-FILE

# @TEST-START-FILE worker-1
# The workers have the same seed, so these keep their uids apart.
repeat 4 syn P 203.0.113.1:{n} 203.0.113.3:1
open B 192.0.2.10:41001 198.51.100.20:443
B< *35000
udp F 192.0.2.10:30000 198.51.100.20:10514
F> <134>1 - dtn xrootd - firefly-json - {"flow-lifecycle":{"state":"start"},"context":{"experiment-id":2,"activity-id":4},"flow-id":{"src-ip":"192.0.2.10","dst-ip":"198.51.100.20","protocol":"tcp","src-port":1094,"dst-port":42286}}
open END 203.0.113.1:1 203.0.113.2:1
# @TEST-END-FILE
