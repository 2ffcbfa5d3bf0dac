##! Bypasses a perfSONAR host's throughput tests, so that they measure the path
##! and not the firewall.

@load spillway

redef Spillway::policies += {
	["perfsonar"] = Spillway::Policy(
		$local_nets=set(192.0.2.10/32),
		$remote_nets=set(0.0.0.0/0),
		$triggers=set(Spillway::IPERF3)),
};
