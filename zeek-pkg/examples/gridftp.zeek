##! Bypasses GridFTP and FTP transfers of the files in one directory.
##! Guaranteed: the hosts, and the path that the client names. For an encrypted
##! session the path comes from the transfer node's reporter, which must run.
##! Not guaranteed: that no one has moved another file into the directory.

@load spillway

redef Spillway::policies += {
	["gridftp"] = Spillway::Policy(
		$local_nets=set(192.0.2.8/29),
		$remote_nets=set(198.51.100.0/24),
		$paths=set("/srv/project-x/"),
		$triggers=set(Spillway::FTP, Spillway::DTN)),
};
