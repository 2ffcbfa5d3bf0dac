# @TEST-EXEC: zeek %INPUT

@load policies
@load spillway/testing

const node = 192.0.2.10;
const partner = 198.51.100.20;
const inside = "/data/project-x/run1.bam";
const friday = "Fri 03:00";

event Spillway::Test::run()
	{
	Spillway::Test::not_bypassed([$from=node, $to=203.0.113.5, $user="alice", $path=inside, $at=friday], "remote_nets");
	Spillway::Test::not_bypassed([$from=partner, $to=node, $user="alice", $path=inside, $at=friday], "direction");
	Spillway::Test::not_bypassed([$from=node, $to=partner, $user="guest", $path=inside, $at=friday], "inspect");
	Spillway::Test::not_bypassed([$from=node, $to=partner, $user="alice", $path="/data/project-x/../private/a", $at=friday], "paths");

	# Zeek cannot read the path of an encrypted session.
	Spillway::Test::not_bypassed([$from=node, $to=partner, $trigger=Spillway::GRIDFTP_DATA, $at=friday], "paths_unknown");
	}
