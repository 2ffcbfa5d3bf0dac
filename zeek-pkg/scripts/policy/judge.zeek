##! The one function that judges a transfer by all policies. The most cautious
##! action wins, so their order does not matter.

@load ../log
@load ./conditions
@load ./windows

module Spillway;

type Verdict: record {
	transfer: Transfer;
	# INSPECT stands for the default path, whether a policy asks for it or none applies.
	action: Action &default=INSPECT;
	policy: string &optional;
	# Why there is no shunt.
	reason: string &default="";
	# A fact that may still turn up could change the verdict.
	waiting: bool &default=F;
	mirror: bool &default=F;
	# It rests on a control channel that must go on being read.
	watched: bool &default=F;
	# When a shunt must end.
	until: time &default=Spillway::Windows::never;
	# When the passing of time alone may change the verdict.
	recheck: time &default=Spillway::Windows::never;
};

# What a shunt that is in place was granted, which matters during a grace.
type Held: record {
	policy: string &default="";
	until: time &default=double_to_time(0);
};

# Whether a policy is in force. That holds from `since` until just before `changes`.
type Timing: record {
	open: bool;
	since: time;
	changes: time;
	expiry: time;
};

global timings: table[string] of Timing;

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

# Of two policies that both apply, whether the first decides.
function prevails(a: Verdict, b: Verdict): bool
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

# What a policy says whose conditions hold, or may hold if it withholds.
function verdict_of(name: string, p: Policy, t: Transfer, f: Fit, until: time): Verdict
	{
	local v = Verdict($transfer=t, $policy=name, $until=until);

	if ( f$answer == YES && p$action != INSPECT )
		{
		v$action = p$action;
		v$mirror = p$mirror;
		v$watched = grants(p$action) && reads_control_channel(p, t);
		}
	else if ( f$answer == YES )
		v$reason = "the policy keeps it under inspection";
	else
		{
		v$reason = fmt("the policy may apply (%s)", f$reason);
		v$waiting = f$waiting;
		}

	return v;
	}

# `unreported` is the transfer as it is known to a policy that trusts no reporter.
function judge_views(t: Transfer, unreported: Transfer, held: Held): Verdict
	{
	local now = network_time();
	local applying: vector of Verdict;
	local nearest = Fit($answer=NO, $reason="there is no policy");
	local nearest_name = "";
	local recheck = Spillway::Windows::never;
	local withheld_from = Spillway::Windows::never;
	local watched = F;

	for ( name, p in policies )
		{
		local f = fit(p, trusts_reports(p) ? t : unreported);
		local withholds = ! grants(p$action);

		if ( f$answer != NO && name in disabled_policies )
			f = Fit($answer=NO, $reason="the policy is switched off", $nearness=f$nearness);
		else if ( f$answer != NO )
			{
			local timing = timing_of(name, p);
			local graced = ! timing$open && held$policy == name && now < held$until;
			local until = graced ? held$until : earlier(timing$expiry, timing$changes + p$grace);
			recheck = earlier(recheck, graced ? earlier(until, timing$changes) : timing$changes);

			if ( ! timing$open && ! graced )
				{
				if ( withholds && timing$changes < timing$expiry )
					withheld_from = earlier(withheld_from, timing$changes);

				f = Fit($answer=NO, $nearness=f$nearness,
				        $reason=now < timing$expiry ? "windows: closed" : "expires: the day has passed");
				}
			else if ( f$answer == YES && ! withholds && ! hook approve(t, name) )
				f = Fit($answer=NO, $reason="the site's hook vetoed it", $nearness=f$nearness);
			else if ( f$answer == YES || withholds )
				applying += verdict_of(name, p, t, f, until);
			}

		# The next file on the channel may be one that this policy withholds.
		if ( withholds && f$nearness > 1 && name !in disabled_policies && reads_control_channel(p, t) )
			watched = T;

		if ( ! withholds && ( nearest_name == "" || is_nearer(f, nearest) ||
		                      ( ! is_nearer(nearest, f) && name < nearest_name ) ) )
			{
			nearest = f;
			nearest_name = name;
			}
		}

	local v = Verdict($transfer=t, $reason=nearest$reason, $waiting=nearest$waiting);

	if ( nearest_name != "" )
		v$policy = nearest_name;
	else if ( |policies| > 0 )
		v$reason = "no policy grants a shunt";

	for ( i, candidate in applying )
		if ( i == 0 || prevails(candidate, v) )
			v = candidate;

	v$recheck = recheck;

	if ( grants(v$action) )
		{
		v$watched = v$watched || watched;
		v$until = earlier(v$until, withheld_from);
		}

	return v;
	}

function judge(t: Transfer, held: Held &default=Held()): Verdict
	{
	return judge_views(t, t, held);
	}

# Judge what a transfer node reports. `seen` is what the sensors know without it.
function judge_reported(t: Transfer, seen: Transfer, held: Held): Verdict
	{
	local unreported = copy(seen);

	# So that a policy which withholds from any transfer withholds from this one.
	add unreported$triggers[DTN];
	return judge_views(t, unreported, held);
	}

# The verdict on transfers that share connections: the first of the most cautious.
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

	return row;
	}

function write_declined(v: Verdict)
	{
	write_row(row_for_verdict(v), "declined", v$reason);
	}
