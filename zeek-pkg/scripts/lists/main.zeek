##! Defines the live list, which is a set in a policy that changes while Zeek runs.
##!
##! A policy holds a reference to its set, so a list is changed in place. options.zeek keeps
##! a list equal to an option, and files.zeek keeps one equal to a file.

@load base/frameworks/notice
@load ../policy/main

module Spillway;

export {
	## The notices about live lists.
	redef enum Notice::Type += {
		## A list's file or option cannot be used. The last good list stays in force.
		Bad_List,
	};
}

# One place in which a policy uses a list.
type ListUse: record {
	# This is always set. Zeek would build a default for a required field, and that would count as a
	# lost policy.
	policy: Policy &optional;
	field: string;
};

type List: record {
	# The name of the option or of the file.
	source: string;
	# The set that the policies hold.
	members: any;
	uses: vector of ListUse &default=vector();
};

global lists: vector of List;

# The files that have not been read yet, by the serial of a policy and the field that uses them.
global unread_lists: table[count, string] of string;

# Runs on every node after networks may have been added to a list.
global nets_added: hook();

# Returns the position in *lists* of the list that this set is, or -1.
function find_list(members: any): int
	{
	for ( i, l in lists )
		if ( same_object(l$members, members) )
			return i;

	return -1;
	}

function is_list(members: any): bool
	{
	return find_list(members) >= 0;
	}

# Removes the networks that *kept* lacks. On a set of networks, clear_table leaves them matching,
# and `-` logs warnings.
function remove_other_nets(nets: set[subnet], kept: set[subnet])
	{
	local gone: vector of subnet;

	for ( net in nets )
		if ( ! check_subnet(net, kept) )
			gone += net;

	for ( _, net in gone )
		delete nets[net];
	}

function report_bad_list(source: string, fault: string, outcome: string)
	{
	local message = fmt("Spillway cannot use the list %s: %s. %s", source, fault, outcome);
	Reporter::warning(message);
	NOTICE(Notice::Info($note=Bad_List, $msg=message, $sub=source));
	}
