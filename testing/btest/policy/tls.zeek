# @TEST-DOC: A policy can match a server name, and a certificate subject where one is visible.
# @TEST-EXEC: decide gsi-3pt-out-datacred %INPUT >>decisions
# @TEST-EXEC: decide gsi-tls12-modee-get-dcau %INPUT >>decisions
# @TEST-EXEC: decide gsi-stream-get-dcau %INPUT >>decisions
# @TEST-EXEC: decide gftp-stream-get %INPUT >>decisions
# @TEST-EXEC: btest-diff decisions

@load hosts

redef Spillway::policies += {
	["name"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $server_names=set("globus dcsc cert")),
	["subject"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $subjects=set("CN=Alice Example,O=Example Grid")),
};
