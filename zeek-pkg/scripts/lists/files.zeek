##! Makes a policy's set follow a file, as in ``$remote_nets=Spillway::nets_from(FILE)``.
##!
##! Only the manager reads the file, so the other hosts need no copy. reader.zeek watches it.
##! Each good version is compared with the last, and cluster.zeek passes the difference on.

@load ../reports
@load ./main
@load ./syntax

module Spillway;

export {
	## Returns the addresses and prefixes in a file, for *local_nets* or *remote_nets*.
	## The policy follows the file while Zeek runs.
	global nets_from: function(path: string): set[subnet];

	## Returns the accounts in a file, for *users*. The policy follows the file while
	## Zeek runs.
	global users_from: function(path: string): set[string];

	## Returns the directories in a file, for *paths*. The policy follows the file while
	## Zeek runs.
	global paths_from: function(path: string): set[string];

	## The most directories in one list's file. Each verdict compares its path with all
	## of them.
	const max_listed_paths = 10000 &redef;
}

type ListFile: record {
	# The name under which the nodes know the list.
	id: string;
	kind: ListKind;
	list: List;
	# The number of good versions so far.
	version: count &default=0;
	# The lines of the last good version, and how many of them give each entry. Only the manager
	# has these.
	lines: set[string] &default=set();
	entries: table[string] of count &default=table();
};

global list_files: table[string] of ListFile &ordered;

# Runs on the manager for each good version of a file.
global list_read: hook(f: ListFile, added: set[string], removed: set[string]);

# A file's set has one of these until Zeek starts. Any other set that has one was computed from a
# file's, and would not follow it.
const net_marker = [100::5]/128;
const name_marker = "/a list that has not been read";

function list_for(kind: ListKind, path: string, marked: any): any
	{
	local id = fmt("%s:%s", word(kind), path);

	if ( id !in list_files )
		{
		lists += List($source=path, $members=marked);
		list_files[id] = ListFile($id=id, $kind=kind, $list=lists[-1]);
		}

	return list_files[id]$list$members;
	}

function nets_from(path: string): set[subnet]
	{
	return list_for(NETS, path, set(net_marker)) as set[subnet];
	}

function users_from(path: string): set[string]
	{
	return list_for(USERS, path, set(name_marker)) as set[string];
	}

function paths_from(path: string): set[string]
	{
	return list_for(PATHS, path, set(name_marker)) as set[string];
	}

# Returns what is wrong with the way in which a policy's field uses a file, or "".
function fault_in_file_use(field: string, value: any): string
	{
	for ( _, f in list_files )
		if ( same_object(f$list$members, value) )
			return ends_with(field, word(f$kind)) ? "" :
			    fmt("%s cannot come from Spillway::%s_from", field, word(f$kind));

	if ( value is set[subnet] ? check_subnet(net_marker, value) :
	     value is set[string] && name_marker in ( value as set[string] ) )
		return fmt("%s is computed from a file's list, and would not follow it; %s", field,
		           "give the list alone, and put other entries into the file or into a second policy");

	return "";
	}

function change_members(f: ListFile, added: set[string], removed: set[string], whole: bool)
	{
	if ( f$kind == NETS )
		{
		local nets = f$list$members as set[subnet];

		if ( whole )
			remove_other_nets(nets, set());

		for ( entry in removed )
			delete nets[to_subnet(entry)];

		for ( entry in added )
			add nets[to_subnet(entry)];

		if ( |added| > 0 )
			hook nets_added();
		}
	else
		{
		local names = f$list$members as set[string];
		names -= whole ? copy(names) : removed;
		names += added;
		}
	}

function apply_version(f: ListFile, version: count, added: set[string], removed: set[string], whole: bool)
	{
	change_members(f, added, removed, whole);
	f$version = version;

	for ( _, use in f$list$uses )
		delete unread_lists[use$policy$serial, use$field];

	hook policy_changed();
	}

# Takes up a new version of the file. Returns its fault instead if it has one.
function take_text(f: ListFile, text: string): string
	{
	text = without_encoding(text);

	if ( /[^ \t\r\n]/ !in text )
		return "it is empty, as if half-written; a list with no entries needs a comment line";

	if ( /\x00/ in text )
		return "it is not text; from a spreadsheet, save it as CSV";

	if ( is_cut_short(text, f$lines) )
		return "it stops in the middle of an entry, as if half-written; if it is whole, end it with a line break";

	local lines = lines_of(f$kind, text);

	if ( f$kind == PATHS && |lines| > max_listed_paths )
		return fmt("it has more than %d lines (Spillway::max_listed_paths)", max_listed_paths);

	# Only the lines that have changed are parsed, so that an edit of a long list is quick.
	local changes: table[string] of int &default=+0;

	for ( line in lines - f$lines )
		{
		local parsed = parse_entry(f$kind, line);

		if ( parsed$fault != "" )
			return fmt("line %d, \"%s\", %s", line_number(text, line), line[:100], parsed$fault);

		changes[parsed$text] += 1;
		}

	for ( line in f$lines - lines )
		changes[parse_entry(f$kind, line)$text] -= 1;

	delete changes[""];
	local added: set[string];
	local removed: set[string];

	for ( entry, change in changes )
		{
		local before = entry in f$entries ? f$entries[entry] : 0;
		f$entries[entry] = int_to_count(before + change);

		if ( before == 0 )
			add added[entry];
		else if ( before + change == 0 )
			{
			add removed[entry];
			delete f$entries[entry];
			}
		}

	f$lines = lines;
	apply_version(f, f$version + 1, added, removed, F);
	hook list_read(f, added, removed);
	return "";
	}

event zeek_init() &priority=99
	{
	for ( _, f in list_files )
		{
		change_members(f, set(), set(), T);

		for ( _, use in f$list$uses )
			unread_lists[use$policy$serial, use$field] = f$list$source;
		}
	}
