# @TEST-DOC: A policy follows the options that it is written with. A removed entry ends its shunts and no other, and an added one reaches running transfers.
# @TEST-EXEC: make-pcap dialogue trace.pcap
# @TEST-EXEC: zeek -C -r trace.pcap %INPUT >output 2>errors
# @TEST-EXEC: sed 's/.*: Spillway/Spillway/' errors >>output
# @TEST-EXEC: zeek-cut id old_value new_value <config.log | grep '^partners' | head -1 | tr , '\n' | tr '\t' '\n' | sort >>output
# @TEST-EXEC: btest-diff output

@load spillway
@load steps

option partners: set[subnet] = { 10.0.0.0/8 };
option people: set[string] = {};
option folders = set("/data");
option banned: set[subnet] = {};

redef Spillway::policies += {
	["files"] = Spillway::Policy($local_nets=set(192.0.2.0/24), $remote_nets=partners, $users=people, $paths=folders),
	["streams"] = Spillway::Policy($local_nets=set(192.0.2.0/24), $remote_nets=partners,
	                               $triggers=set(Spillway::GRIDFTP_DATA)),
	["banned"] = Spillway::Policy($local_nets=set(192.0.2.0/24), $remote_nets=banned, $action=Spillway::BLOCK),
};

redef partners = { 198.51.100.20/32, 198.51.100.21/32 };
redef people += { "alice" };

event step(number: count)
	{
	local none: set[subnet];
	print fmt("== step %d", number);

	switch ( number ) {
	case 1: Config::set_value("partners", set(198.51.100.20/32)); break;
	case 2: Config::set_value("partners", set(198.51.100.20/32, 198.51.100.22/32)); break;
	case 3: Config::set_value("people", set("bob")); break;
	case 4: Config::set_value("people", set("bob", " alice")); break;
	case 5: Config::set_value("folders", set("relative")); break;
	case 6: Config::set_value("folders", set("/other")); break;
	case 7: Config::set_value("banned", set(198.51.100.22/32)); break;
	case 8: Config::set_value("banned", none); break;
	}
	}

event Spillway::log_spillway(rec: Spillway::Info)
	{
	if ( rec$status != "ended" )
		print fmt("%s %s %s %s", rec$status, rec$policy, rec$resp_h, rec?$code && rec$code != "dry_run" ? rec$code : rec$action);
	}

# @TEST-START-FILE dialogue
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/a
open D 192.0.2.10:41000 198.51.100.20:50000
open E 192.0.2.10:41001 198.51.100.21:50001
E> \x08\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\c
open F 192.0.2.10:41002 198.51.100.22:50002
F> \x08\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\c
repeat 8 open S 203.0.113.1:1 203.0.113.2:{n}
# @TEST-END-FILE
