##! Policies: which transfers deserve a shunt. By default none does.
##! docs/policy.md is the reference.

@load ../transfer

module Spillway;

global policies_built = 0;

# Counts a policy as Zeek builds it, so that check.zeek can miss one that another has replaced.
# It is the default of a field that is always given, which Zeek evaluates just once for each record.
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
	## Conditions, all of which must hold, and what to do when they do. A
	## condition that is left out always holds; a set holds if one member does.
	type Policy: record {
		## One end of the data connection is in one of these.
		local_nets: set[subnet] &default=count_policy();
		## The other end is in one of these.
		remote_nets: set[subnet];
		## Which way the data goes.
		direction: Direction &optional;
		## The file is in one of these directories, or below one.
		paths: set[string] &optional;
		## Times of the week, such as "Mon-Fri 22:00-06:00", in Zeek's time zone.
		windows: set[string] &optional;
		## What to do.
		action: Action &default=BYPASS;
		## The account that logged in.
		users: set[string] &optional;
		## The local end's port, such as "443" or "50000-51000".
		local_ports: set[string] &optional;
		## The remote end's port.
		remote_ports: set[string] &optional;
		## The name in the TLS hello, in any case. "*.example.org" covers subdomains.
		server_names: set[string] &optional;
		## A certificate's subject, as x509.log spells it.
		subjects: set[string] &optional;
		## The transfer has at least this many bytes.
		min_size: count &optional;
		## How it must have been recognised. Left out, a policy that grants
		## accepts FTP and GRIDFTP_DATA, and one that withholds accepts all.
		## What a transfer node reports counts only if DTN is named here.
		triggers: set[Trigger] &optional;
		## Keep copying a bypass to the sensors.
		mirror: bool &default=F;
		## How long a running transfer keeps its shunt once the window has closed.
		grace: interval &default=0sec;
		## The last day on which the policy applies, as YYYY-MM-DD.
		expires: string &optional;
		## An owner or a ticket. It goes into the log and to the controller.
		note: string &default="";
		## Its number in the order of writing. The package sets this.
		serial: count &default=last_policy_built();
	};

	## Raised while a policy is being defined, so before Zeek has started.
	global policy_defined: hook(name: string, p: Policy, redefined: bool);

	## Break from this hook to veto a bypass or a whitelist that a policy
	## would grant. It runs on the manager, each time a transfer is judged.
	global approve: hook(t: Transfer, policy: string);

	## The names of policies that are switched off. Changing this while Zeek
	## runs revokes their shunts.
	option disabled_policies: set[string] = set();

	## The site's policies, by name.
	const policies: table[string] of Policy = table() &redef
	    &on_change=function(t: table[string] of Policy, change: TableChange, name: string, p: Policy)
		{
		if ( change == TABLE_ELEMENT_NEW || change == TABLE_ELEMENT_CHANGED )
			hook policy_defined(name, t[name], change == TABLE_ELEMENT_CHANGED);
		};
}

function grants(action: Action): bool
	{
	return action == BYPASS || action == WHITELIST;
	}

const granting_triggers = set(FTP, GRIDFTP_DATA);
const all_triggers = set(FTP, GRIDFTP_DATA, XROOTD, IPERF3, THRESHOLD, DTN);

function triggers_of(p: Policy): set[Trigger]
	{
	if ( p?$triggers )
		return p$triggers;

	return grants(p$action) ? granting_triggers : all_triggers;
	}

function trusts_reports(p: Policy): bool
	{
	return p?$triggers && DTN in p$triggers;
	}

# A range of ports as its first and its last; nothing if it is malformed.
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
