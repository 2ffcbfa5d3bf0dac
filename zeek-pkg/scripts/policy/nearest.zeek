##! Chooses the policy that came nearest to granting a shunt, which a declined row names.

@load ./conditions

module Spillway;

# A policy that did not grant, with the reason.
type Miss: record {
	name: string;
	result: Result;
};

function longest_prefix(host: addr, nets: set[subnet]): count
	{
	local found = matching_subnets(addr_to_subnet(host), nets);
	return |found| == 0 ? 0 : subnet_width(found[0]);
	}

# Returns a number that is higher the more narrowly the policy names the two hosts.
function narrowness(p: Policy, t: Transfer): int
	{
	local opens = longest_prefix(t$orig_h, p$local_nets) + longest_prefix(t$resp_h, p$remote_nets);
	local accepts = longest_prefix(t$resp_h, p$local_nets) + longest_prefix(t$orig_h, p$remote_nets);
	return opens > accepts ? opens : accepts;
	}

function has_directory(p: Policy, t: Transfer): bool
	{
	return p?$paths && t?$path && ! t$path?$doubt && Spillway::Paths::within(t$path$literal, p$paths);
	}

# Returns the length of the longest directory that holds both the file and one of the policy's.
function shared_directory(p: Policy, t: Transfer): int
	{
	if ( ! p?$paths || ! t?$path )
		return 0;

	local shared = "";

	for ( _, name in split_string(t$path$literal, /\//)[:-1] )
		{
		local found = F;

		for ( directory in p$paths )
			if ( starts_with(directory, shared + name + "/") )
				{
				found = T;
				break;
				}

		if ( ! found )
			break;

		shared += name + "/";
		}

	return |shared|;
	}

# Returns T if *a* came nearer than *b*. The tests below are in the order of their weight.
function is_nearer(a: Miss, b: Miss, t: Transfer): bool
	{
	if ( a$result$hosts != b$result$hosts || |a$result$unmet| != |b$result$unmet| )
		return is_closer(a$result, b$result);

	local lead = narrowness(policies[a$name], t) - narrowness(policies[b$name], t);

	if ( lead == 0 && has_directory(policies[a$name], t) != has_directory(policies[b$name], t) )
		return has_directory(policies[a$name], t);

	if ( lead == 0 && a$result$progress != b$result$progress )
		return a$result$progress > b$result$progress;

	if ( lead == 0 )
		lead = shared_directory(policies[a$name], t) - shared_directory(policies[b$name], t);

	return lead != 0 ? lead > 0 : a$name < b$name;
	}

# *granted_by* is the policy of the transfer's live shunt, or "". Its miss is the one that ends that shunt.
function nearest(misses: vector of Miss, t: Transfer, granted_by: string): Miss
	{
	local best = misses[0];

	for ( _, miss in misses )
		if ( miss$name == granted_by )
			return miss;
		else if ( is_nearer(miss, best, t) )
			best = miss;

	return best;
	}
