# @TEST-DOC: A worker forgets the ports of a manager that has restarted, which nothing else would close.
# @TEST-EXEC: zeek %INPUT >output
# @TEST-EXEC: btest-diff output

@load spillway

module Spillway;

event listener_opened(manager_started: time, listener: Endpoint, peers: set[addr], poll: string) &priority=-10
	{
	print fmt("after %s: %d", listener$p, |announced|);
	}

event zeek_init()
	{
	local peers = set(198.51.100.20);
	event listener_opened(double_to_time(1), Endpoint($h=192.0.2.10, $p=50000/tcp), peers, "");
	event listener_opened(double_to_time(1), Endpoint($h=192.0.2.10, $p=50001/tcp), peers, "");
	event listener_opened(double_to_time(2), Endpoint($h=192.0.2.10, $p=50002/tcp), peers, "");
	}
