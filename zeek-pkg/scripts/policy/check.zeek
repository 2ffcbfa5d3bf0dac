##! Stops Zeek if a policy is malformed or can never match.
##!
##! The check runs while the scripts are parsed, because ``zeekctl deploy`` only parses them
##! before it stops the running cluster.

@load ../lists/files
@load ../lists/options
@load ./check-scope
@load ./entries
@load ./scitags

module Spillway;

export {
	## Stops Zeek if a policy is faulty, or was written and then replaced by another.
	## Call this after all scripts have been parsed.
	global check_policies: function(): bool;

	## Whether Zeek only checks its scripts. ``zeekctl check`` and spillway/check set this.
	const only_checking = getenv("ZEEKCTL_CHECK_CONFIG") != "" &redef;
}

const live_spelling = "A set that is filled later must be an option, or come from Spillway::nets_from, users_from or paths_from";

function fault_in_nets(p: Policy): string
	{
	for ( _, nets in vector(p$local_nets, p$remote_nets) )
		if ( |nets| == 0 && ! is_list(nets) )
			return "local_nets and remote_nets are both required; any peer is set(0.0.0.0/0, [::]/0). " + live_spelling;

	if ( is_list(p$local_nets) || is_list(p$remote_nets) )
		return "";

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

function fault_in_times(p: Policy): string
	{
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

	if ( |triggers| == 0 )
		return is_list(triggers) ? "" : "triggers is empty, so nothing can match; leave it out for the default";

	if ( ( p?$paths || p?$users ) && FTP !in triggers && DTN !in triggers &&
	     ( grants(p$action) || triggers == set(IPERF3) ) )
		return "paths and users come from a control channel, so triggers must include Spillway::FTP or Spillway::DTN";

	if ( ( p?$server_names || p?$subjects ) && triggers == set(IPERF3) )
		return "iperf3 has no TLS, so server_names and subjects can never match";

	if ( grants(p$action) && triggers <= ( granting_triggers | set(DTN) ) && p?$local_ports && p?$remote_ports &&
	     ! is_list(p$local_ports) && ! is_list(p$remote_ports) && ! has_open_port(p$local_ports | p$remote_ports) )
		return "a data channel below port 1024 earns nothing, and the ports allow no other";

	return "";
	}

# Returns the values of the fields that are set.
function values_of(p: Policy): table[string] of any
	{
	# Listing the fields evaluates their defaults, which would count as building a policy.
	local built = policies_built;
	local fields = record_fields(p);
	local values: table[string] of any;
	policies_built = built;

	for ( field, about in fields )
		if ( about?$value )
			values[field] = about$value;

	return values;
	}

# Records which of a new policy's sets are live lists. Returns the first fault in them, or "".
function find_lists(p: Policy, fields: table[string] of any): string
	{
	local options = option_values();

	for ( field, value in fields )
		{
		local fault = fault_in_file_use(field, value);

		if ( fault == "" && is_set(value) && ! is_list(value) )
			fault = follow_option(field, value, options);

		if ( fault == "" && ! is_list(value) )
			fault = fault_if_copied(field, value, options);

		if ( fault != "" )
			return fault;

		if ( is_list(value) )
			lists[find_list(value)]$uses += ListUse($policy=p, $field=field);
		}

	return "";
	}

function fault_in_sets(p: Policy, fields: table[string] of any): string
	{
	for ( field, value in fields )
		{
		if ( ! ( value is set[string] ) )
			next;

		if ( |value as set[string]| == 0 && ! is_list(value) )
			return fmt("%s is empty, so nothing can match; leave it out to allow any. %s", field, live_spelling);

		local fault = fault_in_entries(p, field, value as set[string]);

		if ( fault != "" )
			return fault;
		}

	return "";
	}

# Returns the first fault in the policy, or "" if it has none.
function fault_in(p: Policy, fields: table[string] of any): string
	{
	if ( p$mirror && p$action != BYPASS )
		return "only a BYPASS can be mirrored";

	for ( _, fault in vector(fault_in_sets(p, fields), fault_in_nets(p), fault_in_times(p),
	                         fault_in_scope(p, fields), fault_in_handshake(p)) )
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
	local fields = values_of(p);
	local replaces = redefined || ( name in serials && serials[name] != p$serial );
	local fault = replaces ? "this name is used twice" : name in serials ? "" : find_lists(p, fields);

	if ( fault == "" )
		fault = fault_in(p, fields);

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
	catch_up_with_options();

	for ( name, p in policies )
		{
		hook policy_defined(name, p, F);
		names[p$serial] = name;

		if ( scitag_registry == "" )
			for ( _, unknown in unknown_tags_of(p) )
				refuse_policy(name, unknown + " is not a number; for names, set Spillway::scitag_registry");
		}

	for ( name in serials )
		if ( name !in policies )
			refuse_policy(name, "a later redef drops it; add to Spillway::policies with += only");

	# Only a check fails for a missing file. A Zeek that cron restarts must still start.
	if ( only_checking )
		for ( _, f in list_files )
			if ( file_size(f$list$source) < 0 )
				Reporter::fatal(fmt("Spillway's list %s does not exist; give the absolute path of a file on the manager",
				                    f$list$source));

	if ( only_checking && scitag_registry != "" && file_size(scitag_registry) < 0 )
		Reporter::fatal(fmt("Spillway::scitag_registry: %s does not exist; give the absolute path of a file on the manager",
		                    scitag_registry));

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

# Zeek reads "a, b" in a config file as "a" and " b".
function tidy_names(id: string, names: set[string]): set[string]
	{
	local tidied: set[string];

	for ( name in names )
		add tidied[name in policies ? name : strip(name)];

	for ( name in tidied )
		if ( name !in policies )
			Reporter::warning(fmt("%s: there is no policy \"%s\"", id, name));

	return tidied;
	}

event zeek_init()
	{
	tidy_names("Spillway::disabled_policies", disabled_policies);
	Option::set_change_handler("Spillway::disabled_policies", tidy_names);
	Option::set_change_handler("Spillway::disabled_policies", note_option_change);

	# An expired policy causes only a warning, so that Zeek still starts on the day after.
	for ( name, p in policies )
		if ( p?$expires && ! reading_traces() && Spillway::Windows::end_of_day(p$expires) <= current_time() )
			Reporter::warning(fmt("Spillway policy \"%s\" expired on %s", name, p$expires));
	}
