##! Bypasses large copies to and from a partner's storage. An XRootD connection
##! qualifies once it has moved 10 MB. An HTTPS connection to one of the partner's
##! server names qualifies once it passes Spillway::threshold_bytes.

@load spillway

redef Spillway::policies += {
	["xrootd"] = Spillway::Policy(
		$local_nets=set(192.0.2.8/29),
		$remote_nets=set(198.51.100.0/24),
		$triggers=set(Spillway::XROOTD),
		$min_size=10000000),
	["https"] = Spillway::Policy(
		$local_nets=set(192.0.2.8/29),
		$remote_nets=set(198.51.100.0/24),
		$remote_ports=set("443"),
		$server_names=set("*.storage.example.org"),
		$triggers=set(Spillway::THRESHOLD)),
};
