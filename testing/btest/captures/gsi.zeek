# @TEST-DOC: Encrypted GridFTP is recognised by its data channels, with their direction. UDT is recognised by volume.
# @TEST-EXEC: decide gsi-3pt-in %INPUT >>decisions
# @TEST-EXEC: decide gsi-3pt-out-datacred %INPUT >>decisions
# @TEST-EXEC: decide gsi-fast-reuse-get %INPUT >>decisions
# @TEST-EXEC: decide gsi-log-ng %INPUT >>decisions
# @TEST-EXEC: decide gsi-modee-get-dcau %INPUT >>decisions
# @TEST-EXEC: decide gsi-modee-get-dcpriv %INPUT >>decisions
# @TEST-EXEC: decide gsi-modee-get-dcsafe %INPUT >>decisions
# @TEST-EXEC: decide gsi-modee-get-nodcau %INPUT >>decisions
# @TEST-EXEC: decide gsi-stream-get-dcau %INPUT >>decisions
# @TEST-EXEC: decide gsi-tls12-modee-get-dcau %INPUT >>decisions
# @TEST-EXEC: decide gsi-tls12-modee-get-dcpriv %INPUT >>decisions
# @TEST-EXEC: decide gsi-udt-3pt %INPUT >>decisions
# @TEST-EXEC: decide hello-with-ticket %INPUT any-transfer >>decisions
# @TEST-EXEC: btest-diff decisions

@load hosts

redef Spillway::threshold_bytes = 20000;

redef Spillway::policies += {
	["out"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $direction=Spillway::OUTBOUND),
	["in"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $direction=Spillway::INBOUND),
	["udt"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $remote_ports=set("50000"),
	                           $triggers=set(Spillway::THRESHOLD)),
};
