##! Bypasses the transfer nodes' traffic with an object store, once a node's
##! connections to one of its addresses have passed Spillway::threshold_bytes.
##! Guaranteed: the hosts and the store's port. The firewall admits each connection.
##! Not guaranteed: the bucket or the direction. A public cloud's addresses serve
##! every customer's buckets, so a node could upload to a stranger's unseen.

@load spillway

redef Spillway::policies += {
	["s3"] = Spillway::Policy(
		$local_nets=set(192.0.2.8/29),
		$remote_nets=set(198.51.100.0/24),
		$remote_ports=set("443"),
		$scope=Spillway::SERVICE),
};
