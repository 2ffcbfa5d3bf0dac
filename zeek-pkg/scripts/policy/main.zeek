##! Defines the Policy record and the table of the site's policies. Policies say which
##! transfers get a shunt, and by default none does. docs/reference/policy.md describes them.

@load ../transfer

module Spillway;

global policies_built = 0;

# Counts each Policy record that Zeek builds, so that check.zeek notices one that another has
# replaced. It is the default of a required field, which Zeek evaluates exactly once for each
# record.
function count_policy(): set[subnet]
	{
	++policies_built;
	return set();
	}

function last_policy_built(): count
	{
	return policies_built;
	}

export {
	## A set of conditions, and the action to take when all of them are met. A
	## condition that is left out is always met. A condition that is a set is met if
	## one member matches.
	type Policy: record {
		## One end of the data connection is in one of these networks.
		local_nets: set[subnet] &default=count_policy();
		## The other end is in one of these networks.
		remote_nets: set[subnet];
		## The data goes in this direction.
		direction: Direction &optional;
		## The file is in one of these directories, or below one.
		paths: set[string] &optional;
		## The time is in one of these weekly windows, such as "Mon-Fri
		## 22:00-06:00", in Zeek's time zone.
		windows: set[string] &optional;
		## What to do with a transfer that meets the conditions.
		action: Action &default=BYPASS;
		## The client logged in with one of these accounts.
		users: set[string] &optional;
		## The local end's port is in one of these ranges, such as "443" or
		## "50000-51000".
		local_ports: set[string] &optional;
		## The remote end's port is in one of these ranges.
		remote_ports: set[string] &optional;
		## The TLS hello has one of these server names, in upper or lower case.
		## "*.example.org" covers subdomains.
		server_names: set[string] &optional;
		## A certificate has one of these subjects, as x509.log spells them.
		subjects: set[string] &optional;
		## The transfer has at least this many bytes.
		min_size: count &optional;
		## The SciTag has one of these experiments, by number or by name.
		experiments: set[string] &optional;
		## The SciTag has one of these activities, by number or by name.
		activities: set[string] &optional;
		## The transfer was recognised in one of these ways. If this is left out, the
		## other fields choose a default. A transfer node's reports count only if this
		## names DTN.
		triggers: set[Trigger] &optional;
		## What one shunt covers.
		scope: Scope &default=CONNECTION;
		## The switch still copies the bypassed traffic to the sensors.
		mirror: bool &default=F;
		## How long a running transfer keeps its shunt once the window has closed.
		grace: interval &default=0sec;
		## The last day on which the policy applies, as YYYY-MM-DD.
		expires: string &optional;
		## Free text, such as an owner or a ticket. It goes into the log and to the
		## controller.
		note: string &default="";
		## The policy's number in the order of definition. The package sets this.
		serial: count &default=last_policy_built();
	};

	## Runs for each policy as it is defined, which is while Zeek parses its scripts.
	## *redefined* says that the name was already in use.
	global policy_defined: hook(name: string, p: Policy, redefined: bool);

	## Lets a site veto a bypass or a whitelist that a policy would grant, by breaking
	## from the hook. It runs on the manager each time a transfer is judged.
	global approve: hook(t: Transfer, policy: string);

	## The names of the policies that are switched off. Adding a name while Zeek runs
	## revokes that policy's shunts.
	option disabled_policies: set[string] = set();

	## The site's policies, by name.
	const policies: table[string] of Policy = table() &redef
	    &on_change=function(t: table[string] of Policy, change: TableChange, name: string, p: Policy)
		{
		if ( change == TABLE_ELEMENT_NEW || change == TABLE_ELEMENT_CHANGED )
			hook policy_defined(name, t[name], change == TABLE_ELEMENT_CHANGED);
		};
}

# Runs whenever the same transfer may get another verdict than before, as when a list has changed.
global policy_changed: hook();

function note_option_change(name: string, value: any): any
	{
	hook policy_changed();
	return value;
	}

function grants(action: Action): bool
	{
	return action == BYPASS || action == WHITELIST;
	}

const granting_triggers = set(FTP, GRIDFTP_DATA);
const all_triggers = set(FTP, GRIDFTP_DATA, XROOTD, IPERF3, THRESHOLD, DTN, SCITAG, HANDSHAKE);
const tag_triggers = set(FTP, GRIDFTP_DATA, SCITAG);
const volume_triggers = set(THRESHOLD);

# Returns the triggers that the policy accepts.
function triggers_of(p: Policy): set[Trigger]
	{
	if ( p?$triggers )
		return p$triggers;

	if ( ! grants(p$action) )
		return all_triggers;

	return p$scope == SERVICE ? volume_triggers : p?$experiments || p?$activities ? tag_triggers : granting_triggers;
	}

function trusts_reports(p: Policy): bool
	{
	return p?$triggers && DTN in p$triggers;
	}

# Returns the first and the last port of a range, or an empty vector if the range is malformed.
function parse_ports(text: string): vector of count
	{
	local none: vector of count;

	if ( text != / *[0-9]{1,5} *(- *[0-9]{1,5} *)?/ )
		return none;

	local ends = split_string(text, /-/);
	local first = to_count(strip(ends[0]));
	local last = to_count(strip(ends[-1]));
	return 0 < first && first <= last && last < 65536 ? vector(first, last) : none;
	}

global parsed_ports: table[string] of vector of count &default_insert=parse_ports;

function has_port(ranges: set[string], p: port): bool
	{
	local number = port_to_count(p);

	for ( range in ranges )
		{
		local ends = parsed_ports[range];

		if ( ends[0] <= number && number <= ends[1] )
			return T;
		}

	return F;
	}
