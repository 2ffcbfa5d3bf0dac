##! Turn a verdict into a step in a shunt's life. A target is what one shunt
##! would cover: one connection, or all from one host to an announced port.

@load ../detectors/connections
@load ../policy/judge
@load ./lifecycle

module Spillway;

redef record Verdict += {
	# Set if it is watched.
	watch: Spillway::Bridge::Watch &optional;
};

type Target: record {
	# Its latest shunt, which may have ended.
	shunt: Shunt &optional;
	held: Held &default=Held();
	# What that shunt was asked for on. If the controller ends or refuses it,
	# Zeek asks again only on other grounds.
	grounds: string &default="";
	# The files under way that the log shows on it.
	logged: set[string] &default=set();
	# The last review's verdicts, by their facts. Pipelining would otherwise have
	# every queued file judged again, for every stream, at each reply.
	verdicts: table[string] of Verdict &default=table();
};

function has_shunt(target: Target): bool
	{
	return target?$shunt && is_live(target$shunt);
	}

function held_by(target: Target): Held
	{
	return has_shunt(target) ? target$held : Held();
	}

function deadline_for(v: Verdict, since: time): time
	{
	return earlier(v$until, since + ( v$action == BLOCK ? block_lifetime : max_lifetime ));
	}

function same_hosts(a: Spillway::Bridge::Watch, b: Spillway::Bridge::Watch): bool
	{
	return a$client == b$client && a$server == b$server && a$feed == b$feed;
	}

# A shunt can name one control channel. If both legs of a third-party transfer
# are in sight, that is the local server's, whose files the policy is about.
function watch_among(verdicts: vector of Verdict): Spillway::Bridge::Watch
	{
	local chosen: vector of Spillway::Bridge::Watch;

	for ( _, v in verdicts )
		{
		if ( ! v?$watch )
			next;

		if ( |chosen| == 0 || ( v$watch$server in local_hosts && chosen[0]$server !in local_hosts ) ||
		     ( same_hosts(v$watch, chosen[0]) && v$watch$since < chosen[0]$since ) )
			chosen[0] = v$watch;
		}

	return chosen[0];
	}

function request_for(v: Verdict, verdicts: vector of Verdict): Spillway::Bridge::Request
	{
	local t = v$transfer;
	local r = Spillway::Bridge::Request($action=v$action, $mirror=v$mirror,
	                          $policy=v$policy, $note=policies[v$policy]$note,
	                          $idle_timeout=grants(v$action) ? idle_timeout : 0sec,
	                          $user=t?$user ? t$user : "", $path=t?$path ? t$path$literal : "",
	                          $match=Spillway::Bridge::Match($proto=get_port_transport_proto(t$resp_p),
	                                               $orig_h=t$orig_h, $resp_h=t$resp_h, $resp_p=t$resp_p));

	if ( t?$orig_p )
		r$match$orig_p = t$orig_p;

	if ( v$watched )
		r$watch = watch_among(verdicts);

	return r;
	}

function serves(s: Shunt, v: Verdict, verdicts: vector of Verdict): bool
	{
	return s$request$action == v$action && s$request$mirror == v$mirror &&
	    ( ! v$watched || ( s$request?$watch && same_hosts(s$request$watch, watch_among(verdicts)) ) );
	}

# Whether the controller has refused this very shunt, and would do so again.
function is_futile(target: Target, v: Verdict, verdicts: vector of Verdict): bool
	{
	return target?$shunt && target$shunt$futile && target$shunt$request$policy == v$policy &&
	    serves(target$shunt, v, verdicts);
	}

function file_id(t: Transfer): string
	{
	return fmt("%s %d", t$control, t$serial);
	}

# Log each file that has joined the shunt since the last review.
function log_kept(target: Target, verdicts: vector of Verdict)
	{
	local logged: set[string];

	for ( _, v in verdicts )
		{
		local id = file_id(v$transfer);
		add logged[id];

		if ( id in target$logged || v$transfer$serial == 0 || v$transfer$listing )
			next;

		local row = row_for_verdict(v);
		row$shunt_id = target$shunt$id;
		row$action = target$shunt$about$action;
		write_row(row, "kept");
		}

	target$logged = logged;
	}

# Keep a shunt under the verdict's policy. The controller has to know which, or
# a hold of that policy would miss it.
function go_on(s: Shunt, v: Verdict)
	{
	local deadline = deadline_for(v, s$requested);
	local same_policy = s$request$policy == v$policy;
	s$request$policy = v$policy;

	if ( deadline != s$deadline )
		move_deadline(s, deadline);
	else if ( ! same_policy )
		tell(s, T);
	}

# Give the target the shunt that `v` calls for. `verdicts` are those on each of its files.
function grant(target: Target, v: Verdict, verdicts: vector of Verdict)
	{
	local grounds = cat_sep(" ", "", v$action, v$mirror, v$policy, v$until, file_id(verdicts[-1]$transfer));

	if ( has_shunt(target) && serves(target$shunt, v, verdicts) )
		go_on(target$shunt, v);
	else if ( has_shunt(target) && target$shunt$request$action == BLOCK )
		return;
	else if ( is_futile(target, v, verdicts) )
		return;
	else if ( has_shunt(target) || grounds != target$grounds || target$shunt$lapsed )
		{
		# The new one first, so that no packet falls between the two.
		local fresh = request_shunt(request_for(v, verdicts), deadline_for(v, network_time()), row_for_verdict(v));

		if ( has_shunt(target) )
			revoke(target$shunt, fmt("a %s takes its place", word(v$action)), row_for_verdict(v));

		target$shunt = fresh;
		target$logged = set(file_id(v$transfer));
		}

	target$grounds = grounds;

	if ( ! has_shunt(target) )
		return;

	target$held = Held($policy=v$policy, $until=v$until);

	if ( grants(v$action) )
		log_kept(target, verdicts);
	}

# Take away the target's bypass or whitelist, and say if it had one. A block runs its course.
function withdraw(target: Target, v: Verdict): bool
	{
	if ( ! has_shunt(target) )
		target$grounds = "";

	if ( ! has_shunt(target) || target$shunt$request$action == BLOCK )
		return F;

	revoke(target$shunt, v$reason, row_for_verdict(v));
	target$grounds = "";
	return T;
	}

function retire(target: Target, reason: string)
	{
	if ( has_shunt(target) && target$shunt$request$action != BLOCK )
		release(target$shunt, reason);
	}
