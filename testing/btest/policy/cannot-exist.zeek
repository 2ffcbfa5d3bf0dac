# @TEST-DOC: A fact that cannot exist is a no: iperf3 has no path, while XRootD hides its own.
# @TEST-EXEC: decide iperf3-p2 %INPUT >>decisions
# @TEST-EXEC: decide xrootd-get %INPUT >>decisions
# @TEST-EXEC: btest-diff decisions

@load hosts

redef Spillway::policies += {
	["tools"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $triggers=set(Spillway::IPERF3, Spillway::XROOTD)),
	["private"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $paths=set("/data/private"), $action=Spillway::BLOCK),
};
