##! Gives names to the numbers of SciTags, from the registry file that the site supplies.

@load ../lists/reader

module Spillway;

export {
	## The absolute path of a SciTags registry, in its JSON format. A policy needs this
	## only to name experiments and activities. The manager follows the file while Zeek
	## runs.
	const scitag_registry = "" &redef;
}

type RegisteredActivity: record {
	activityId: count;
	activityName: string;
};

type RegisteredExperiment: record {
	expId: count;
	expName: string;
	activities: vector of RegisteredActivity &default=vector();
};

type Registry: record {
	experiments: vector of RegisteredExperiment;
};

# These are in lower case. Each experiment numbers its own activities.
global experiment_names: table[count] of string &default="";
global activity_names: table[count, count] of string &default="";
# The names that the registry has, by the field of a policy that may use them.
global registered: set[string, string];

function is_tag_number(entry: string): bool
	{
	return entry == / *[0-9]{1,9} */;
	}

# Returns those of a field's entries that are neither numbers nor in the registry.
function unknown_tags(field: string, entries: set[string]): vector of string
	{
	local unknown: vector of string;

	for ( entry in entries )
		if ( ! is_tag_number(entry) && [field, to_lower(strip(entry))] !in registered )
			unknown += fmt("%s: \"%s\"", field, entry);

	return sort(unknown, strcmp);
	}

function unknown_tags_of(p: Policy): vector of string
	{
	local unknown: vector of string;

	if ( p?$experiments )
		unknown += unknown_tags("experiments", p$experiments);

	if ( p?$activities )
		unknown += unknown_tags("activities", p$activities);

	return unknown;
	}

function use_registry(registry: Registry)
	{
	clear_table(experiment_names);
	clear_table(activity_names);
	clear_table(registered);

	for ( _, e in registry$experiments )
		{
		experiment_names[e$expId] = to_lower(strip(e$expName));
		add registered["experiments", experiment_names[e$expId]];

		for ( _, a in e$activities )
			{
			activity_names[e$expId, a$activityId] = to_lower(strip(a$activityName));
			add registered["activities", activity_names[e$expId, a$activityId]];
			}
		}

	hook policy_changed();
	}

function take_registry(reading: Reading)
	{
	local fault = reading$fault;

	if ( fault == "" )
		{
		local parsed = from_json(without_encoding(reading$text), Registry);

		if ( parsed$valid )
			use_registry(parsed$v as Registry);
		else
			fault = fmt("it is not JSON with experiments, each with expId and expName (%s)", parsed$err);
		}

	if ( fault != "" )
		{
		report_bad_list(scitag_registry, fault, |registered| > 0 ? "The last good registry stays in force" :
		                "Until it is mended, only numbers match");
		return;
		}

	for ( name, p in policies )
		for ( _, unknown in unknown_tags_of(p) )
			report_bad_list(scitag_registry, fmt("the policy \"%s\" has a name that the registry lacks (%s)", name, unknown),
			                "That name grants nothing, and withholds all that it might");
	}

event zeek_init() &priority=10
	{
	if ( is_manager() && scitag_registry != "" )
		watch_file("scitags", scitag_registry, take_registry);
	}
