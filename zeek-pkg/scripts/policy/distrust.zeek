##! Keeps bypasses and whitelists from hosts that Zeek's intelligence framework names, or that
##! the site's scripts distrust. The manager has this state, and judge.zeek asks it last.

@load base/frameworks/intel
@load ../reports
@load ./scope

module Intel;

# The framework has no public lookup. Intel::seen would log a hit, and answers only by an event.
function Spillway::intel_items(seen: Seen): set[Item]
	{
	return have_full_data && find(seen) ? get_items(seen) : set();
	}

module Spillway;

export {
	## Whether Zeek's intelligence framework ends and refuses bypasses and whitelists.
	option use_intel = T;

	## How long a distrust lasts, unless the site gives its own time.
	option distrust_time = 1day;

	## The most hosts and pairs of hosts that are distrusted at one time. If there are
	## more, every host is distrusted.
	const max_distrusted = 100000 &redef;

	## Ends the host's bypasses and whitelists, and refuses new ones for the time *span*.
	## The log shows *reason*. A *span* of 0sec lifts the distrust. Any node may call this.
	global distrust: function(host: addr, reason: string, span: interval &default=distrust_time);
}

type Distrust: record {
	code: string;
	reason: string;
	until: time;
	# The indicator that was hit, in lower case.
	indicator: string &default="";
};

# This has the lower address first. A single host stands in both places.
global distrusted: table[addr, addr] of Distrust;
global overflow = Distrust($code="limit", $reason="more hosts are distrusted than Spillway::max_distrusted",
                           $until=double_to_time(0));
global sweeping_distrusts = F;

event sweep_distrusts()
	{
	for ( [a, b], d in copy(distrusted) )
		if ( d$until <= network_time() )
			delete distrusted[a, b];

	sweeping_distrusts = |distrusted| > 0 && ! zeek_is_terminating();

	if ( sweeping_distrusts )
		schedule 10min { sweep_distrusts() };
	}

function add_distrust(a: addr, b: addr, d: Distrust)
	{
	local known = [a, b] in distrusted && distrusted[a, b]$until > network_time();

	if ( known && distrusted[a, b]$until >= d$until )
		return;

	if ( [a, b] in distrusted || |distrusted| < max_distrusted )
		distrusted[a, b] = d;
	else if ( overflow$until < d$until )
		overflow$until = d$until;

	if ( ! sweeping_distrusts )
		schedule 10min { sweep_distrusts() };

	sweeping_distrusts = T;

	if ( ! known )
		hook policy_changed();
	}

function distrust_here(host: addr, reason: string, span: interval)
	{
	if ( span > 0sec )
		add_distrust(host, host, Distrust($code="distrusted", $until=network_time() + span,
		                                  $reason=fmt("the site distrusts %s: %s", host, reason)));
	else
		{
		delete distrusted[host, host];
		hook policy_changed();
		}
	}

event host_distrusted(host: addr, reason: string, span: interval)
	{
	distrust_here(host, reason, span);
	}

function distrust(host: addr, reason: string, span: interval)
	{
	if ( is_manager() )
		distrust_here(host, reason, span);
	else
		send_host_distrusted(host, reason, span);
	}

# Returns the reason to log for these items, or "" if there are none or one is whitelisted.
function describe_items(items: set[Intel::Item], what: string): string
	{
	local found: vector of string;

	for ( item in items )
		{
		# frameworks/intel/whitelist adds this field.
		local meta = record_fields(item$meta);

		if ( "whitelist" in meta && meta["whitelist"]?$value && meta["whitelist"]$value as bool )
			return "";

		found += fmt("%s (%s)", item$indicator, item$meta$source);
		}

	sort(found, strcmp);
	return |found| == 0 ? "" : fmt("intel: %s matches the indicator %s", what, join_string_vec(found[:5], ", "));
	}

function intel_on_host(host: addr): string
	{
	local items = intel_items(Intel::Seen($host=host, $where=Intel::IN_ANYWHERE));
	return |items| == 0 ? "" : describe_items(items, cat(host));
	}

function intel_on_name(name: string, kind: Intel::Type, what: string): string
	{
	return describe_items(intel_items(Intel::Seen($indicator=name, $indicator_type=kind, $where=Intel::IN_ANYWHERE)), what);
	}

function intel_on(t: Transfer): string
	{
	for ( _, reason in vector(intel_on_host(t$orig_h), intel_on_host(t$resp_h),
	                          t$tls?$server_name ? intel_on_name(t$tls$server_name, Intel::DOMAIN, "the server name") : "",
	                          t?$user ? intel_on_name(t$user, Intel::USER_NAME, "the user") : "") )
		if ( reason != "" )
			return reason;

	return "";
	}

# Returns the reason why the transfer is not to be trusted. Its code is "" if there is none.
function distrust_of(t: Transfer): Distrust
	{
	local reason = use_intel ? intel_on(t) : "";

	if ( reason != "" || ( |distrusted| == 0 && overflow$until <= network_time() ) )
		return Distrust($code=reason == "" ? "" : "intel", $reason=reason, $until=Spillway::Windows::never);

	local low = t$orig_h < t$resp_h ? t$orig_h : t$resp_h;
	local high = low == t$orig_h ? t$resp_h : t$orig_h;

	for ( _, ends in vector(vector(low, low), vector(high, high), vector(low, high)) )
		if ( [ends[0], ends[1]] in distrusted )
			{
			local d = distrusted[ends[0], ends[1]];

			if ( d$until > network_time() && ( use_intel || d$code != "intel" ) )
				return d;
			}

	return overflow$until > network_time() ? overflow : Distrust($code="", $reason="", $until=network_time());
	}

# A hit on something inside a connection, such as a certificate or a file, counts against that pair
# of hosts. If it counted against each, one peer could end all of a transfer node's bypasses.
hook Intel::extend_match(info: Intel::Info, s: Intel::Seen, items: set[Intel::Item]) &priority=-100
	{
	if ( ! info?$id || ! is_in_scope(info$id) || ( s?$host && s$host in set(info$id$orig_h, info$id$resp_h) ) )
		return;

	local low = info$id$orig_h < info$id$resp_h ? info$id$orig_h : info$id$resp_h;
	local high = low == info$id$orig_h ? info$id$resp_h : info$id$orig_h;
	local reason = describe_items(items, fmt("a connection between %s and %s", low, high));

	for ( item in items )
		if ( reason != "" )
			add_distrust(low, high, Distrust($code="intel", $reason=reason, $indicator=to_lower(item$indicator),
			                                 $until=network_time() + distrust_time));
	}

hook Intel::indicator_inserted(indicator: string, indicator_type: Intel::Type) &group="spillway-intel"
	{
	hook policy_changed();
	}

hook Intel::indicator_removed(indicator: string, indicator_type: Intel::Type) &group="spillway-intel"
	{
	local lifted: vector of vector of addr;

	for ( [a, b], d in distrusted )
		if ( d$indicator == indicator )
			lifted += vector(a, b);

	for ( _, ends in lifted )
		delete distrusted[ends[0], ends[1]];

	hook policy_changed();
	}

event zeek_init() &priority=20
	{
	if ( ! is_manager() )
		disable_event_group("spillway-intel");

	Option::set_change_handler("Spillway::use_intel", note_option_change);
	}
