##! Judges a transfer by all the policies, in the function judge. The most cautious action
##! wins, so the order of the policies does not matter.

@load ../log
@load ./conditions
@load ./distrust
@load ./nearest
@load ./windows

module Spillway;

# The decision on one transfer.
type Verdict: record {
	transfer: Transfer;
	# INSPECT stands for the default path, both when a policy asks for it and when none
	# applies.
	action: Action &default=INSPECT;
	# The policy that decided, or the one that came closest to granting.
	policy: string &optional;
	# The reason why the transfer gets no shunt, and the log's code for it.
	reason: string &default="";
	code: string &default="";
	# All the conditions of the nearest policy that are not met.
	unmet: vector of string &optional;
	# The id of the data channel whose file this is, or "".
	channel: string &default="";
	# The transfer as the deciding policy saw it, which may be without a reporter's facts.
	basis: Transfer &optional;
	# A fact that may still become known could change the verdict.
	waiting: bool &default=F;
	mirror: bool &default=F;
	# The verdict depends on a control channel that Zeek must keep reading.
	watched: bool &default=F;
	# The time at which a shunt must end.
	until: time &default=Spillway::Windows::never;
	# The time at which the verdict may change without a new fact.
	recheck: time &default=Spillway::Windows::never;
};

# The policy and the end time under which a live shunt was granted. Only such a shunt continues
# through that policy's grace.
type PriorGrant: record {
	policy: string &default="";
	until: time &default=double_to_time(0);
};

# Whether a policy is in force. The answer is valid from *since* until just before *changes*.
type Timing: record {
	open: bool;
	since: time;
	changes: time;
	expiry: time;
};

global timings: table[string] of Timing;

hook policy_changed()
	{
	clear_table(timings);
	}

function earlier(a: time, b: time): time
	{
	return a < b ? a : b;
	}

function timing_of(name: string, p: Policy): Timing
	{
	local now = network_time();

	if ( name in timings && timings[name]$since <= now && now < timings[name]$changes )
		return timings[name];

	local expiry = p?$expires ? Spillway::Windows::end_of_day(p$expires) : Spillway::Windows::never;
	local timing = Timing($open=now < expiry, $since=now, $expiry=expiry,
	                      $changes=now < expiry ? expiry : Spillway::Windows::never);

	if ( timing$open && p?$windows )
		{
		local spans: vector of Spillway::Windows::Span;

		for ( window in p$windows )
			for ( _, span in Spillway::Windows::parse(window) )
				spans += span;

		timing$open = Spillway::Windows::is_open(spans, now);
		timing$changes = earlier(expiry, Spillway::Windows::next_change(spans, now));
		}

	return timings[name] = timing;
	}

# Ranks a verdict. The highest rank wins.
function caution(v: Verdict): count
	{
	switch ( v$action ) {
	case BLOCK:
		return 4;
	case INSPECT:
		return 3;
	case WHITELIST:
		return 2;
	default:
		return v$mirror ? 1 : 0;
	}
	}

# Returns T if *a* decides rather than *b*, where both policies apply.
function takes_precedence(a: Verdict, b: Verdict): bool
	{
	if ( caution(a) != caution(b) )
		return caution(a) > caution(b);

	if ( a$waiting != b$waiting )
		return b$waiting;

	if ( a$until != b$until )
		return a$until > b$until;

	return a$watched != b$watched ? b$watched : a$policy < b$policy;
	}

function reads_control_channel(p: Policy, t: Transfer): bool
	{
	if ( DTN in t$triggers )
		return trusts_reports(p);

	return FTP in t$triggers && ( p?$paths || p?$users );
	}

# Returns the verdict of one policy whose conditions are met, or of a withholding policy whose
# conditions may be met.
function verdict_of(name: string, p: Policy, t: Transfer, r: Result, until: time): Verdict
	{
	local v = Verdict($transfer=t, $policy=name, $until=until);

	if ( r$answer == YES && p$action != INSPECT )
		{
		v$action = p$action;
		v$mirror = p$mirror;
		v$watched = grants(p$action) && reads_control_channel(p, t);
		}
	else if ( r$answer == YES )
		{
		v$reason = "the policy keeps it under inspection";
		v$code = "inspect";
		}
	else
		{
		v$code = "may_withhold";
		v$reason = fmt("the policy may apply (%s)", r$reason);
		v$waiting = r$waiting;
		}

	return v;
	}

# Returns a verdict that gives the same transfer no shunt, for this reason.
function decline(v: Verdict, code: string, reason: string): Verdict
	{
	local result = Verdict($transfer=v$transfer, $code=code, $reason=reason, $recheck=v$recheck,
	                       $channel=v$channel);

	if ( v?$policy )
		result$policy = v$policy;

	return result;
	}

# Returns the result with one more unmet condition. A condition that has already failed stays the
# reason.
function also_unmet(r: Result, code: string, reason: string): Result
	{
	local failed = r$answer == NO;
	local unmet = copy(r$unmet);
	unmet += code;
	return Result($answer=NO, $code=failed ? r$code : code, $reason=failed ? r$reason : reason,
	              $progress=r$progress, $hosts=r$hosts, $unmet=unmet);
	}

# Returns the verdict on a transfer to which no policy applies.
function verdict_of_misses(t: Transfer, misses: vector of Miss, prior: PriorGrant): Verdict
	{
	if ( |misses| == 0 )
		return Verdict($transfer=t, $code="no_policy",
		               $reason=|policies| > 0 ? "no policy grants a shunt" : "there is no policy");

	local best = nearest(misses, t, prior$policy);
	local v = Verdict($transfer=t, $policy=best$name, $code=best$result$code, $reason=best$result$reason,
	                  $unmet=best$result$unmet);

	for ( _, miss in misses )
		v$waiting = v$waiting || miss$result$waiting;

	return v;
	}

# Returns the verdict of the policies that apply, or else that of the nearest miss.
function choose(t: Transfer, applying: vector of Verdict, misses: vector of Miss, prior: PriorGrant): Verdict
	{
	if ( |applying| == 0 )
		return verdict_of_misses(t, misses, prior);

	local v = applying[0];
	local certain = F;

	for ( _, candidate in applying )
		{
		certain = certain || candidate$code != "may_withhold";

		if ( takes_precedence(candidate, v) )
			v = candidate;
		}

	if ( certain || |misses| == 0 )
		return v;

	# A policy that might withhold a shunt is not the reason when none would be granted.
	local missed = verdict_of_misses(t, misses, prior);
	missed$waiting = missed$waiting || ( v$waiting && policies[v$policy]$action == BLOCK );
	return missed;
	}

# Declines a service if a policy for single connections might give one of them a more cautious
# shunt. *others* are the results of those policies.
function yield_to_connections(v: Verdict, others: vector of Miss): Verdict
	{
	for ( _, other in others )
		{
		local p = policies[other$name];
		local theirs = Verdict($transfer=v$transfer, $action=p$action, $mirror=p$mirror, $policy=other$name,
		                       $recheck=v$recheck);

		if ( other$result$answer == MAYBE && caution(theirs) > caution(v) )
			return decline(theirs, "may_withhold", "the policy may apply to one of the service's connections");
		}

	return v;
	}

# Judges the transfer by all the policies. A policy that trusts reporters sees *t*. Any
# other sees *unreported*, which is the same transfer without a reporter's facts.
function judge_by_trust(t: Transfer, unreported: Transfer, prior: PriorGrant): Verdict
	{
	local now = network_time();
	local applying: vector of Verdict;
	local misses: vector of Miss;
	local of_other_scope: vector of Miss;
	local recheck = Spillway::Windows::never;
	local withheld_from = Spillway::Windows::never;
	local watched = F;

	for ( name, p in policies )
		{
		local seen = trusts_reports(p) ? t : unreported;
		local r = eval_policy(p, seen);
		local withholds = ! grants(p$action);
		local timing = timing_of(name, p);

		if ( name in disabled_policies )
			r = also_unmet(r, "disabled", "the policy is switched off");
		else
			{
			# The shunt's end may come from windows that the policy no longer has, so it
			# counts only if it is within the grace.
			local during_grace = ! timing$open && prior$policy == name && now < earlier(prior$until, timing$expiry) &&
			    prior$until <= now + p$grace;
			local until = during_grace ? prior$until : earlier(timing$expiry, timing$changes + p$grace);

			if ( r$answer != NO )
				recheck = earlier(recheck, during_grace ? earlier(until, timing$changes) : timing$changes);

			if ( ! timing$open && ! during_grace )
				{
				if ( r$answer != NO && withholds && timing$changes < timing$expiry )
					withheld_from = earlier(withheld_from, timing$changes);

				r = now < timing$expiry ? also_unmet(r, "windows", "windows: closed") :
				    also_unmet(r, "expires", "expires: the day has passed");
				}
			else if ( r$answer == YES && ! withholds && ! hook approve(t, name) )
				r = also_unmet(r, "hook", "the site's hook vetoed it");
			else if ( r$answer == YES || ( r$answer == MAYBE && withholds ) )
				{
				applying += verdict_of(name, p, t, r, until);
				applying[-1]$basis = seen;
				}

			# The shunt must be watched, because the next file on the channel may be one
			# that this policy withholds.
			if ( withholds && r$hosts == 2 && reads_control_channel(p, t) )
				watched = T;
			}

		if ( ! withholds && t$service && p$scope != SERVICE )
			of_other_scope += Miss($name=name, $result=r);
		else if ( ! withholds && r$answer != YES )
			misses += Miss($name=name, $result=r);
		}

	local v = choose(t, applying, misses, prior);
	v$recheck = recheck;

	if ( ! grants(v$action) )
		return v;

	local d = distrust_of(t);

	if ( d$code != "" )
		{
		v$recheck = earlier(recheck, d$until);
		return decline(v, d$code, d$reason);
		}

	v$watched = v$watched || watched;
	v$until = earlier(v$until, withheld_from);
	return yield_to_connections(v, of_other_scope);
	}

# Judges a transfer that the sensors have seen. *prior* describes its live shunt, if it has one.
function judge(t: Transfer, prior: PriorGrant &default=PriorGrant()): Verdict
	{
	return judge_by_trust(t, t, prior);
	}

# Judges a transfer that a transfer node reports. *seen* is what the sensors know without the report.
function judge_reported(t: Transfer, seen: Transfer, prior: PriorGrant): Verdict
	{
	local unreported = copy(seen);

	# Without a trigger, a policy that withholds from every transfer would miss this one.
	add unreported$triggers[DTN];
	return judge_by_trust(t, unreported, prior);
	}

# Returns the verdict on transfers that share their connections, which is the first of the most
# cautious ones.
function combine(verdicts: vector of Verdict): Verdict
	{
	local decisive = verdicts[0];

	for ( _, v in verdicts )
		if ( caution(v) > caution(decisive) )
			decisive = v;

	local result = copy(decisive);

	for ( _, v in verdicts )
		{
		result$recheck = earlier(result$recheck, v$recheck);

		if ( grants(result$action) )
			{
			result$until = earlier(result$until, v$until);
			result$watched = result$watched || v$watched;
			}
		}

	return result;
	}

function row_for_verdict(v: Verdict): Info
	{
	local row = row_for(v$transfer);

	if ( v?$policy )
		row$policy = v$policy;

	if ( v$code != "" )
		row$code = v$code;

	if ( v?$policy && SCITAG in v$transfer$triggers && v$transfer$control == "" &&
	     SCITAG in triggers_of(policies[v$policy]) )
		row$trigger = word(SCITAG);

	if ( v$action == BLOCK )
		delete row$vlan;

	return row;
	}

function write_declined(v: Verdict)
	{
	write_row(row_for_verdict(v), "declined", v$reason);
	}
