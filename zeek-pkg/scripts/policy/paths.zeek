##! Resolves a path as a server would, or says why that cannot be done with certainty.

@load ../transfer

module Spillway::Paths;

export {
	## The length in bytes above which a path counts as unknown.
	const max_length = 4096 &redef;

	## Returns a path that is unknown for the reason *why*. It keeps what the client
	## sent, for the log.
	global unknown: function(sent: string, why: string): Spillway::Path;

	## Resolves the path that a client sent against its working directory. The result
	## is unknown if servers could differ on it.
	global resolve: function(cwd: Spillway::Path, sent: string): Spillway::Path;

	## Returns an absolute path without ".", ".." or doubled slashes, or "" if servers
	## would not agree on it.
	global normalize: function(path: string): string;

	## Returns T if a normalized path is one of the directories, or lies below one.
	global within: function(path: string, directories: set[string]): bool;
}

function unknown(sent: string, why: string): Spillway::Path
	{
	return Spillway::Path($literal=sent[:max_length], $doubt=why);
	}

function normalize(path: string): string
	{
	# Globus cuts "/.." and "./" out of a path wherever they stand, so to it
	# "x/..y" and "x./y" lie outside x. Windows servers also split at "\".
	if ( /[\/\\]\.\.[^\/]|\\\.\.|[^\/.]\.+\// in path )
		return "";

	local kept: vector of string;
	local depth = 0;

	for ( _, name in split_string(path, /\/+/) )
		{
		if ( name == ".." && depth > 0 )
			{
			# To Globus, this ".." would cancel only the ".".
			if ( kept[--depth] == "." )
				return "";
			}
		else if ( name != ".." && name != "" )
			kept[++depth - 1] = name;
		}

	local result = "";

	for ( i, name in kept )
		if ( i < depth && name != "." )
			result += "/" + name;

	return result == "" ? "/" : result;
	}

function resolve(cwd: Spillway::Path, sent: string): Spillway::Path
	{
	if ( |sent| > max_length || |cwd$literal| > max_length )
		return unknown(sent, "the path is too long");

	# The byte 0xFF starts a Telnet command, which also removes the bytes after it.
	if ( /[\x00-\x1f\x7f\xff]/ in sent )
		return unknown(sent, "the path has a control byte");

	local ascii = strip(gsub(sent, /[\x80-\xff]+/, ""));

	if ( /^~|\/~/ in ascii )
		return unknown(sent, "the path names a home directory");

	if ( sent[0] != "/" && cwd?$doubt )
		return unknown(sent, "the working directory is unknown");

	local whole = sent[0] == "/" ? sent : cwd$literal + "/" + sent;
	local whole_ascii = ascii[0] == "/" ? ascii : cwd$ascii + "/" + ascii;
	local path = Spillway::Path($literal=normalize(whole));
	path$ascii = whole_ascii == whole ? path$literal : normalize(whole_ascii);

	if ( path$literal == "" || path$ascii == "" )
		return unknown(sent, "servers differ on what the dots in the path mean");

	return path;
	}

# A cache of the policies' directories, which would otherwise be normalized for every verdict.
global normalized: table[string] of string &default_insert=normalize &read_expire=1day;

function within(path: string, directories: set[string]): bool
	{
	for ( written in directories )
		{
		local directory = normalized[written];

		if ( directory == "/" || starts_with(path + "/", directory + "/") )
			return T;
		}

	return F;
	}
