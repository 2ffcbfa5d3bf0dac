# @TEST-DOC: A service is asked for again after a hold and after fresh traffic, falls back to exact shunts if it is refused, and is taken over from an earlier Zeek.
# @TEST-EXEC: for case in held still-held idle too_wide; do cp dialogue $case; CASE=$case decide $case %INPUT >>decisions || exit 1; done
# @TEST-EXEC: CASE=adopted decide adopted %INPUT >>decisions
# @TEST-EXEC: btest-diff decisions

@load hosts
@load steps

redef Spillway::threshold_bytes = 20000;

redef Spillway::policies += {
	["store"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $remote_ports=set("443"),
	                             $scope=Spillway::SERVICE),
};

module Spillway;

const cause = getenv("CASE") == "still-held" ? "held" : getenv("CASE");

function adopt(at: count)
	{
	local t = Transfer($uid="C", $orig_h=192.0.2.10, $resp_h=198.51.100.20, $resp_p=count_to_port(at, tcp),
	                   $triggers=set(THRESHOLD), $service=T);
	event Spillway::Bridge::live_v1(fmt("Sabcdef%d", at), "bypass", F, "tcp", "192.0.2.10", 0, "198.51.100.20", at, T, 0,
	                                60.0, 86340.0, "store", "", "", encode_facts(t, "store", BYPASS));
	}

function answer(id: string)
	{
	if ( cause == "too_wide" )
		{
		event Spillway::Bridge::refusal_v1(id, "request", cause, "no flags");
		return;
		}

	event Spillway::Bridge::outcome_v1(id, "installed", "bypass", "", 0);
	event Spillway::Bridge::end_code_v1(id, cause, "");
	event Spillway::Bridge::outcome_v1(id, "ended", "bypass", cause, 5);
	}

event step(number: count)
	{
	print fmt("-- step %d", number);

	if ( number == 1 )
		event Spillway::Bridge::hello_v1("test", F, 86400.0);
	else if ( number == 2 )
		for ( id in shunts )
			answer(id);
	else if ( number == 3 )
		{
		for ( _, s in retry_queue )
			s$retry_at = double_to_time(0);

		event Spillway::Bridge::ping_v1("test");
		}
	else if ( number == 4 )
		for ( id, s in shunts )
			if ( getenv("CASE") == "still-held" )
				event Spillway::Bridge::refusal_v1(id, "request", "held", "a drill");
			else if ( s?$repeats )
				event Spillway::Bridge::outcome_v1(id, "installed", "bypass", "", 0);

	if ( number == 1 && cause == "adopted" )
		{
		adopt(443);
		adopt(444);
		}
	}

event Spillway::log_spillway(rec: Info)
	{
	print rec$status;
	}

# @TEST-START-FILE dialogue
open S 203.0.113.1:1 203.0.113.2:1
open A 192.0.2.10:41000 198.51.100.20:443
A< *30000
open S 203.0.113.1:2 203.0.113.2:2
open S 203.0.113.1:3 203.0.113.2:3
open S 203.0.113.1:4 203.0.113.2:4
open B 192.0.2.10:41001 198.51.100.20:443
B< *100
open S 203.0.113.1:5 203.0.113.2:5
A< *30000
open S 203.0.113.1:6 203.0.113.2:6
# @TEST-END-FILE

# @TEST-START-FILE adopted
open S 203.0.113.1:1 203.0.113.2:1
open A 192.0.2.10:41000 198.51.100.20:443
A< *30000
# @TEST-END-FILE
