##! Bypasses XRootD (root://) with a partner, from the protocol's own handshake.
##! Guaranteed: the hosts and the server's port.
##! Not guaranteed: the user, the file or the direction. Zeek reads none of them.

@load spillway

redef Spillway::policies += {
	["xrootd-our-server"] = Spillway::Policy(
		$local_nets=set(192.0.2.8/29),
		$remote_nets=set(198.51.100.0/24),
		$local_ports=set("1094"),
		$triggers=set(Spillway::XROOTD)),
	["xrootd-their-server"] = Spillway::Policy(
		$local_nets=set(192.0.2.8/29),
		$remote_nets=set(198.51.100.0/24),
		$remote_ports=set("1094"),
		$triggers=set(Spillway::XROOTD)),
};
