# @TEST-DOC: Short connections add up to one shunt for their service, unless it might cover one that must not have it.
# @TEST-EXEC: decide many %INPUT >>decisions
# @TEST-EXEC: zeek-cut id.orig_p id.resp_p spillway_shunt <conn.log | awk '$2 != 9 { print $1, $2, $3 == "-" ? "inspected" : "shunted" }' | sort >>decisions
# @TEST-EXEC: TIMES=1 decide burst %INPUT Spillway::threshold_bytes=200000 >>decisions
# @TEST-EXEC: zeek-cut id.resp_p spillway_shunt <conn.log | grep -c '^443	-' | sed 's/$/ closed before the shunt/' >>decisions
# @TEST-EXEC: decide far-apart %INPUT >>decisions
# @TEST-EXEC: decide two-ports %INPUT >>decisions
# @TEST-EXEC: decide two-vlans-one-service %INPUT >>decisions
# @TEST-EXEC: decide from-the-port %INPUT >>decisions
# @TEST-EXEC: decide in-a-tunnel %INPUT >>decisions
# @TEST-EXEC: for rival in by-name by-trigger quieter closed; do cp large $rival; decide $rival %INPUT ./$rival.zeek >>decisions || exit 1; done
# @TEST-EXEC: btest-diff decisions

@load hosts

redef Spillway::threshold_bytes = 40000;

redef Spillway::policies += {
	["store"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $remote_ports=set("443", "9000"),
	                             $scope=Spillway::SERVICE),
};

# @TEST-START-FILE many
repeat 6 open A 192.0.2.10:4100{n} 198.51.100.20:443 ; A< *12000 ; close A ; wait 6
open B 192.0.2.10:42000 198.51.100.20:22
B< *12000
open C 192.0.2.11:43000 198.51.100.20:443
C< *12000
# @TEST-END-FILE

# @TEST-START-FILE burst
repeat 20 open A 192.0.2.10:410{n} 198.51.100.20:443 ; A< *15000 ; close A ; wait 0.05
wait 10
# @TEST-END-FILE

# @TEST-START-FILE far-apart
repeat 6 open A 192.0.2.10:4100{n} 198.51.100.20:443 ; A< *12000 ; close A ; wait 40
# @TEST-END-FILE

# @TEST-START-FILE two-ports
repeat 2 open A 192.0.2.10:4100{n} 198.51.100.20:443 ; A< *12000 ; close A ; open B 192.0.2.10:4200{n} 198.51.100.20:9000 ; B< *12000 ; close B ; wait 6
# @TEST-END-FILE

# @TEST-START-FILE two-vlans-one-service
repeat 2 wrap vlan ; open A 192.0.2.10:4100{n} 198.51.100.20:443 ; A< *12000 ; close A ; wrap vlan-11 ; open B 192.0.2.10:4200{n} 198.51.100.20:443 ; B< *12000 ; close B ; wait 6
# @TEST-END-FILE

# @TEST-START-FILE from-the-port
open A 192.0.2.10:41000 198.51.100.20:443
A< *60000
open R 198.51.100.20:443 192.0.2.10:22
R> hello
close R
wait 10
# @TEST-END-FILE

# @TEST-START-FILE in-a-tunnel
wrap gre
repeat 6 open A 192.0.2.10:4100{n} 198.51.100.20:443 ; A< *12000 ; close A ; wait 6
# @TEST-END-FILE

# @TEST-START-FILE large
repeat 4 open A 192.0.2.10:4100{n} 198.51.100.20:443 ; A< *12000 ; close A ; wait 6
open A 192.0.2.10:42000 198.51.100.20:443
A< *60000
# @TEST-END-FILE

# @TEST-START-FILE by-name.zeek
redef Spillway::policies += {
	["mail"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $server_names=set("mail.example.org"),
	                            $action=Spillway::INSPECT),
};
# @TEST-END-FILE

# @TEST-START-FILE by-trigger.zeek
redef Spillway::policies += {
	["no-xrootd"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $triggers=set(Spillway::XROOTD),
	                                 $action=Spillway::BLOCK),
};
# @TEST-END-FILE

# @TEST-START-FILE quieter.zeek
redef Spillway::policies += {
	["uploads"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $triggers=set(Spillway::THRESHOLD),
	                               $direction=Spillway::OUTBOUND, $action=Spillway::WHITELIST),
};
# @TEST-END-FILE

# @TEST-START-FILE closed.zeek
redef Spillway::disabled_policies += { "store" };
# @TEST-END-FILE
