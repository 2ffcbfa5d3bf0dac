# @TEST-DOC: A load is two shares from 0 to 1. A capture file gives none, and a refused name is warned of once.
# @TEST-EXEC: make-pcap quiet quiet.pcap
# @TEST-EXEC: zeek -C -r quiet.pcap %INPUT >output
# @TEST-EXEC: zeek-cut message <reporter.log >>output
# @TEST-EXEC: btest-diff output

@load spillway

module Spillway;

function show(what: string, busy: interval, received: count, dropped: count)
	{
	print what, load_between(Usage($elapsed=10sec, $busy=8sec, $received=1000, $dropped=100),
	                         Usage($elapsed=15sec, $busy=busy, $received=received, $dropped=dropped));
	}

event zeek_init()
	{
	show("idle", 8sec, 1000, 100);
	show("half busy, a quarter dropped", 10.5sec, 1300, 200);
	show("two cores, all dropped", 18sec, 1000, 200);
	show("counts reset", 9sec, 10, 5);
	show("one count reset", 9sec, 10, 200);

	event Spillway::Bridge::hello_v1("test", T, 86400.0);
	event load_wanted(current_time());

	for ( _, name in vector("worker-9", "worker-9", "my%20sensor", "worker-9") )
		event Spillway::Bridge::refusal_v1(name, "load", "not_found", "no%20such%20sensor");
	}

event zeek_done()
	{
	print "measured", usage_known;
	}

# @TEST-START-FILE quiet
wait 60
# @TEST-END-FILE
