# @TEST-DOC: XRootD and iperf3 are recognised, with their direction. iperf3's control connection gets no shunt.
# @TEST-EXEC: decide iperf3-p2 %INPUT >>decisions
# @TEST-EXEC: decide xrootd-get-firefly %INPUT >>decisions
# @TEST-EXEC: decide xrootd-get %INPUT >>decisions
# @TEST-EXEC: decide xrootd-put %INPUT >>decisions
# @TEST-EXEC: btest-diff decisions

@load hosts

const tools = set(Spillway::XROOTD, Spillway::IPERF3);

redef Spillway::policies += {
	["out"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $triggers=tools, $direction=Spillway::OUTBOUND),
	["in"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $triggers=tools, $direction=Spillway::INBOUND),
};
