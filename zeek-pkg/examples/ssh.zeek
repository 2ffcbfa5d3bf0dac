##! Bypasses scp, sftp and rsync over SSH with a partner, once a connection has passed
##! Spillway::threshold_bytes. The sensors still see each login, and quiet shells.
##! Guaranteed: the hosts and the server's port.
##! Not guaranteed: the user or the file, or that the session is no shell or tunnel.

@load spillway

redef Spillway::policies += {
	["ssh-our-server"] = Spillway::Policy(
		$local_nets=set(192.0.2.8/29),
		$remote_nets=set(198.51.100.0/24),
		$local_ports=set("22"),
		$triggers=set(Spillway::THRESHOLD)),
	["ssh-their-server"] = Spillway::Policy(
		$local_nets=set(192.0.2.8/29),
		$remote_nets=set(198.51.100.0/24),
		$remote_ports=set("22"),
		$triggers=set(Spillway::THRESHOLD)),
};
