##! Checks one entry of a policy's set, whether a script wrote it or a live list brings it.

@load ./main
@load ./paths
@load ./windows

module Spillway;

function fault_in_path(path: string, granting: bool): string
	{
	if ( path[0] != "/" || /\/~|[*?]/ in path )
		return "must be an absolute directory, without ~ or wildcards";

	if ( Spillway::Paths::resolve(Path($literal="/"), path + "/")?$doubt )
		return "has dots or control bytes that servers read differently";

	if ( granting && /[\x80-\xff]/ in path )
		return "is not ASCII, and Globus would read it as another directory";

	return "";
	}

# Returns what is wrong with an entry of the policy's field, or "" if nothing is.
function fault_in_entry(p: Policy, field: string, entry: string): string
	{
	local fault = "";

	if ( field == "windows" && |Spillway::Windows::parse(entry)| == 0 )
		return fmt("windows: cannot read \"%s\"; write days, hours or both, as in %s", entry,
		           "\"Mon-Fri 22:00-06:00\" or \"sat,sun\"");

	if ( field == "paths" )
		fault = fault_in_path(entry, grants(p$action));
	else if ( ends_with(field, "_ports") && |parse_ports(entry)| == 0 )
		fault = "is not a port or a range such as \"50000-51000\"";

	return fault == "" ? "" : fmt("%s: \"%s\" %s", field, entry, fault);
	}

function fault_in_entries(p: Policy, field: string, entries: set[string]): string
	{
	for ( entry in entries )
		if ( fault_in_entry(p, field, entry) != "" )
			return fault_in_entry(p, field, entry);

	return "";
	}
