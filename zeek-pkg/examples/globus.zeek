##! Bypasses Globus transfers with any peer. The control channel is encrypted, so
##! the policies go by the data ports and by a data channel's fingerprint.
##! Outbound data skips the firewall and the sensors. Inbound data skips the
##! firewall, but still reaches the sensors.
##! Guaranteed: the local hosts and the data ports.
##! Not guaranteed: the peer, the user or the file. Anyone can fake the fingerprint.

@load spillway

const transfer_nodes = set(192.0.2.8/29, [2001:db8:1::10]/128);
const anyone = set(0.0.0.0/0, [::]/0);

# The sender opens the data connection, so the data port is the receiver's.
redef Spillway::policies += {
	["globus-out"] = Spillway::Policy(
		$local_nets=transfer_nodes,
		$remote_nets=anyone,
		$remote_ports=set("50000-51000"),
		$direction=Spillway::OUTBOUND,
		$triggers=set(Spillway::GRIDFTP_DATA)),
	["globus-in"] = Spillway::Policy(
		$local_nets=transfer_nodes,
		$remote_nets=anyone,
		$local_ports=set("50000-51000"),
		$direction=Spillway::INBOUND,
		$triggers=set(Spillway::GRIDFTP_DATA),
		$mirror=T),
};
