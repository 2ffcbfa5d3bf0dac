##! The policy that most tests use: one directory, in either direction.

@load spillway

redef Spillway::policies += {
	["project-x"] = Spillway::Policy(
		$local_nets=set(192.0.2.0/24, [2001:db8:1::]/48),
		$remote_nets=set(198.51.100.0/24, [2001:db8:2::]/48),
		$paths=set("/data/genomics/project-x/")),
};
