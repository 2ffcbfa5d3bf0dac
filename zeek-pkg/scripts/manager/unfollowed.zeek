##! Keeps judging the shunts whose connections no worker follows: those from before a restart,
##! and those of a worker that was lost.
##!
##! Such a shunt is judged by the facts that last justified it. Its control channel can no longer
##! be read, so it ends if a policy needs its path or its user.

@load ../lifecycle/adoption
@load ./review

module Spillway;

type Unfollowed: record {
	target: Target;
	transfer: Transfer;
	since: time;
};

redef record Shunt += {
	# The transfer of a shunt that no worker follows.
	unfollowed: Transfer &optional;
};

# These are indexed by the hosts and the port that they cover, and then by the shunt's id.
global unfollowed: table[addr, addr, port] of table[string] of Unfollowed;

const channel_lost = "Zeek can no longer follow its control channel";

function forget_unfollowed(s: Shunt)
	{
	local t = s$unfollowed;
	delete s$unfollowed;
	delete unfollowed[t$orig_h, t$resp_h, t$resp_p][s$id];

	if ( |unfollowed[t$orig_h, t$resp_h, t$resp_p]| == 0 )
		delete unfollowed[t$orig_h, t$resp_h, t$resp_p];
	}

hook shunt_updated(s: Shunt)
	{
	if ( s$ended && s?$unfollowed )
		forget_unfollowed(s);
	}

# Begins to judge a live bypass or whitelist without its connections.
function keep_unfollowed(s: Shunt, basis: Transfer): Unfollowed
	{
	local t = copy(basis);
	t$serial = 0;
	delete t$user;

	if ( FTP in t$triggers || DTN in t$triggers )
		t$path = Spillway::Paths::unknown(s$request$path, channel_lost);

	if ( [t$orig_h, t$resp_h, t$resp_p] !in unfollowed )
		unfollowed[t$orig_h, t$resp_h, t$resp_p] = table();

	s$unfollowed = t;
	return unfollowed[t$orig_h, t$resp_h, t$resp_p][s$id] = Unfollowed($transfer=t, $since=network_time(),
	    $target=Target($shunt=s, $prior=PriorGrant($policy=s$request$policy, $until=s$deadline)));
	}

function revoke_unfollowed(s: Shunt, v: Verdict)
	{
	local about = copy(s$about);

	if ( v?$policy )
		about$policy = v$policy;

	about$code = v$code;
	revoke(s, v$reason, about);
	}

function review_unfollowed(u: Unfollowed)
	{
	if ( ! has_shunt(u$target) )
		return;

	local s = u$target$shunt;
	local v = judge(u$transfer, u$target$prior);
	recheck_at(v$recheck);

	if ( |u$transfer$triggers| == 0 )
		v = decline(v, "restart", "it is from before Zeek started, and its facts were not kept");
	else if ( v$watched || v$code == "users_unknown" && FTP in u$transfer$triggers )
		v = decline(v, "control_channel", channel_lost);
	else if ( v$action == BLOCK && ! u$transfer?$orig_p )
		v = decline(v, "block", "the policy blocks it");

	if ( v$action == INSPECT )
		{
		revoke_unfollowed(s, v);
		return;
		}

	grant_target(u$target, v, vector(v));

	if ( u$target$shunt$id != s$id && has_shunt(u$target) && grants(v$action) )
		keep_unfollowed(u$target$shunt, u$transfer);

	u$target$shunt = s;
	}

function review_all_unfollowed()
	{
	local all: vector of Unfollowed;

	for ( _, covering in unfollowed )
		for ( _, u in covering )
			all += u;

	for ( _, u in all )
		review_unfollowed(u);
	}

# Lifts a policy's block once no policy would block its transfer. A block outlasts its connection,
# so no other review reaches it.
function review_block(s: Shunt)
	{
	for ( name, p in policies )
		if ( p$action == BLOCK && name !in disabled_policies && eval_policy(p, s$basis)$answer != NO )
			return;

	local disabled = s$request$policy in disabled_policies;
	local about = copy(s$about);
	about$code = disabled ? "disabled" : "no_policy";
	revoke(s, disabled ? "the policy is switched off" : "no policy blocks it any more", about);
	}

function review_blocks()
	{
	local blocks: vector of Shunt;

	for ( _, s in shunts )
		if ( s$request$action == BLOCK && s?$basis && is_live(s) )
			blocks += s;

	for ( _, s in blocks )
		review_block(s);
	}

hook shunt_adopted(s: Shunt, t: Transfer)
	{
	if ( s$request$action != BLOCK && ! t$service )
		review_unfollowed(keep_unfollowed(s, t));
	else if ( s$request$action == BLOCK && |t$triggers| > 0 )
		{
		s$basis = t;
		review_block(s);
		}

	if ( ! is_live(s) )
		return;

	s$about$policy = s$request$policy;
	write_row(s$about, "kept", "it is from before Zeek started, and the policy still calls for it");

	# The answer shows whether the shunt has ended since it was listed.
	if ( s$id !in unanswered )
		send_state(s, T);
	}

# An unfollowed shunt may cover a connection that a worker has now reported. If the connection is
# new, the shunt was not meant for it. If it is the shunt's own, it needs no declined row.
hook declining_flow(f: Flow, v: Verdict)
	{
	local id = f$report$id;
	local is_own = F;

	if ( [id$orig_h, id$resp_h, id$resp_p] !in unfollowed )
		return;

	local covering: vector of Unfollowed;

	for ( _, u in unfollowed[id$orig_h, id$resp_h, id$resp_p] )
		if ( has_shunt(u$target) && ( ! u$transfer?$orig_p || u$transfer$orig_p == id$orig_p ) )
			covering += u;

	for ( _, u in covering )
		if ( f$report$established && f$report$start > u$since )
			revoke_unfollowed(u$target$shunt, decline(v, "shared_port", "it would cover a connection that does not deserve it"));
		else
			is_own = T;

	if ( is_own )
		break;
	}
