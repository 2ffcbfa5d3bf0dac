# @TEST-EXEC: zeek %INPUT

@load policies
@load spillway/testing

event Spillway::Test::run()
	{
	local c = Spillway::Case($from=192.0.2.10, $to=198.51.100.20, $user="alice", $path="/data/project-x/run1.bam",
	                         $at="Fri 03:00");
	Spillway::Test::bypassed(c, "project-x");

	c$at = "Fri 08:00";
	Spillway::Test::not_bypassed(c, "windows");
	}
