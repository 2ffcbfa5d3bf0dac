# @TEST-DOC: A dry run waits for its lists. A policy whose list has never been read grants nothing, and withholds all that it might.
# @TEST-EXEC: sh %INPUT >output 2>&1
# @TEST-EXEC: btest-diff output

make-pcap dialogue trace.pcap
try() {
    zeek -C -r trace.pcap site.zeek 2>/dev/null
    zeek-cut status policy code reason <spillway.log | head -1
}

echo 198.51.100.0/24 >partners
echo mallory >people
try
rm people
try
echo mallory >people
rm partners
try

# @TEST-START-FILE site.zeek
@load hosts

redef Spillway::policies += {
	["partners"] = Spillway::Policy($local_nets=campus, $remote_nets=Spillway::nets_from("partners")),
	["people"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $users=Spillway::users_from("people"),
	                              $action=Spillway::INSPECT),
};
# @TEST-END-FILE

# @TEST-START-FILE dialogue
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/a
open D 192.0.2.10:41000 198.51.100.20:50000
close D
# @TEST-END-FILE
