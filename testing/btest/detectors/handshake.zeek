# @TEST-DOC: A policy with the trigger HANDSHAKE grants at the handshake's last packet, on the server's port alone.
# @TEST-EXEC: decide exact %INPUT >>decisions
# @TEST-EXEC: decide unfinished %INPUT >>decisions
# @TEST-EXEC: decide other-ports %INPUT >>decisions
# @TEST-EXEC: decide service %INPUT >>decisions
# @TEST-EXEC: decide by-name %INPUT >>decisions
# @TEST-EXEC: btest-diff decisions

@load hosts

redef FilteredTraceDetection::enable = F;

const at_once = set(Spillway::HANDSHAKE);

redef Spillway::policies += {
	["ssh"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $remote_ports=set("22"), $triggers=at_once),
	["store"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $local_ports=set("9000"), $triggers=at_once,
	                             $scope=Spillway::SERVICE),
	["named"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $remote_ports=set("443"), $triggers=at_once,
	                             $server_names=set("*.storage.example.org")),
};

# @TEST-START-FILE exact
open A 192.0.2.10:41000 198.51.100.20:22
# @TEST-END-FILE

# @TEST-START-FILE unfinished
half A 192.0.2.10:41000 198.51.100.20:22
half B 198.51.100.20:41000 192.0.2.10:9000
# @TEST-END-FILE

# @TEST-START-FILE other-ports
open A 192.0.2.10:41000 198.51.100.20:23
open B 198.51.100.20:22 192.0.2.10:3389
open C 198.51.100.20:41000 192.0.2.10:22
# @TEST-END-FILE

# @TEST-START-FILE service
repeat 3 open A 198.51.100.20:4100{n} 192.0.2.10:9000 ; close A ; wait 6
# @TEST-END-FILE

# @TEST-START-FILE by-name
open A 192.0.2.10:41000 198.51.100.20:443
A> \x16\x03\x01\x00P\x01\x00\x00L\x03\x03rrrrrrrrrrrrrrrrrrrrrrrrrrrrrrrr\x00\x00\x02\x13\x01\x01\x00\x00\x21\x00\x00\x00\x1d\x00\x1b\x00\x00\x18dtn1.Storage.example.org\c
open B 192.0.2.10:41001 198.51.100.20:443
B> \x16\x03\x01\x00O\x01\x00\x00K\x03\x03rrrrrrrrrrrrrrrrrrrrrrrrrrrrrrrr\x00\x00\x02\x13\x01\x01\x00\x00\x20\x00\x00\x00\x1c\x00\x1a\x00\x00\x17evilstorage.example.org\c
# @TEST-END-FILE
