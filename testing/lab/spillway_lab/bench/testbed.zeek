##! The transfer and relief benchmarks add iperf3's port to the lab's policy.

@load ../policy

redef Spillway::policies += {
	["iperf3"] = Spillway::Policy(
		$local_nets=set(192.0.2.10/32),
		$remote_nets=set(198.51.100.0/24),
		$local_ports=set("5201"),
		$triggers=set(Spillway::IPERF3)),
};
