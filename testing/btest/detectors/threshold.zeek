# @TEST-DOC: Any flow that carries enough within the time is shunted, if it is known to be established.
# @TEST-EXEC: TIMES=1 decide tcp %INPUT >>decisions
# @TEST-EXEC: TIMES=1 decide slow-then-fast %INPUT >>decisions
# @TEST-EXEC: TIMES=1 decide too-slow %INPUT >>decisions
# @TEST-EXEC: TIMES=1 decide udp %INPUT >>decisions
# @TEST-EXEC: TIMES=1 decide midstream %INPUT >>decisions
# @TEST-EXEC: TIMES=1 decide control-channel %INPUT >>decisions
# @TEST-EXEC: TIMES=1 decide ftps-explicit %INPUT >>decisions
# @TEST-EXEC: btest-diff decisions

@load hosts

redef Spillway::threshold_bytes = 20000;

redef Spillway::policies += {
	["large"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $triggers=set(Spillway::THRESHOLD)),
};

# @TEST-START-FILE tcp
open A 192.0.2.10:41000 198.51.100.20:22
A< *30000
# @TEST-END-FILE

# @TEST-START-FILE slow-then-fast
open A 192.0.2.10:41000 198.51.100.20:22
A> *100
wait 100
A> *23000
wait 2
A> *20000
# @TEST-END-FILE

# @TEST-START-FILE too-slow
open A 192.0.2.10:41000 198.51.100.20:22
repeat 5 A> *10000 ; wait 100
# @TEST-END-FILE

# @TEST-START-FILE udp
udp A 192.0.2.10:41000 198.51.100.20:9000
A> *30000
wait 2
A< *10
A> *20000
# @TEST-END-FILE

# @TEST-START-FILE midstream
midstream A 192.0.2.10:41000 198.51.100.20:22
A> *30000
# @TEST-END-FILE

# @TEST-START-FILE control-channel
login
repeat 300 > NOOP ; < 200 Nothing has been done, at some length, to fill up the connection
# @TEST-END-FILE
