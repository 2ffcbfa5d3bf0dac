##! Applies a verdict to a target, by requesting, keeping or revoking its shunt. A target is
##! the traffic that one shunt would cover: one connection, or all connections from one host
##! to an announced port or to a service.

@load ../lifecycle/adoption
@load ../lifecycle/retries
@load ../policy/judge
@load ../policy/scope

module Spillway;

redef record Verdict += {
	# The control channel that the verdict depends on, if it is watched.
	watch: Watch &optional;
	# The server has given its final reply for the file.
	finished: bool &default=F;
};

redef record Shunt += {
	# The transfer as the policy saw it when it last called for this shunt.
	basis: Transfer &optional;
};

type Target: record {
	# The target's latest shunt, which may have ended.
	shunt: Shunt &optional;
	prior: PriorGrant &default=PriorGrant();
	# The verdict and the file for which that shunt was requested. If the controller ends or
	# refuses the shunt, Zeek asks again only when these have changed.
	request_key: string &default="";
	# The files of the target's channels that the log already shows on the shunt.
	logged: set[string] &default=set();
	# A cache of the last review's verdicts, by their facts. Without it, each reply in a
	# pipelined session would have every queued file judged again for every stream.
	verdicts: table[string] of Verdict &default=table();
};

function has_shunt(target: Target): bool
	{
	return target?$shunt && is_live(target$shunt);
	}

function prior_grant_of(target: Target): PriorGrant
	{
	return has_shunt(target) ? target$prior : PriorGrant();
	}

function deadline_for(v: Verdict, since: time): time
	{
	return earlier(v$until, since + ( v$action == BLOCK ? block_lifetime : max_lifetime ));
	}

function same_hosts(a: Watch, b: Watch): bool
	{
	return a$client == b$client && a$server == b$server && a$feed == b$feed;
	}

# Chooses the one control channel that a shunt can name. If Zeek sees both control channels of a
# third-party transfer, this is the local server's, because the policy is about that server's
# files.
function watch_among(verdicts: vector of Verdict): Watch
	{
	local chosen: vector of Watch;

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

function request_for(v: Verdict, verdicts: vector of Verdict): ShuntRequest
	{
	local t = v$transfer;
	local r = ShuntRequest($action=v$action, $mirror=v$mirror, $service=t$service,
	                       $facts=v$watched ? "" : encode_facts(v$basis, v$policy, v$action),
	                       $policy=v$policy, $note=policies[v$policy]$note,
	                       $idle_timeout=grants(v$action) ? idle_timeout : 0sec,
	                       $user=t?$user ? t$user : "", $path=t?$path ? t$path$literal : "",
	                       $match=Match($proto=get_port_transport_proto(t$resp_p),
	                                    $orig_h=t$orig_h, $resp_h=t$resp_h, $resp_p=t$resp_p));

	if ( t?$orig_p )
		r$match$orig_p = t$orig_p;

	# A block covers every VLAN, so that its target cannot escape by another.
	if ( t?$vlan && v$action != BLOCK )
		r$match$vlan = t$vlan;

	if ( v$watched )
		r$watch = watch_among(verdicts);

	return r;
	}

# Returns T if the shunt already does what the verdict asks for.
function satisfies(s: Shunt, v: Verdict, verdicts: vector of Verdict): bool
	{
	local m = s$request$match;

	return s$request$action == v$action && s$request$mirror == v$mirror &&
	    ( ! m?$vlan || ( v$transfer?$vlan && v$transfer$vlan == m$vlan ) ) &&
	    ( ! v$watched || ( s$request?$watch && same_hosts(s$request$watch, watch_among(verdicts)) ) );
	}

# Returns T if the controller has refused the same shunt, and would do so again.
function would_be_refused(target: Target, v: Verdict, verdicts: vector of Verdict): bool
	{
	return target?$shunt && target$shunt$lasting_refusal && target$shunt$request$policy == v$policy &&
	    ! may_retry(target$shunt) && satisfies(target$shunt, v, verdicts);
	}

function file_id(t: Transfer): string
	{
	return fmt("%s %d", t$control, t$serial);
	}

# Logs a kept row for each file that has joined the shunt since the last review.
function log_kept(target: Target, verdicts: vector of Verdict)
	{
	local logged: set[string];

	for ( _, v in verdicts )
		{
		local id = file_id(v$transfer);
		add logged[id];

		# A file that is over may be among the verdicts again, once a newer channel on its
		# port has closed.
		if ( id in target$logged || v$transfer$serial == 0 || v$transfer$listing || v$finished )
			next;

		local row = row_for_verdict(v);
		row$shunt_id = target$shunt$id;
		row$action = target$shunt$about$action;
		write_row(row, "kept");
		}

	target$logged = logged;
	}

# Keeps a shunt under the verdict's policy and deadline. The controller is told of a new policy,
# because a hold on that policy would otherwise miss the shunt, and of new facts for the next Zeek.
function keep_shunt(s: Shunt, v: Verdict)
	{
	local deadline = deadline_for(v, s$requested);
	local facts = s$request?$watch ? "" : encode_facts(v$basis, v$policy, v$action);
	local same_labels = s$request$policy == v$policy && s$request$facts == facts;
	s$request$policy = v$policy;
	s$request$facts = facts;

	if ( moves_deadline(s, deadline) )
		move_deadline(s, deadline);
	else if ( ! same_labels )
		send_state(s, T);
	}

# Gives the target the shunt that *v* calls for. *verdicts* are the verdicts on each of its files.
function grant_target(target: Target, v: Verdict, verdicts: vector of Verdict)
	{
	local request_key = cat_sep(" ", "", v$action, v$mirror, v$policy, v$until, file_id(verdicts[-1]$transfer));

	if ( has_shunt(target) && satisfies(target$shunt, v, verdicts) )
		keep_shunt(target$shunt, v);
	else if ( has_shunt(target) && target$shunt$request$action == BLOCK )
		return;
	else if ( would_be_refused(target, v, verdicts) )
		return;
	else if ( ! has_shunt(target) && request_key == target$request_key )
		{
		if ( may_retry(target$shunt) )
			target$shunt = repeat_request(target$shunt, request_for(v, verdicts), deadline_for(v, network_time()),
			                              row_for_verdict(v));
		}
	else
		{
		# The new shunt is requested before the old one is revoked, so that no packet
		# falls between the two.
		local fresh = request_shunt(request_for(v, verdicts), deadline_for(v, network_time()), row_for_verdict(v));

		if ( has_shunt(target) )
			revoke(target$shunt, fmt("a %s takes its place", word(v$action)),
			       row_for_verdict(decline(v, "replaced", "")));

		target$shunt = fresh;
		target$logged = set(file_id(v$transfer));
		}

	target$request_key = request_key;

	if ( ! has_shunt(target) )
		return;

	target$prior = PriorGrant($policy=v$policy, $until=v$until);
	target$shunt$basis = v$basis;

	if ( grants(v$action) && ! target$shunt?$repeats )
		log_kept(target, verdicts);
	}

# Revokes the target's bypass or whitelist, and returns T if it had one. A block stays until its
# deadline.
function revoke_target(target: Target, v: Verdict): bool
	{
	if ( ! has_shunt(target) )
		target$request_key = "";

	if ( ! has_shunt(target) || target$shunt$request$action == BLOCK )
		return F;

	revoke(target$shunt, v$reason, row_for_verdict(v));
	target$request_key = "";
	return T;
	}

# Ends the target's bypass or whitelist because it is no longer needed.
function release_target(target: Target, reason: string)
	{
	if ( has_shunt(target) && target$shunt$request$action != BLOCK )
		release(target$shunt, reason);
	}
