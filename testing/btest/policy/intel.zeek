# @TEST-DOC: An indicator ends and refuses the bypasses of its host and no other, whenever it arrives. So does a site's distrust.
# @TEST-EXEC: make-pcap dialogue trace.pcap
# @TEST-EXEC: zeek -C -r trace.pcap %INPUT >output
# @TEST-EXEC: btest-diff output

@load frameworks/intel/seen
@load frameworks/intel/whitelist
@load any-transfer
@load steps

redef enum Notice::Type += { Guessing };

hook Notice::policy(n: Notice::Info)
	{
	if ( n$note == Guessing )
		Spillway::distrust(n$src, n$msg, 1min);
	}

function item(indicator: string, kind: Intel::Type, whitelist: bool &default=F): Intel::Item
	{
	return Intel::Item($indicator=indicator, $indicator_type=kind, $meta=Intel::MetaData($source="feed", $whitelist=whitelist));
	}

event zeek_init()
	{
	Intel::insert(item("198.51.100.128/25", Intel::SUBNET));
	Intel::insert(item("198.51.100.66", Intel::ADDR));
	Intel::insert(item("Evil.example.org/x", Intel::URL));
	}

event step(number: count)
	{
	print fmt("== step %d", number);

	switch ( number ) {
	case 1: Intel::insert(item("198.51.100.20", Intel::ADDR)); break;
	case 2: Intel::remove(item("198.51.100.20", Intel::ADDR)); break;
	case 3: Intel::insert(item("198.51.100.200", Intel::ADDR, T)); break;
	case 4: Intel::insert(item("192.0.2.11", Intel::ADDR)); break;
	case 5: Config::set_value("Spillway::use_intel", F); break;
	case 6: Config::set_value("Spillway::use_intel", T); break;
	case 8: Intel::remove(item("Evil.example.org/x", Intel::URL)); break;
	case 9: NOTICE(Notice::Info($note=Guessing, $src=198.51.100.20, $msg="it guesses passwords")); break;
	case 11: Spillway::distrust(198.51.100.20, "by hand"); break;
	case 12: Spillway::distrust(198.51.100.20, "", 0sec); break;
	case 13: Intel::insert(item("Alice", Intel::USER_NAME)); break;
	}
	}

event Spillway::log_spillway(rec: Spillway::Info)
	{
	if ( rec$status != "ended" )
		print fmt("%s %s > %s %s", rec$status, rec$orig_h, rec$resp_h, rec?$code && rec$code != "dry_run" ? rec$code + ": " + rec$reason : "");
	}

# @TEST-START-FILE dialogue
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/a
open D 192.0.2.10:41000 198.51.100.20:50000
open E 192.0.2.11:41001 198.51.100.21:50001
E> \x08\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\c
open F 192.0.2.10:41002 198.51.100.200:50002
F> \x08\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\c
# A listed host that reaches the transfer node does not end the node's other bypasses.
open SCAN 198.51.100.66:1234 192.0.2.10:22
repeat 7 open S 203.0.113.1:1 203.0.113.2:{n}
open W 192.0.2.10:41003 198.51.100.20:80
W> GET /x HTTP/1.1\x0d\x0aHost: evil.example.org\x0d\x0a
open S 203.0.113.1:1 203.0.113.2:8
open S 203.0.113.1:1 203.0.113.2:9
wait 50
open S 203.0.113.1:1 203.0.113.2:10
wait 20
open S 203.0.113.1:1 203.0.113.2:11
open S 203.0.113.1:1 203.0.113.2:12
open S 203.0.113.1:1 203.0.113.2:13
# @TEST-END-FILE
