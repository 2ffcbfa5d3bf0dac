##! Joins what a control channel says with what its connections show, and passes each
##! resulting Transfer to the policies.

@load ./state

module Spillway;

# This number is part of every cached verdict's key. It grows whenever the same facts may get a
# different verdict.
global verdict_generation = 0;

function transfer_of(s: ConnectionReport): Transfer
	{
	local t = Transfer($uid=s$uid, $orig_h=s$id$orig_h, $orig_p=s$id$orig_p, $resp_h=s$id$resp_h,
	                   $resp_p=s$id$resp_p, $triggers=s$triggers, $tls=s$tls, $size=s$size);

	if ( s?$sender )
		t$sender = s$sender;

	if ( s$framing?$vlan )
		t$vlan = s$framing$vlan;

	if ( s?$tag )
		t$tag = s$tag;

	return t;
	}

function joins_same_hosts(channel: ChannelReport, t: Transfer): bool
	{
	return set(channel$client, channel$server) == set(t$orig_h, t$resp_h);
	}

# Returns T if the control channel's server is the host that accepts these connections.
function server_accepts(connections: Transfer, channel: ChannelReport): bool
	{
	return channel?$sockets ?
	    [connections$resp_h, connections$resp_p, connections$orig_h, connections$orig_p] in channel$sockets : channel$passive;
	}

# Returns the reason why the reporter's facts do not count for these connections, or "" if they
# do.
function reporter_mismatch(connections: Transfer, channel: ChannelReport): string
	{
	if ( channel?$ineligible )
		return channel$ineligible;

	local own = server_accepts(connections, channel) ? connections$resp_h : connections$orig_h;
	return own in channel$source$hosts ? "" : fmt("the reporter does not speak for %s", own);
	}

# Judges a transfer whose report does not count. What the sensors see may still get a shunt,
# unless a valid report could have withheld it.
function judge_without_reporter(t: Transfer, seen: Transfer, prior: PriorGrant, why: string): Verdict
	{
	local v = judge(seen, prior);
	local with_trigger = copy(seen);
	add with_trigger$triggers[DTN];
	local if_reported = judge(with_trigger, prior);
	v$transfer = t;
	v$recheck = earlier(v$recheck, if_reported$recheck);

	if ( v$action == BLOCK || ( grants(v$action) && caution(if_reported) == caution(v) && ! if_reported$watched ) )
		return v;

	return decline(v, "reporter", why);
	}

# Judges the channel's command number *i*, or the channel alone if it has no command yet.
function judge_command(connections: Transfer, ch: DataChannel, i: count, prior: PriorGrant): Verdict
	{
	local channel = ch$report;
	local t = copy(connections);
	add t$triggers[channel?$source ? DTN : FTP];
	t$control = channel$uid;
	t$size = channel$size > t$size ? channel$size : t$size;
	t$tls$absent = t$tls$absent || ( ! channel$secured && ! t$tls?$server_name );

	if ( channel?$user )
		t$user = channel$user;

	# On another VLAN the same addresses may be other hosts, which Zeek does not tell apart. So
	# a control channel approves transfers between its own two hosts on its own VLAN only.
	if ( channel$framing?$vlan && joins_same_hosts(channel, t) )
		t$vlan = channel$framing$vlan;

	if ( i < |channel$commands| )
		{
		local c = channel$commands[i];
		t$serial = c$serial;
		t$listing = c$listing;
		t$path = c$path;

		if ( c?$download )
			t$sender = c$download == server_accepts(connections, channel) ? t$resp_h : t$orig_h;
		}

	local v: Verdict;

	if ( ! channel?$source )
		v = judge(t, prior);
	else if ( reporter_mismatch(connections, channel) == "" )
		{
		if ( channel$source$subject != "" )
			t$tls$subjects = t$tls?$subjects ? t$tls$subjects | set(channel$source$subject) :
			    set(channel$source$subject);

		v = judge_reported(t, connections, prior);
		}
	else
		return judge_without_reporter(t, connections, prior, reporter_mismatch(connections, channel));

	if ( v$watched )
		v$watch = Watch($client=channel$client, $server=channel$server, $since=ch$since,
		                $feed=channel?$source ? channel$source$feed : "");

	# So much data is no listing, and needs a row.
	if ( t$listing && channel?$sockets && THRESHOLD in t$triggers && prior$policy == "" )
		{
		t$listing = F;
		return decline(v, "reporter", "the server has no local file open for it");
		}

	if ( v$action == BLOCK && t$listing )
		return decline(v, "listing", "a listing is never blocked");

	return v$action != BLOCK && channel?$ineligible ? decline(v, "control_channel", channel$ineligible) : v;
	}

# Declines if the control channel is encapsulated. The addresses inside an encapsulation need not
# be those of the hosts that the switch would shunt.
function apply_control_framing(v: Verdict, channel: ChannelReport): Verdict
	{
	return rules_out(channel$framing, v$action) ?
	    decline(v, "encapsulation", "its control channel is inside " + channel$framing$encapsulation) : v;
	}

# Returns a verdict for each transfer that these channels would send over *connections*. A channel
# that has had no command yet gets one verdict too.
function judge_channels(connections: Transfer, channels: vector of DataChannel, target: Target,
                        prior: PriorGrant): vector of Verdict
	{
	local verdicts: vector of Verdict;
	local known = target$verdicts;
	target$verdicts = table();

	for ( _, ch in channels )
		{
		local channel = ch$report;
		# The cache key must have every fact that judge_command reads and that can change.
		local shared = cat(verdict_generation, connections, prior, channel$id, channel$size, channel$secured,
		                   channel?$user, channel?$ineligible, channel$framing);
		local i = 0;

		while ( i == 0 || i < |channel$commands| )
			{
			local facts = shared;

			if ( |channel$commands| > 0 )
				facts += cat(channel$commands[i]$serial, channel$commands[i]$path, channel$commands[i]$listing,
				             channel$commands[i]?$download);

			local fresh = facts in known && network_time() < known[facts]$recheck;
			target$verdicts[facts] = fresh ? known[facts] : judge_command(connections, ch, i, prior);
			target$verdicts[facts]$channel = channel$id;
			target$verdicts[facts]$finished = |channel$commands| > 0 && channel$commands[i]?$finished;
			verdicts += apply_control_framing(target$verdicts[facts], channel);
			++i;
			}
		}

	return verdicts;
	}

# Returns the verdicts on a connection: one for each transfer of its channels, or a single one if
# it has no channel.
function judge_flow(f: Flow, channels: vector of DataChannel, prior: PriorGrant): vector of Verdict
	{
	local t = transfer_of(f$report);

	if ( f$report$control )
		return vector(Verdict($transfer=t, $code="control_channel", $reason="a control channel is never shunted"));

	local verdicts = |channels| > 0 ? judge_channels(t, channels, f$target, prior) :
	    vector(|t$triggers| > 0 ? judge(t, prior) : Verdict($transfer=t, $code="triggers", $reason="it is no transfer"));

	for ( i, v in verdicts )
		if ( rules_out(f$report$framing, v$action) )
			verdicts[i] = decline(v, "encapsulation", unmatchable(f$report$framing));

	return verdicts;
	}

# Returns T if all the transfers are listings. A listing may keep a shunt, but never gets a new
# one.
function only_lists(verdicts: vector of Verdict): bool
	{
	for ( _, v in verdicts )
		if ( ! v$transfer$listing )
			return F;

	return T;
	}
