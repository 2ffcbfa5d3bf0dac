# @TEST-DOC: The shunts of an earlier Zeek are judged by the new policies, and go on being judged. One that is still approved is not touched.
# @TEST-EXEC: make-pcap dialogue trace.pcap
# @TEST-EXEC: zeek -C -r trace.pcap %INPUT >output
# @TEST-EXEC: btest-diff output

@load spillway
@load steps

const campus = set(192.0.2.0/24);
option partners = set(198.51.100.0/28);

redef Spillway::policies += {
	["partners"] = Spillway::Policy($local_nets=campus, $remote_nets=partners, $direction=Spillway::OUTBOUND),
	["paths"] = Spillway::Policy($local_nets=campus, $remote_nets=set(198.51.100.20/32), $paths=set("/data")),
	["users"] = Spillway::Policy($local_nets=campus, $remote_nets=set(198.51.100.21/32), $users=set("alice")),
	["closed"] = Spillway::Policy($local_nets=campus, $remote_nets=set(198.51.100.22/32), $windows=set("Sat"), $grace=1hr),
	["shorter"] = Spillway::Policy($local_nets=campus, $remote_nets=set(198.51.100.23/32), $windows=set("Fri 02:00-04:00")),
	["quiet"] = Spillway::Policy($local_nets=campus, $remote_nets=set(198.51.100.24/32), $action=Spillway::WHITELIST),
	["private"] = Spillway::Policy($local_nets=campus, $remote_nets=set(198.51.100.3/32), $paths=set("/private"),
	                               $action=Spillway::INSPECT),
	["banned"] = Spillway::Policy($local_nets=campus, $remote_nets=set(198.51.100.25/32), $action=Spillway::BLOCK),
};

module Spillway;

function live(last: count, policy: string, action: Action &default=BYPASS, orig_p: count &default=41000,
              id: string &default="", trigger: Trigger &default=FTP)
	{
	local peer = fmt("198.51.100.%d", last);
	local t = Transfer($uid="C", $orig_h=192.0.2.10, $resp_h=to_addr(peer), $resp_p=50000/tcp, $triggers=set(trigger),
	                   $sender=192.0.2.10);
	local lifetime = interval_to_double(action == BLOCK ? block_lifetime : max_lifetime) - 60;
	event Spillway::Bridge::live_v1(id == "" ? fmt("Sabcdef%d", last) : id, word(action), F, "tcp", "192.0.2.10", orig_p,
	                                peer, 50000, T, 0, 60.0, lifetime, policy, "alice", "/data/a",
	                                policy == "no-facts" ? "" : encode_facts(t, policy, action));
	}

event step(number: count)
	{
	print fmt("== step %d", number);

	if ( number == 1 )
		{
		event Spillway::Bridge::hello_v1("test", T, 86400.0);
		live(1, "partners");
		live(2, "renamed");
		live(3, "partners");
		live(4, "no-facts");
		live(5, "gone", BYPASS, 41000, "a-script");
		live(6, "partners", BYPASS, 41000, "", THRESHOLD);
		live(7, "partners", BYPASS, 0);
		live(20, "paths");
		live(21, "users");
		live(22, "closed");
		live(23, "shorter");
		live(24, "quiet");
		live(25, "banned", BLOCK);
		live(26, "gone", BLOCK);
		live(27, "gone");
		}

	if ( number == 2 )
		for ( id, s in shunts )
			if ( s$renewed )
				print fmt("renewed: %s", s$about$resp_h);

	if ( number == 3 )
		Config::set_value("partners", set(198.51.100.2/32, 198.51.100.7/32));

	if ( number == 4 )
		Intel::insert(Intel::Item($indicator="198.51.100.2", $indicator_type=Intel::ADDR, $meta=Intel::MetaData($source="feed")));
	}

event log_spillway(rec: Info)
	{
	print fmt("%s %s %s %s %s", rec$resp_h, rec$status, rec?$action ? rec$action : "-", rec$policy, rec?$code ? rec$code : "");
	}

# @TEST-START-FILE dialogue
repeat 5 open S 203.0.113.1:{n} 203.0.113.2:{n}
# A new connection that would ride on the early bypass, though its data goes the other way.
login
> PORT 198,51,100,7,195,80
< 200 OK
> STOR /data/a
open D 192.0.2.10:41001 198.51.100.7:50000
open S 203.0.113.1:6 203.0.113.2:6
wait 3700
# @TEST-END-FILE
