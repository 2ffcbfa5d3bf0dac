##! A policy that asks only for the hosts.

@load hosts

redef Spillway::policies += {
	["partner"] = Spillway::Policy($local_nets=campus, $remote_nets=partner),
};
