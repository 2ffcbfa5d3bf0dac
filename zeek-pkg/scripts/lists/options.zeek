##! Makes a policy's set follow the option that it was written as, as in
##! ``$remote_nets=partners``. Zeek's configuration framework changes the option on every node.

@load ../policy/entries
@load ../reports
@load ./main

module Spillway;

# A policy may have all the entries of one of Zeek's own options by chance.
const stock_options = /(Site|Spillway|FTP|Notice|Conn)::.*|ignore_checksums_nets/;

# The positions in *lists* of the lists that follow each option. A `redef` between two policies
# gives an option a second one.
global option_lists: table[string] of set[count] &default_insert=set();

function is_set(value: any): bool
	{
	return value is set[subnet] || value is set[string] || value is set[Trigger];
	}

# The options so far, and those of them that a policy's field could come from.
global seen_options: set[string];
global usable_options: set[string];
global options_listed_at = 0;

# Returns the values of the usable options, by name.
function option_values(): table[string] of any
	{
	local values: table[string] of any;

	# Zeek builds all the policies of one block first, so no option can come between them.
	local fresh: set[string];

	if ( options_listed_at != policies_built )
		fresh = global_options() - seen_options;

	options_listed_at = policies_built;

	for ( name in fresh )
		{
		local value = lookup_ID(name);
		add seen_options[name];

		# Zeek 9 warns if is_set is tried on a set of another enum.
		if ( starts_with(type_name(value), "set[") || value is string || value is subnet )
			add usable_options[name];
		}

	for ( name in usable_options )
		values[name] = lookup_ID(name);

	return values;
	}

# Makes the set a list if it is an option's value. Returns a fault, or "".
function follow_option(field: string, members: any, options: table[string] of any): string
	{
	for ( name, value in options )
		{
		if ( ! same_object(value, members) )
			next;

		# global_ids would be the plain way to list the globals, but it fails while Zeek parses.
		for ( other in global_container_footprints() )
			if ( other != name && same_object(lookup_ID(other), members) )
				return fmt("%s: the option %s and %s are the same set, so it is unclear which is meant; %s",
				           field, name, other, "declare the later one with copy(...)");

		add option_lists[name][|lists|];
		lists += List($source=name, $members=members);
		break;
		}

	return "";
	}

# Returns T if a policy's value has all of an option's, and so may have been computed from it.
function contains(value: any, part: any): bool
	{
	if ( value is set[subnet] )
		return part is subnet ? check_subnet(part as subnet, value) :
		    part is set[subnet] && |part as set[subnet]| > 0 && ( part as set[subnet] ) <= ( value as set[subnet] );

	if ( value is set[string] )
		return part is string ? ( part as string ) in ( value as set[string] ) :
		    part is set[string] && |part as set[string]| > 0 && ( part as set[string] ) <= ( value as set[string] );

	return value is string && same_object(value, part);
	}

# Zeek evaluates `partners | others` or `set(partner)` once, and nothing shows afterwards that the
# result came from an option. So a value that looks like such a result is refused.
function fault_if_copied(field: string, value: any, options: table[string] of any): string
	{
	if ( ! is_set(value) && field != "expires" )
		return "";

	for ( name, part in options )
		if ( name != stock_options && contains(value, part) )
			return fmt("%s has the value of the option %s, but would not follow its changes; %s", field, name,
			           field == "expires" ? "write the date itself" :
			           fmt("write $%s=NAME, where NAME is an option with the whole set", field));

	return "";
	}

function replace_members(l: List, value: any)
	{
	if ( value is set[subnet] )
		{
		local nets = l$members as set[subnet];
		remove_other_nets(nets, value as set[subnet]);
		local before = |nets|;
		nets += value as set[subnet];

		if ( |nets| > before )
			hook nets_added();
		}
	else if ( value is set[string] )
		{
		local names = l$members as set[string];
		names -= names - ( value as set[string] );
		names += value as set[string];
		}
	else
		{
		local triggers = l$members as set[Trigger];
		triggers -= triggers - ( value as set[Trigger] );
		triggers += value as set[Trigger];
		}
	}

# Gives the lists the values that their options have after every `redef`.
function catch_up_with_options()
	{
	for ( name, positions in option_lists )
		for ( i in positions )
			if ( ! same_object(lists[i]$members, lookup_ID(name)) )
				replace_members(lists[i], lookup_ID(name));
	}

# Zeek reads "alice, bob" in a config file as "alice" and " bob".
function stripped(entries: set[string]): set[string]
	{
	local result: set[string];

	for ( entry in entries )
		if ( strip(entry) != "" )
			add result[strip(entry)];

	return result;
	}

function on_option_change(name: string, value: any): any
	{
	local wanted: any = value;

	if ( value is set[string] )
		{
		wanted = stripped(value as set[string]);

		for ( i in option_lists[name] )
			for ( _, use in lists[i]$uses )
				{
				local fault = fault_in_entries(use$policy, use$field, wanted as set[string]);

				if ( fault == "" )
					next;

				if ( is_manager() )
					report_bad_list(name, fault, "The last good list stays in force");

				return copy(lists[i]$members);
				}
		}

	for ( i in option_lists[name] )
		replace_members(lists[i], wanted);

	hook policy_changed();
	return value;
	}

event zeek_init() &priority=99
	{
	# The handler runs after all others. They may still change the value, and the one that
	# writes config.log must see the old set.
	for ( name in option_lists )
		Option::set_change_handler(name, on_option_change, -1000);
	}
