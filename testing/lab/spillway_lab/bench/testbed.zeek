##! The policy of the transfer and relief benchmarks: the lab's, and iperf3 on its own port.

@load ../policy

redef Spillway::policies += {
	["iperf3"] = Spillway::Policy(
		$local_nets=set(192.0.2.10/32),
		$remote_nets=set(198.51.100.0/24),
		$local_ports=set("5201"),
		$triggers=set(Spillway::IPERF3)),
};
