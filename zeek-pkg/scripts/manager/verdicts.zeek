##! Join what a control channel says with what its connections show, and have
##! the result judged.

@load ./state

module Spillway;

# Changes whenever the same facts may earn another verdict.
global epoch = 0;

function overrule(v: Verdict, reason: string): Verdict
	{
	local result = Verdict($transfer=v$transfer, $reason=reason, $recheck=v$recheck);

	if ( v?$policy )
		result$policy = v$policy;

	return result;
	}

function transfer_of(s: Sighting): Transfer
	{
	local t = Transfer($uid=s$uid, $orig_h=s$id$orig_h, $orig_p=s$id$orig_p, $resp_h=s$id$resp_h,
	                   $resp_p=s$id$resp_p, $triggers=s$triggers, $tls=s$tls, $size=s$size);

	if ( s?$sender )
		t$sender = s$sender;

	return t;
	}

# Why a reporter has no say in these connections; or "".
function hearsay(connections: Transfer, channel: Channel): string
	{
	if ( channel?$barred )
		return channel$barred;

	local own = channel$passive ? connections$resp_h : connections$orig_h;
	return own in channel$source$hosts ? "" : fmt("the reporter does not speak for %s", own);
	}

# What the sensors see may still earn a shunt, unless a report could have withheld it.
function judge_without_reporter(t: Transfer, seen: Transfer, held: Held, why: string): Verdict
	{
	local v = judge(seen, held);
	local untold = copy(seen);
	add untold$triggers[DTN];
	local doubt = judge(untold, held);
	v$transfer = t;
	v$recheck = earlier(v$recheck, doubt$recheck);

	if ( v$action == BLOCK || ( grants(v$action) && caution(doubt) == caution(v) && ! doubt$watched ) )
		return v;

	return overrule(v, why);
	}

function judge_command(connections: Transfer, o: Offer, i: count, held: Held): Verdict
	{
	local channel = o$channel;
	local t = copy(connections);
	add t$triggers[channel?$source ? DTN : FTP];
	t$control = channel$uid;
	t$size = channel$size > t$size ? channel$size : t$size;
	t$tls$absent = t$tls$absent || ( ! channel$secured && ! t$tls?$server_name );

	if ( channel?$user )
		t$user = channel$user;

	if ( i < |channel$commands| )
		{
		local c = channel$commands[i];
		t$serial = c$serial;
		t$listing = c$listing;
		t$path = c$path;
		t$sender = c$download == channel$passive ? t$resp_h : t$orig_h;
		}

	local v: Verdict;

	if ( ! channel?$source )
		v = judge(t, held);
	else if ( hearsay(connections, channel) == "" )
		{
		if ( channel$source$subject != "" )
			t$tls$subjects = t$tls?$subjects ? t$tls$subjects | set(channel$source$subject) :
			    set(channel$source$subject);

		v = judge_reported(t, connections, held);
		}
	else
		return judge_without_reporter(t, connections, held, hearsay(connections, channel));

	if ( v$watched )
		v$watch = Spillway::Bridge::Watch($client=channel$client, $server=channel$server, $since=o$since,
		                                  $feed=channel?$source ? channel$source$feed : "");

	if ( v$action == BLOCK && t$listing )
		return overrule(v, "a listing is never blocked");

	return v$action != BLOCK && channel?$barred ? overrule(v, channel$barred) : v;
	}

# Addresses inside an encapsulation need not be those of the hosts that the switch would shunt.
function heed_control_framing(v: Verdict, channel: Channel): Verdict
	{
	return rules_out(channel$framing, v$action) ?
	    overrule(v, "its control channel is inside " + channel$framing$encapsulation) : v;
	}

# A verdict for each transfer of these channels, as it would go over `connections`.
# A channel that has had no command yet gets one too.
function judge_offers(connections: Transfer, offers: vector of Offer, target: Target, held: Held): vector of Verdict
	{
	local verdicts: vector of Verdict;
	local known = target$verdicts;
	target$verdicts = table();

	for ( _, o in offers )
		{
		local channel = o$channel;
		local shared = cat(epoch, connections, held, channel$id, channel$size, channel$secured,
		                   channel?$user, channel?$barred);
		local i = 0;

		while ( i == 0 || i < |channel$commands| )
			{
			local facts = shared;

			if ( |channel$commands| > 0 )
				facts += cat(channel$commands[i]$serial, channel$commands[i]$path);

			local fresh = facts in known && network_time() < known[facts]$recheck;
			target$verdicts[facts] = fresh ? known[facts] : judge_command(connections, o, i, held);
			verdicts += heed_control_framing(target$verdicts[facts], channel);
			++i;
			}
		}

	return verdicts;
	}

function judge_flow(f: Flow, offers: vector of Offer, held: Held): vector of Verdict
	{
	local t = transfer_of(f$sighting);

	if ( f$sighting$control )
		return vector(Verdict($transfer=t, $reason="a control channel is never shunted"));

	local verdicts = |offers| > 0 ? judge_offers(t, offers, f$target, held) :
	    vector(|t$triggers| > 0 ? judge(t, held) : Verdict($transfer=t, $reason="it is no transfer"));

	for ( i, v in verdicts )
		if ( rules_out(f$sighting$framing, v$action) )
			verdicts[i] = overrule(v, unmatchable(f$sighting$framing));

	return verdicts;
	}

# A listing may keep a shunt, but never earns one.
function only_lists(verdicts: vector of Verdict): bool
	{
	for ( _, v in verdicts )
		if ( ! v$transfer$listing )
			return F;

	return T;
	}
