##! Bypasses HTTPS and WebDAV with a partner, once the connections from one host to
##! one server have together passed Spillway::threshold_bytes.
##! Guaranteed: the hosts and the server's port. The firewall admits each connection.
##! Not guaranteed: the server name, the file or the direction. To check names, which
##! takes one shunt for each connection, see large-copies.zeek.

@load spillway

redef Spillway::policies += {
	["https-our-server"] = Spillway::Policy(
		$local_nets=set(192.0.2.8/29),
		$remote_nets=set(198.51.100.0/24),
		$local_ports=set("443"),
		$scope=Spillway::SERVICE),
	["https-their-server"] = Spillway::Policy(
		$local_nets=set(192.0.2.8/29),
		$remote_nets=set(198.51.100.0/24),
		$remote_ports=set("443"),
		$scope=Spillway::SERVICE),
};
