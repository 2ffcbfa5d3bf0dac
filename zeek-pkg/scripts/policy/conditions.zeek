##! Evaluates one policy's conditions for one transfer, with the answer yes, no or maybe. A
##! fact that is hidden or not known yet makes the answer maybe, and a fact that cannot
##! exist makes it no.
##!
##! eval_conditions lists the conditions. A new one goes there, and into condition_names.

@load ../lists/main
@load ./main
@load ./paths
@load ./scitags

module Spillway;

type Answer: enum { NO, MAYBE, YES };

# The result of one condition, or of all the conditions of a policy.
type Result: record {
	answer: Answer;
	# The condition that was not met, and why.
	reason: string &default="";
	# The log's code for that reason.
	code: string &default="";
	# The missing fact may still become known.
	waiting: bool &default=F;
	# The position of that condition in eval_conditions. A higher number is a closer match.
	progress: count &default=0;
	# How many of the two hosts are the policy's, and the conditions that are not met.
	hosts: count &default=0;
	unmet: vector of string &default=vector();
};

# A transfer's two ends, as one policy sees them.
type Sides: record {
	local_h: addr;
	remote_h: addr;
	local_p: port &optional;
	remote_p: port &optional;
};

# All the conditions that are met share this record, so nothing may change it.
const yes = Result($answer=YES);

function no(reason: string): Result
	{
	return Result($answer=NO, $reason=reason);
	}

function yes_if(met: bool, otherwise: string): Result
	{
	return met ? yes : no(otherwise);
	}

function maybe(reason: string, waiting: bool &default=F): Result
	{
	return Result($answer=MAYBE, $reason=reason, $waiting=waiting);
	}

function eval_port(field: string, ranges: set[string], p: port): Result
	{
	return has_port(ranges, p) ? yes : no(fmt("%s: %d is not among them", field, port_to_count(p)));
	}

function eval_triggers(p: Policy, t: Transfer): Result
	{
	local accepted = |triggers_of(p) & t$triggers| > 0;

	# A policy for single connections may apply to any of a service's, but cannot grant it.
	if ( t$service && p$scope != SERVICE && ( grants(p$action) || ! accepted ) )
		return maybe("triggers: a service's later connections are not seen");

	if ( accepted )
		return yes;

	local result = no("triggers: this one is not accepted");
	result$waiting = SCITAG in triggers_of(p);
	return result;
	}

function eval_direction(direction: Direction, t: Transfer, sides: Sides): Result
	{
	if ( ! t?$sender )
		return maybe("direction: not known", T);

	local actual = t$sender == sides$local_h ? OUTBOUND : INBOUND;
	return actual == direction ? yes : no(fmt("direction: the data is %s", word(actual)));
	}

# Returns the result for a user or a path that no control channel has given.
function eval_missing(field: string, t: Transfer): Result
	{
	if ( DTN in t$triggers && t$control == "" )
		return maybe(field + ": a reporter knows, but triggers does not name Spillway::DTN");

	local announced = FTP in t$triggers || DTN in t$triggers;

	if ( IPERF3 in t$triggers && ! announced )
		return no(field + ": iperf3 has none");

	if ( announced )
		return maybe(field + ": not known", t$serial == 0);

	return maybe(field + ": no control channel can be read");
	}

function eval_path(directories: set[string], path: Path): Result
	{
	if ( path?$doubt )
		return maybe("paths: " + path$doubt);

	local inside = Spillway::Paths::within(path$literal, directories);

	if ( path$ascii != path$literal && inside != Spillway::Paths::within(path$ascii, directories) )
		return maybe("paths: Globus reads this path as " + path$ascii);

	return yes_if(inside, "paths: the file is outside them");
	}

function eval_server_name(names: set[string], tls: TLS): Result
	{
	if ( ! tls?$server_name )
		return tls$absent ? no("server_names: there is no TLS") : maybe("server_names: not known", T);

	local seen = to_lower(tls$server_name);

	for ( name in names )
		if ( seen == to_lower(name) || ( starts_with(name, "*.") && ends_with(seen, to_lower(name[1:])) ) )
			return yes;

	return no(fmt("server_names: \"%s\" is not among them", tls$server_name));
	}

function eval_subject(subjects: set[string], tls: TLS): Result
	{
	if ( tls?$subjects )
		return yes_if(|subjects & tls$subjects| > 0, "subjects: no certificate has one of them");

	return tls$absent ? no("subjects: there is no TLS") : maybe("subjects: no certificate is visible", T);
	}

function eval_tag(field: string, entries: set[string], t: Transfer): Result
	{
	if ( ! t?$tag )
		return maybe(field + ": no firefly has tagged it", T);

	local number = field == "experiments" ? t$tag$experiment : t$tag$activity;
	local name = field == "experiments" ? experiment_names[number] : activity_names[t$tag$experiment, number];

	for ( entry in entries )
		if ( is_tag_number(entry) ? to_count(strip(entry)) == number : name != "" && to_lower(strip(entry)) == name )
			return yes;

	for ( _, unknown in unknown_tags(field, entries) )
		return maybe(unknown + ( |registered| > 0 ? " is not in the registry" : " needs the registry, which has not been read" ));

	return no(fmt("%s: %d%s is not among them", field, number, name == "" ? "" : fmt(" (%s)", name)));
	}

function unknown_port(): Result
	{
	return maybe("the source port is not known", T);
	}

const condition_names = vector("local_nets", "remote_nets", "triggers", "local_ports", "remote_ports", "direction",
                               "users", "paths", "server_names", "subjects", "experiments", "activities", "min_size");

# Evaluates every condition except the times, which judge.zeek applies. The log names the first
# condition that fails, so the most basic ones come first.
function eval_conditions(p: Policy, t: Transfer, sides: Sides): vector of Result
	{
	return vector(
	    sides$local_h in p$local_nets ? yes : no("local_nets: neither host is in them"),
	    sides$remote_h in p$remote_nets ? yes : no(fmt("remote_nets: %s is not in them", sides$remote_h)),
	    eval_triggers(p, t),
	    ! p?$local_ports ? yes :
	        sides?$local_p ? eval_port("local_ports", p$local_ports, sides$local_p) : unknown_port(),
	    ! p?$remote_ports ? yes :
	        sides?$remote_p ? eval_port("remote_ports", p$remote_ports, sides$remote_p) : unknown_port(),
	    ! p?$direction ? yes : eval_direction(p$direction, t, sides),
	    ! p?$users ? yes :
	        t?$user ? yes_if(t$user in p$users, "users: this one is not among them") :
	        eval_missing("users", t),
	    ! p?$paths ? yes : t?$path ? eval_path(p$paths, t$path) : eval_missing("paths", t),
	    ! p?$server_names ? yes : eval_server_name(p$server_names, t$tls),
	    ! p?$subjects ? yes : eval_subject(p$subjects, t$tls),
	    ! p?$experiments ? yes : eval_tag("experiments", p$experiments, t),
	    ! p?$activities ? yes : eval_tag("activities", p$activities, t),
	    ! p?$min_size || t$size >= p$min_size ? yes : maybe("min_size: not reached", T));
	}

# Combines the conditions' results. Returns the first no; otherwise the first maybe whose fact
# cannot become known; otherwise the first maybe; otherwise yes.
function eval_sides(p: Policy, t: Transfer, sides: Sides): Result
	{
	local results = eval_conditions(p, t, sides);
	local result = Result($answer=YES, $progress=|results| + 1);
	local hosts = 2;
	local unmet: vector of string;

	for ( i, r in results )
		{
		if ( r$answer == YES )
			next;

		local name = condition_names[i];
		r$code = r$answer == NO || name == "min_size" ? name : name + "_unknown";

		if ( [p$serial, name] in unread_lists )
			r = Result($answer=MAYBE, $code="list", $waiting=T,
			           $reason=fmt("%s: the list %s has not been read", name, unread_lists[p$serial, name]));
		else if ( i < 2 )
			--hosts;

		r$progress = i + 1;
		unmet += name;

		if ( result$answer == YES ||
		     ( result$answer == MAYBE && ( r$answer == NO || ( result$waiting && ! r$waiting ) ) ) )
			result = r;
		}

	result$hosts = hosts;
	result$unmet = unmet;
	return result;
	}

# Returns T if *a* comes closer to a yes than *b*.
function is_closer(a: Result, b: Result): bool
	{
	if ( a$hosts != b$hosts )
		return a$hosts > b$hosts;

	return |a$unmet| != |b$unmet| ? |a$unmet| < |b$unmet| : a$progress > b$progress;
	}

function may_be_local(p: Policy, host: addr): bool
	{
	return host in p$local_nets || [p$serial, "local_nets"] in unread_lists;
	}

# Evaluates the policy for the transfer. If both hosts are local or neither is, the better of the
# two possible results counts.
function eval_policy(p: Policy, t: Transfer): Result
	{
	local opens = Sides($local_h=t$orig_h, $remote_h=t$resp_h, $remote_p=t$resp_p);
	local accepts = Sides($local_h=t$resp_h, $remote_h=t$orig_h, $local_p=t$resp_p);

	if ( t?$orig_p )
		opens$local_p = accepts$remote_p = t$orig_p;

	local orig_is_local = may_be_local(p, t$orig_h);

	if ( orig_is_local != may_be_local(p, t$resp_h) )
		return eval_sides(p, t, orig_is_local ? opens : accepts);

	local one = eval_sides(p, t, opens);
	local other = eval_sides(p, t, accepts);

	if ( one$answer != other$answer )
		return enum_to_int(other$answer) > enum_to_int(one$answer) ? other : one;

	return is_closer(other, one) ? other : one;
	}
