# @TEST-DOC: Near misses are not transfers; the real first bytes are.
# @TEST-EXEC: decide mode-e %INPUT >>decisions
# @TEST-EXEC: decide mode-e-on-a-low-port %INPUT >>decisions
# @TEST-EXEC: decide zeros %INPUT >>decisions
# @TEST-EXEC: decide xrootd-unanswered %INPUT >>decisions
# @TEST-EXEC: decide iperf3-udp %INPUT >>decisions
# @TEST-EXEC: decide iperf3-control-with-long-results %INPUT >>decisions
# @TEST-EXEC: decide mail %INPUT >>decisions
# @TEST-EXEC: decide ftps-explicit %INPUT >>decisions
# @TEST-EXEC: btest-diff decisions

@load hosts

redef Spillway::policies += {
	["all"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $triggers=set(Spillway::FTP, Spillway::GRIDFTP_DATA, Spillway::XROOTD, Spillway::IPERF3)),
};

# @TEST-START-FILE mode-e
open A 192.0.2.10:41000 198.51.100.20:50000
A> \x00\x00\x00\x00\x00\x00\x04\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\c
# @TEST-END-FILE

# @TEST-START-FILE mode-e-on-a-low-port
open A 192.0.2.10:41000 198.51.100.20:445
A> \x00\x00\x00\x00\x00\x00\x04\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\c
# @TEST-END-FILE

# @TEST-START-FILE zeros
open A 192.0.2.10:41000 198.51.100.20:50000
A> \x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\c
# @TEST-END-FILE

# @TEST-START-FILE xrootd-unanswered
open A 192.0.2.10:41000 198.51.100.20:1094
A> \x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x04\x00\x00\x07\xdc\c
A< HTTP/1.1 400 Bad Request
# @TEST-END-FILE

# @TEST-START-FILE iperf3-udp
udp A 198.51.100.20:41000 192.0.2.10:5201
A> 9876\c
A< 6789\c
A> *20000
# @TEST-END-FILE

# @TEST-START-FILE iperf3-control-with-long-results
open A 198.51.100.20:41000 192.0.2.10:5201
A> abcdefghijklmnopqrstuvwxyz234567abcd\x00\c
A< \x09\c
A> \x00\x00\x00\x0c{"tcp":true}\c
A> *20000
# @TEST-END-FILE

# @TEST-START-FILE mail
open A 198.51.100.20:41000 192.0.2.10:2525
A< 220 mail ESMTP
A> EHLO partner
A< 250 Hello
# @TEST-END-FILE
