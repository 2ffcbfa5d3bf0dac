##! Judges the transfers of `spillway estimate` with the function that judges live traffic.
##!
##! site.py writes them to the files cases-0, cases-1 and so on. This script writes a line to the
##! file "spans" for each: a JSON list of the spans of time in which it has one outcome.

module Spillway;

type EstimateQuestion: record {
	files: count;
	# Judge as if the policies that grant were all turned on.
	switch_on: bool;
};

# A service, or one connection. A service's connections follow it. Times are in microseconds.
type EstimateCase: record {
	service: bool;
	client: addr;
	orig_p: count &optional;
	server: addr;
	resp_p: count;
	tcp: bool;
	client_sends: bool;
	size: count;
	start: count;
	end: count;
	passes_at: count &optional;
	# The trigger that conn.log's column `service` shows.
	shown: Trigger &optional;
	# That column names a protocol.
	identified: bool;
};

type EstimateSpan: record {
	start: count;
	end: count;
	code: string;
	policy: string;
	min_size: count;
};

global estimate_question: EstimateQuestion;
global estimate_files_read = 0;
global estimate_spans: file;
# The latest service has a shunt, so its connections need none.
global estimate_covered = F;

function estimate_transfer(c: EstimateCase): Transfer
	{
	local proto = c$tcp ? tcp : udp;
	local t = Transfer($uid="", $orig_h=c$client, $resp_h=c$server, $resp_p=count_to_port(c$resp_p, proto),
	                   $triggers=set(), $size=c$size, $service=c$service);

	if ( ! c$service )
		t$sender = c$client_sends ? c$client : c$server;

	if ( c?$orig_p )
		t$orig_p = count_to_port(c$orig_p, proto);

	if ( c?$shown )
		add t$triggers[c$shown];

	for ( _, p in handshake_policies )
		if ( c$tcp && HANDSHAKE in p$triggers && names_server(p, t$orig_h, t$resp_h, t$resp_p) )
			add t$triggers[HANDSHAKE];

	return t;
	}

# Returns the triggers that Spillway's detectors might have found, and that conn.log cannot show.
function estimate_hidden_triggers(c: EstimateCase): set[Trigger]
	{
	local found = set(SCITAG);

	if ( c$resp_p >= 1024 )
		found += c$tcp ? set(FTP, GRIDFTP_DATA, DTN) : set(DTN);

	if ( ! c$identified )
		found += c$tcp ? set(XROOTD, IPERF3) : set(IPERF3);

	return found;
	}

function estimate_judge(t: Transfer, more: set[Trigger], prior: PriorGrant): Verdict
	{
	local asked = copy(t);
	asked$triggers += more;
	return judge(asked, prior);
	}

function estimate_lacks_fact(v: Verdict): bool
	{
	return v$code == "may_withhold" || ( ends_with(v$code, "_unknown") && "min_size" !in join_string_vec(v$unmet, " ") );
	}

# Returns the verdict at the network time. If it grants nothing, its code is the outcome.
function estimate_verdict(c: EstimateCase, t: Transfer, prior: PriorGrant): Verdict
	{
	local recognised = |t$triggers| > 0;
	local v = estimate_judge(t, recognised ? set() : set(THRESHOLD), prior);

	if ( recognised && v$action == BLOCK )
		return decline(v, "block", "");

	if ( recognised && ( grants(v$action) || c$service ) )
		return v;

	if ( v$code == "inspect" )
		return v;

	if ( recognised && estimate_lacks_fact(v) )
		return decline(v, "unknown", "");

	local hidden = estimate_judge(t, estimate_hidden_triggers(c), prior);
	v$recheck = hidden$recheck = earlier(v$recheck, hidden$recheck);

	if ( grants(hidden$action) || estimate_lacks_fact(hidden) )
		return decline(hidden, "unknown", "");

	if ( ! recognised && ( v$action != INSPECT || estimate_lacks_fact(v) ) )
		return decline(v, "unrecognised", "");

	return v$code == "triggers" ? hidden : v;
	}

function estimate_spans_of(c: EstimateCase): vector of EstimateSpan
	{
	local t = estimate_transfer(c);
	local spans: vector of EstimateSpan;
	local prior = PriorGrant();
	local passes_at = c?$passes_at ? c$passes_at : c$end;
	local passes = passes_at < c$end;
	local at = |t$triggers| == 0 && passes && passes_at > c$start ? passes_at : c$start;

	while ( at < c$end )
		{
		if ( at >= passes_at )
			add t$triggers[THRESHOLD];

		# Zeek's own clock is moved, so that a site's hook sees the same time as the windows.
		set_network_time(double_to_time(at / 1e6));
		local v = estimate_verdict(c, t, prior);
		local granted = grants(v$action);
		local end = at < passes_at ? passes_at : c$end;
		local changes = time_to_double(v$recheck) * 1e6;

		if ( changes < end )
			end = changes < at + 1 ? at + 1 : double_to_count(changes);

		local span = EstimateSpan($start=at, $end=end, $policy=v?$policy ? v$policy : "", $min_size=0,
		                          $code=granted ? ( v$mirror ? "mirrored_" : "" ) + word(v$action) : v$code);

		if ( granted && policies[v$policy]?$min_size )
			span$min_size = policies[v$policy]$min_size;

		# A refusal before the threshold is left out, since the later outcome says more.
		if ( |spans| > 0 && spans[-1]$code == span$code && spans[-1]$policy == span$policy )
			spans[-1]$end = end;
		else if ( granted || at >= passes_at || ! passes || |spans| > 0 )
			spans += span;

		prior = granted ? PriorGrant($policy=v$policy, $until=v$until) : PriorGrant();
		at = end;
		}

	return spans;
	}

event estimate_case(description: Input::EventDescription, what: Input::Event, c: EstimateCase)
	{
	local spans: vector of EstimateSpan;
	local now = network_time();

	if ( c$service || ! c$tcp )
		estimate_covered = F;

	if ( c$service ? c?$passes_at && is_service(c$client, c$server, count_to_port(c$resp_p, tcp)) : ! estimate_covered )
		spans = estimate_spans_of(c);

	set_network_time(now);

	for ( _, span in spans )
		if ( c$service && /bypass|whitelist/ in span$code )
			estimate_covered = T;

	write_file(estimate_spans, ( |spans| == 0 ? "[]" : to_json(spans) ) + "\n");
	}

# Reads one file at a time, since Zeek's reader would otherwise hold all the cases in memory.
function estimate_read_on()
	{
	if ( estimate_files_read < estimate_question$files )
		{
		local name = fmt("cases-%d", estimate_files_read);
		++estimate_files_read;
		Input::add_event([$source="./" + name, $name="spillway-" + name, $fields=EstimateCase, $ev=estimate_case,
		                  $config=table(["separator"] = "\t", ["unset_field"] = "-")]);
		return;
		}

	close(estimate_spans);
	event SpillwayQuestion::reply("null");
	}

event Input::end_of_data(name: string, source: string)
	{
	if ( starts_with(name, "spillway-cases-") )
		estimate_read_on();
	}

event policy_ready() &priority=-10
	{
	estimate_question = from_json(getenv("SPILLWAY_QUESTION"), EstimateQuestion)$v as EstimateQuestion;
	estimate_spans = open("spans");

	if ( estimate_question$switch_on )
		{
		local still_off: set[string];

		for ( name in disabled_policies )
			if ( name in policies && ! grants(policies[name]$action) )
				add still_off[name];

		Option::set("Spillway::disabled_policies", still_off);
@ifdef ( spillway_observed_policies )
		clear_table(spillway_observed_policies);
@endif
		}

	estimate_read_on();
	}
