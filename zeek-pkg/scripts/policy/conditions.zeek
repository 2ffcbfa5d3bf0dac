##! Whether one policy's conditions hold for one transfer: yes, no or maybe.
##! A fact that is hidden or not known yet makes it maybe; one that cannot
##! exist makes it no.

@load ./main
@load ./paths

module Spillway;

type Answer: enum { NO, MAYBE, YES };

type Fit: record {
	answer: Answer;
	# The condition that failed, and how.
	reason: string &default="";
	# The missing fact may still turn up.
	waiting: bool &default=F;
	# How many conditions came before the one that failed.
	nearness: count &default=0;
};

# A transfer's two ends, as one policy sees them.
type Sides: record {
	near: addr;
	far: addr;
	near_p: port &optional;
	far_p: port &optional;
};

# Most conditions hold, and share this. Nothing may change it.
const yes = Fit($answer=YES);

function yes_if(holds: bool, otherwise: string): Fit
	{
	return holds ? yes : Fit($answer=NO, $reason=otherwise);
	}

function maybe(reason: string, waiting: bool &default=F): Fit
	{
	return Fit($answer=MAYBE, $reason=reason, $waiting=waiting);
	}

function fit_port(field: string, ranges: set[string], p: port): Fit
	{
	local number = port_to_count(p);

	for ( range in ranges )
		{
		local ends = parse_ports(range);

		if ( ends[0] <= number && number <= ends[1] )
			return yes;
		}

	return yes_if(F, fmt("%s: %d is not among them", field, number));
	}

function fit_direction(direction: Direction, t: Transfer, sides: Sides): Fit
	{
	if ( ! t?$sender )
		return maybe("direction: not known", T);

	local actual = t$sender == sides$near ? OUTBOUND : INBOUND;
	return actual == direction ? yes : yes_if(F, fmt("direction: the data is %s", word(actual)));
	}

# A user or a path that no control channel has told.
function fit_untold(field: string, t: Transfer): Fit
	{
	if ( DTN in t$triggers && t$control == "" )
		return maybe(field + ": a reporter knows, but triggers does not name Spillway::DTN");

	local announced = FTP in t$triggers || DTN in t$triggers;

	if ( IPERF3 in t$triggers && ! announced )
		return yes_if(F, field + ": iperf3 has none");

	if ( announced )
		return maybe(field + ": not known", t$serial == 0);

	return maybe(field + ": no control channel can be read");
	}

function fit_path(directories: set[string], path: Path): Fit
	{
	if ( path?$doubt )
		return maybe("paths: " + path$doubt);

	local inside = Spillway::Paths::within(path$literal, directories);

	if ( path$ascii != path$literal && inside != Spillway::Paths::within(path$ascii, directories) )
		return maybe("paths: Globus reads this path as " + path$ascii);

	return yes_if(inside, "paths: the file is outside them");
	}

function fit_server_name(names: set[string], tls: TLS): Fit
	{
	if ( ! tls?$server_name )
		return tls$absent ? yes_if(F, "server_names: there is no TLS") : maybe("server_names: not known", T);

	local seen = to_lower(tls$server_name);

	for ( name in names )
		if ( seen == to_lower(name) || ( starts_with(name, "*.") && ends_with(seen, to_lower(name[1:])) ) )
			return yes;

	return yes_if(F, fmt("server_names: \"%s\" is not among them", tls$server_name));
	}

function fit_subject(subjects: set[string], tls: TLS): Fit
	{
	if ( tls?$subjects )
		return yes_if(|subjects & tls$subjects| > 0, "subjects: no certificate has one of them");

	return tls$absent ? yes_if(F, "subjects: there is no TLS") : maybe("subjects: no certificate is visible", T);
	}

function no_port(): Fit
	{
	return maybe("the source port is not known", T);
	}

# Every condition but time, in the order in which they best explain a refusal.
function fit_each(p: Policy, t: Transfer, sides: Sides): vector of Fit
	{
	return vector(
	    sides$far in p$remote_nets ? yes : yes_if(F, fmt("remote_nets: %s is not in them", sides$far)),
	    yes_if(|triggers_of(p) & t$triggers| > 0, "triggers: this one is not accepted"),
	    ! p?$local_ports ? yes :
	        sides?$near_p ? fit_port("local_ports", p$local_ports, sides$near_p) : no_port(),
	    ! p?$remote_ports ? yes :
	        sides?$far_p ? fit_port("remote_ports", p$remote_ports, sides$far_p) : no_port(),
	    ! p?$direction ? yes : fit_direction(p$direction, t, sides),
	    ! p?$users ? yes :
	        t?$user ? yes_if(t$user in p$users, "users: this one is not among them") :
	        fit_untold("users", t),
	    ! p?$paths ? yes : t?$path ? fit_path(p$paths, t$path) : fit_untold("paths", t),
	    ! p?$server_names ? yes : fit_server_name(p$server_names, t$tls),
	    ! p?$subjects ? yes : fit_subject(p$subjects, t$tls),
	    ! p?$min_size || t$size >= p$min_size ? yes : maybe("min_size: not reached", T));
	}

# The first no; else the first maybe that nothing can mend; else the first maybe.
function fit_sides(p: Policy, t: Transfer, sides: Sides): Fit
	{
	local fits = fit_each(p, t, sides);
	local result = Fit($answer=YES, $nearness=|fits| + 1);

	for ( i, f in fits )
		{
		if ( f$answer == YES )
			next;

		f$nearness = i + 1;

		if ( f$answer == NO )
			return f;

		if ( result$answer == YES || ( result$waiting && ! f$waiting ) )
			result = f;
		}

	return result;
	}

function is_nearer(a: Fit, b: Fit): bool
	{
	if ( a$answer != b$answer )
		return enum_to_int(a$answer) > enum_to_int(b$answer);

	return a$nearness > b$nearness;
	}

function fit(p: Policy, t: Transfer): Fit
	{
	local opens = Sides($near=t$orig_h, $far=t$resp_h, $far_p=t$resp_p);
	local accepts = Sides($near=t$resp_h, $far=t$orig_h, $near_p=t$resp_p);

	if ( t?$orig_p )
		opens$near_p = accepts$far_p = t$orig_p;

	if ( t$orig_h !in p$local_nets )
		return t$resp_h in p$local_nets ? fit_sides(p, t, accepts) :
		    yes_if(F, "local_nets: neither host is in them");

	local one = fit_sides(p, t, opens);

	if ( t$resp_h !in p$local_nets )
		return one;

	local other = fit_sides(p, t, accepts);
	return is_nearer(other, one) ? other : one;
	}
