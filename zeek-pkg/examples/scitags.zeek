##! Bypasses the flows with a partner that a firefly tags as experiment 2.
##! Guaranteed: the hosts, and that the firefly has one of them as its source.
##! Not guaranteed: that the tag is true. The client chooses it.

@load spillway

# With a registry, the policy can say "atlas" in place of "2".
# redef Spillway::scitag_registry = "/etc/spillway/scitags.json";

redef Spillway::policies += {
	["scitags"] = Spillway::Policy(
		$local_nets=set(192.0.2.8/29),
		$remote_nets=set(198.51.100.0/24),
		$experiments=set("2"),
		$triggers=set(Spillway::SCITAG)),
};
