##! Bypasses transfers of anything in /data to or from a partner, with two
##! exceptions. The climate group's files stay under inspection, and a transfer
##! out of /data/private is blocked. The block needs a path that Zeek can read,
##! and "block" among the actions of Zeek's client at the controller.

@load spillway

const transfer_node = set(192.0.2.10/32);

redef Spillway::policies += {
	["partner"] = Spillway::Policy(
		$local_nets=transfer_node,
		$remote_nets=set(198.51.100.0/24),
		$paths=set("/data/")),
	["climate"] = Spillway::Policy(
		$local_nets=transfer_node,
		$remote_nets=set(0.0.0.0/0),
		$paths=set("/data/climate/"),
		$action=Spillway::INSPECT),
	["private"] = Spillway::Policy(
		$local_nets=transfer_node,
		$remote_nets=set(0.0.0.0/0),
		$direction=Spillway::OUTBOUND,
		$paths=set("/data/private/"),
		$action=Spillway::BLOCK),
};
