# @TEST-DOC: A bypass on hosts outlives its worker, and is still judged afterwards.
# @TEST-EXEC: decide two-transfers %INPUT >decisions
# @TEST-EXEC: btest-diff decisions

@load spillway
@load steps

option partners = set(198.51.100.0/24);

redef Spillway::policies += {
	["partners"] = Spillway::Policy($local_nets=set(192.0.2.0/24), $remote_nets=partners),
};

module Spillway;

event step(number: count)
	{
	if ( number == 1 )
		lose_worker("", "the worker is down");
	else
		Config::set_value("partners", number == 2 ? set(198.51.100.21/32) : set(10.0.0.0/8));
	}

# @TEST-START-FILE two-transfers
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/a
open D 192.0.2.10:41000 198.51.100.20:50000
open E 192.0.2.10:41001 198.51.100.21:50001
E> \x08\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\c
repeat 3 open S 203.0.113.1:{n} 203.0.113.2:{n}
# @TEST-END-FILE
