# @TEST-DOC: A declined row names the policy that came nearest, whatever the policies are called.
# @TEST-EXEC: zeek %INPUT >output
# @TEST-EXEC: btest-diff output

@load hosts
@load spillway/testing

redef Spillway::policies += {
	["a-anyone"] = Spillway::Policy($local_nets=campus, $remote_nets=set(0.0.0.0/0), $paths=set("/pub")),
	["b-astro"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $paths=set("/data/astro/out")),
	["c-genomics"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $paths=set("/data/genomics/out")),
	["d-two-misses"] = Spillway::Policy($local_nets=set(192.0.2.11/32), $remote_nets=partner, $users=set("bob"),
	                                    $paths=set("/home/bob")),
	["e-one-miss"] = Spillway::Policy($local_nets=set(192.0.2.11/32), $remote_nets=partner, $direction=Spillway::INBOUND),
	["f-expired"] = Spillway::Policy($local_nets=set(192.0.2.12/32), $remote_nets=partner, $paths=set("/old"),
	                                 $expires="2099-01-01"),
	["g-current"] = Spillway::Policy($local_nets=set(192.0.2.12/32), $remote_nets=partner, $paths=set("/new")),
	["h-elsewhere"] = Spillway::Policy($local_nets=set(10.0.0.0/8), $remote_nets=set([2001:db8::]/32, 172.16.0.0/12)),
	["i-staff"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $users=set("bob"), $paths=set("/staff")),
	["private"] = Spillway::Policy($local_nets=campus, $remote_nets=set(0.0.0.0/0), $paths=set("/private"),
	                               $action=Spillway::INSPECT),
};

event Spillway::Test::run()
	{
	Spillway::Test::not_bypassed([$from=192.0.2.10, $to=198.51.100.20, $path="/data/genomics/raw/a"]);
	Spillway::Test::not_bypassed([$from=192.0.2.10, $to=203.0.113.5, $path="/data/genomics/raw/a"]);
	Spillway::Test::not_bypassed([$from=192.0.2.11, $to=198.51.100.20, $user="alice", $path="/a"]);
	Spillway::Test::not_bypassed([$from=192.0.2.12, $to=198.51.100.20, $path="/a", $at="2100-01-01 00:00"]);
	Spillway::Test::not_bypassed([$from=192.0.2.12, $to=198.51.100.20, $path="/old/a", $at="2100-01-01 00:00"]);
	Spillway::Test::not_bypassed([$from=192.0.2.10, $to=198.51.100.20, $user="alice", $path="/staff/a"]);
	Spillway::Test::not_bypassed([$from=172.16.0.1, $to=203.0.113.5]);
	Spillway::Test::not_bypassed([$from=192.0.2.10, $to=203.0.113.5, $trigger=Spillway::XROOTD]);
	Spillway::Test::not_bypassed([$from=192.0.2.10, $to=203.0.113.5, $path="/private/a"]);
	}
