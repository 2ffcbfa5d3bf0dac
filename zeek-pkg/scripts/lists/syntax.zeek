##! Parses the text of a list's file. It has one entry to a line, in the first column if a
##! spreadsheet saved it. docs/reference/lists.md describes the format.

@load ../policy/entries

module Spillway;

type ListKind: enum { NETS, USERS, PATHS };

# One line of a list. Both fields are "" if the line is empty or a comment.
type Entry: record {
	text: string &default="";
	fault: string &default="";
};

const line_pattern = /[^\r\n]+/;
const plain_entry = /[0-9A-Za-z._:\/\-]+/;
const quoted_cell = /^\"([^\"]|\"\")*\"/;
const net_pattern = /[0-9A-Fa-f.:]+(\/[0-9]{1,3})?/;
const user_headings = /(user|account|login)([ _]?name)?s?|names?/i;

# Removes a byte order mark. Entries are ASCII, so UTF-16 differs only by its zero bytes.
function without_encoding(text: string): string
	{
	if ( text[:2] == "\xff\xfe" || text[:2] == "\xfe\xff" )
		return subst_string(text[2:], "\x00", "");

	return text[:3] == "\xef\xbb\xbf" ? text[3:] : text;
	}

# Returns a line's first cell and then its other cells, without quotes, spaces or a comment.
function cells_of(line: string): vector of string
	{
	line = lstrip(line, " ");
	local quoted = match_pattern(line, quoted_cell);
	local rest = quoted$matched ? line[|quoted$str|:] : line;
	local cells = split_string(split_string1(" " + rest, /[ \t]#/)[0], /[,;\t]/);

	if ( |cells| == 0 )
		cells += "";

	if ( quoted$matched )
		cells[0] = subst_string(quoted$str[1:-1], "\"\"", "\"") + cells[0];

	for ( i, cell in cells )
		cells[i] = strip(cell);

	return starts_with(cells[0], "#") ? vector("") : cells;
	}

function is_heading(kind: ListKind, cell: string): bool
	{
	if ( kind == NETS )
		return /[G-Zg-z]/ in cell && /[.:]|[0-9]\/[0-9]/ !in cell;

	return kind == USERS ? cell == user_headings : cell != "" && "/" !in cell;
	}

function parse_net(cell: string): Entry
	{
	local bare = cell == net_pattern ? cell : gsub(cell, /[\[\]]/, "");
	local parts = split_string1(bare, /\//);
	local prefix = |parts| == 2 ? bare : bare + ( ":" in bare ? "/128" : "/32" );

	if ( bare != net_pattern || ! is_valid_subnet(prefix) )
		return Entry($fault="is not an address, or a prefix such as 198.51.100.0/24");

	local net = to_subnet(prefix);

	# A prefix that has lost its last digit looks like this, and is far wider than was meant.
	if ( subnet_to_addr(net) != to_addr(parts[0]) )
		return Entry($fault=fmt("has an address inside %s, and not its first", net));

	return Entry($text=cat(net));
	}

function parse_entry(kind: ListKind, line: string): Entry
	{
	local cell = line;

	if ( line != plain_entry )
		{
		local cells = cells_of(line);
		cell = cells[0];

		for ( _, other in cells[1:] )
			if ( kind == NETS ? other != "" && parse_net(other)$fault == "" : kind == PATHS && other[0] == "/" )
				return Entry($fault="has an entry outside the first column; write one to a line");

		if ( /[^\x20-\x7e]/ in cell )
			return Entry($fault="has a character that is not printable ASCII");

		if ( "\"" in cell && quoted_cell !in lstrip(line, " ") )
			return Entry($fault="has a quote that is not closed");
		}

	if ( cell == "" )
		return Entry();

	if ( kind == NETS )
		return parse_net(cell);

	return Entry($text=cell, $fault=kind == PATHS ? fault_in_path(cell, T) : "");
	}

# Returns the text's distinct lines, except the column headings.
function lines_of(kind: ListKind, text: string): set[string]
	{
	local lines = find_all(text, line_pattern, 0);
	local start = match_pattern(text, /^([ \t,;\"]*(#[^\r\n]*)?[\r\n])*[^\r\n]*/)$str;
	local first = split_string("\n" + start, /[\r\n]/)[-1];

	if ( is_heading(kind, cells_of(first)[0]) )
		delete lines[first];

	return lines;
	}

function line_number(text: string, line: string): count
	{
	for ( i, each in split_string(text, /\r\n|\r|\n/) )
		if ( each == line )
			return i + 1;

	return 0;
	}

# Returns T if the text stops in the middle of a line that the last good list had. A missing line
# end is not enough to tell, because editors on Windows leave it out.
function is_cut_short(text: string, known: set[string]): bool
	{
	local last = split_string("\n" + text[-8192:], /[\r\n]/)[-1];

	if ( last == "" || last in known )
		return F;

	for ( line in known )
		if ( starts_with(line, last) )
			return T;

	return F;
	}
