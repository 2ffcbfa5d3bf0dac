##! Stops Zeek if a policy is malformed or can never match.
##!
##! The check runs while the scripts are parsed, because ``zeekctl deploy`` only parses them
##! before it stops the running cluster.

@load ./main
@load ./paths
@load ./windows

module Spillway;

export {
	## Stops Zeek if a policy is faulty, or was written and then replaced by another.
	## Call this after all scripts have been parsed.
	global check_policies: function(): bool;
}

function fault_in_nets(p: Policy): string
	{
	if ( |p$local_nets| == 0 || |p$remote_nets| == 0 )
		return "local_nets and remote_nets are both required; any peer is set(0.0.0.0/0, [::]/0)";

	for ( local_net in p$local_nets )
		for ( remote_net in p$remote_nets )
			{
			# Zeek counts IPv4 addresses as part of [::]/0.
			local same_family = is_v4_subnet(local_net) == is_v4_subnet(remote_net) ||
			    local_net == [::]/0 || remote_net == [::]/0;

			if ( same_family && ! ( grants(p$action) && remote_net in p$local_nets ) )
				return "";
			}

	return "no address in remote_nets is of the same IP version as local_nets and outside them";
	}

function fault_in_paths(p: Policy): string
	{
	for ( path in p$paths )
		{
		if ( path[0] != "/" || /\/~|[*?]/ in path )
			return fmt("paths: \"%s\" must be an absolute directory, without ~ or wildcards", path);

		if ( Spillway::Paths::resolve(Path($literal="/"), path + "/")?$doubt )
			return fmt("paths: \"%s\" has dots or control bytes that servers read differently", path);

		if ( grants(p$action) && /[\x80-\xff]/ in path )
			return fmt("paths: \"%s\" is not ASCII, and Globus would read it as another directory", path);
		}

	return "";
	}

function fault_in_ports(field: string, ranges: set[string]): string
	{
	for ( range in ranges )
		if ( |parse_ports(range)| == 0 )
			return fmt("%s: \"%s\" is not a port or a range such as \"50000-51000\"", field, range);

	return "";
	}

function fault_in_times(p: Policy): string
	{
	if ( p?$windows )
		for ( window in p$windows )
			if ( |Spillway::Windows::parse(window)| == 0 )
				return fmt("windows: cannot read \"%s\"; write days, hours or both, as in %s", window,
				           "\"Mon-Fri 22:00-06:00\" or \"sat,sun\"");

	if ( p?$expires && Spillway::Windows::end_of_day(p$expires) == double_to_time(0) )
		return fmt("expires: \"%s\" is not a date such as \"2030-12-31\"", p$expires);

	if ( p$grace < 0sec )
		return "grace cannot be negative";

	if ( p$grace > 0sec && ! ( p?$windows && grants(p$action) ) )
		return "grace needs windows, and the action BYPASS or WHITELIST";

	return "";
	}

# Returns T if one of the ranges has a port from 1024 up.
function has_open_port(ranges: set[string]): bool
	{
	for ( range in ranges )
		if ( parse_ports(range)[1] >= 1024 )
			return T;

	return F;
	}

function fault_in_triggers(p: Policy): string
	{
	local triggers = triggers_of(p);

	if ( ( p?$paths || p?$users ) && FTP !in triggers && DTN !in triggers &&
	     ( grants(p$action) || triggers == set(IPERF3) ) )
		return "paths and users come from a control channel, so triggers must include Spillway::FTP or Spillway::DTN";

	if ( ( p?$server_names || p?$subjects ) && triggers == set(IPERF3) )
		return "iperf3 has no TLS, so server_names and subjects can never match";

	if ( grants(p$action) && triggers <= ( granting_triggers | set(DTN) ) && p?$local_ports && p?$remote_ports &&
	     ! has_open_port(p$local_ports | p$remote_ports) )
		return "a data channel below port 1024 earns nothing, and the ports allow no other";

	return "";
	}

# Returns the first fault in the policy, or "" if it has none.
function fault_in(p: Policy): string
	{
	# Listing the fields evaluates their defaults, which would count as building a policy.
	local built = policies_built;
	local fields = record_fields(p);
	policies_built = built;

	for ( field, about in fields )
		if ( about?$value && about$value is set[string] && |about$value as set[string]| == 0 )
			return fmt("%s is empty, so nothing can match; leave it out to allow any", field);

	if ( |triggers_of(p)| == 0 )
		return "triggers is empty, so nothing can match; leave it out for the default";

	if ( p$mirror && p$action != BYPASS )
		return "only a BYPASS can be mirrored";

	for ( _, fault in vector(fault_in_nets(p), fault_in_times(p),
	                         p?$paths ? fault_in_paths(p) : "",
	                         p?$local_ports ? fault_in_ports("local_ports", p$local_ports) : "",
	                         p?$remote_ports ? fault_in_ports("remote_ports", p$remote_ports) : "") )
		if ( fault != "" )
			return fault;

	return fault_in_triggers(p);
	}

# The serial of the last policy under each name.
global serials: table[string] of count;

function refuse_policy(name: string, fault: string)
	{
	Reporter::fatal(fmt("Spillway policy \"%s\": %s", name, fault));
	}

hook policy_defined(name: string, p: Policy, redefined: bool)
	{
	local replaces = redefined || ( name in serials && serials[name] != p$serial );
	local fault = replaces ? "this name is used twice" : fault_in(p);

	if ( fault != "" )
		refuse_policy(name, fault);

	serials[name] = p$serial;
	}

# policy_defined alone cannot find every replaced policy. Zeek builds a whole `{ ... }` block
# before it runs the hook, and keeps only the last policy under each name. It also runs no hook
# when `=` empties the table.
function check_policies(): bool
	{
	local names: table[count] of string;

	for ( name, p in policies )
		{
		hook policy_defined(name, p, F);
		names[p$serial] = name;
		}

	for ( name in serials )
		if ( name !in policies )
			refuse_policy(name, "a later redef drops it; add to Spillway::policies with += only");

	local serial = 0;

	while ( ++serial <= policies_built )
		if ( serial !in names )
			Reporter::fatal(fmt("Spillway policy number %d%s is lost: a later one has the same name, or it has no name in Spillway::policies",
			                    serial, serial == 1 ? "" : fmt(", written after \"%s\",", names[serial - 1])));

	return T;
	}

event zeek_init() &priority=100
	{
	check_policies();
	}

function warn_of_unknown_names(id: string, names: set[string]): set[string]
	{
	for ( name in names )
		if ( name !in policies )
			Reporter::warning(fmt("%s: there is no policy \"%s\"", id, name));

	return names;
	}

event zeek_init()
	{
	warn_of_unknown_names("Spillway::disabled_policies", disabled_policies);
	Option::set_change_handler("Spillway::disabled_policies", warn_of_unknown_names);

	# An expired policy causes only a warning, so that Zeek still starts on the day after.
	for ( name, p in policies )
		if ( p?$expires && ! reading_traces() && Spillway::Windows::end_of_day(p$expires) <= current_time() )
			Reporter::warning(fmt("Spillway policy \"%s\" expired on %s", name, p$expires));
	}
