##! This policy allows the lab's directory for encrypted transfers too, and
##! trusts the transfer node's reporter to name the files.

@load spillway

redef Spillway::policies += {
	["project-x"] = Spillway::Policy(
		$local_nets=set(192.0.2.10/32, [2001:db8:1::10]/128),
		$remote_nets=set(198.51.100.0/24, [2001:db8:2::]/48),
		$direction=Spillway::OUTBOUND,
		$paths=set("/run/lab/data/project-x/"),
		$triggers=set(Spillway::FTP, Spillway::DTN)),
};
