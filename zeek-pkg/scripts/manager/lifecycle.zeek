##! The life of a shunt: request it, revoke it, log each step, and bring the
##! controller up to date whenever a bridge arrives. Nothing else talks to the
##! bridge. Without one the same decisions are logged, which is the dry run.

@load base/frameworks/notice
@load ../log
@load ./bridge

module Spillway;

export {
	redef enum Notice::Type += {
		## The controller refused a shunt.
		Shunt_Refused,
		## No bridge joins Zeek to the controller, so nothing can be
		## shunted or revoked.
		Bridge_Lost,
	};

	## No bypass or whitelist lasts longer, whatever its policy allows. The
	## controller may set a lower limit.
	option max_lifetime = 1day;

	## No block by a policy lasts longer.
	option block_lifetime = 1hr;

	## A bypass or a whitelist ends when it has carried nothing for this long.
	option idle_timeout = 5min;

	## With this many shunts, Zeek asks for no more.
	const max_shunts = 20000 &redef;
}

type Shunt: record {
	id: string;
	request: Spillway::Bridge::Request;
	# What its rows in the log have in common.
	about: Info;
	requested: time;
	deadline: time;
	# A bridge has been told of it, so the controller may have it.
	sent: bool &default=F;
	asked: time &default=double_to_time(0);
	renewed: bool &default=F;
	installed: bool &default=F;
	refused: bool &default=F;
	# It was refused for a reason that the next file would not change.
	futile: bool &default=F;
	# An operator has ended it or ruled it out, and so any narrower one too.
	forbidden: bool &default=F;
	# Why it is being taken back.
	ending: string &optional;
	ended: bool &default=F;
	# It reached its old deadline before its renewal reached the controller.
	lapsed: bool &default=F;
	# Why it ended or was refused.
	reason: string &default="";
	# What the switch had counted at the last word from the controller.
	bytes: count &optional;
};

# Raised at each word from the controller about a shunt, and when it has ended.
global shunt_heard_of: hook(s: Shunt);

# So many events at once, and no more: some cluster backends drop what does not fit.
const batch_size = 100;
const retry_after = 3sec;
const sweep_interval = 30sec;
const passing_refusals = set("unavailable", "rate_limited");
const lasting_refusals = set("forbidden", "too_wide");

global shunts: table[string] of Shunt;
global unanswered: set[string];
global backlog: vector of string;
global backlog_at = 0;
global sweeping = F;

function is_live(s: Shunt): bool
	{
	return ! s$ended && ! s?$ending;
	}

function forget(s: Shunt, reason: string)
	{
	s$reason = reason;
	s$ended = T;
	delete shunts[s$id];
	delete unanswered[s$id];
	hook shunt_heard_of(s);
	}

function conclude(s: Shunt, reason: string)
	{
	local row = copy(s$about);

	if ( s?$bytes )
		row$bytes = s$bytes;

	write_row(row, "ended", reason);
	forget(s, reason);
	}

function time_left(s: Shunt): interval
	{
	# A second to spare, since the controller counts from a little later.
	local longest = s$requested + Spillway::Bridge::longest_lifetime - 1sec;
	return ( s$deadline < longest ? s$deadline : longest ) - network_time();
	}

# Say how the shunt should stand. Saying it twice is harmless, but a renewal rewrites the
# switch's entries. *deadline_known* leaves that out, unless the last one is still unanswered.
function tell(s: Shunt, deadline_known: bool &default=F)
	{
	if ( ! Spillway::Bridge::is_up() )
		return;

	if ( ! s?$ending && ! s$request$permanent && time_left(s) < 0.2sec )
		s$ending = "its time is up";

	if ( s?$ending )
		Spillway::Bridge::revoke(s$id, s$ending);
	else
		{
		Spillway::Bridge::request(s$id, s$request, time_left(s));

		if ( s$renewed && ( ! deadline_known || s$id in unanswered ) )
			Spillway::Bridge::renew(s$id, time_left(s));
		}

	s$sent = T;
	s$asked = current_time();
	add unanswered[s$id];
	}

# Without a bridge, no word of a shunt's end would ever come.
event sweep_shunts()
	{
	local overdue: vector of Shunt;

	for ( _, s in shunts )
		if ( network_time() > s$deadline + retry_after )
			overdue += s;

	for ( _, s in overdue )
		conclude(s, "reached its deadline");

	sweeping = |shunts| > 0;

	if ( sweeping )
		schedule sweep_interval { sweep_shunts() };
	}

function request_shunt(r: Spillway::Bridge::Request, deadline: time, about: Info): Shunt
	{
	local s = Shunt($id=unique_id("S"), $request=r, $about=about, $requested=network_time(),
	                $deadline=deadline);
	about$action = word(r$action);

	if ( |shunts| >= max_shunts )
		{
		s$reason = "Spillway::max_shunts is reached";
		write_row(about, "declined", s$reason);
		Reporter::net_weird("spillway_too_many_shunts");
		s$ended = s$refused = T;
		return s;
		}

	about$shunt_id = s$id;
	shunts[s$id] = s;
	tell(s);
	write_row(about, "requested", r$note);

	if ( ! sweeping )
		schedule sweep_interval { sweep_shunts() };

	sweeping = T;
	return s;
	}

function move_deadline(s: Shunt, deadline: time)
	{
	if ( deadline == s$deadline )
		return;

	s$deadline = deadline;
	s$renewed = T;
	tell(s);
	}

# Take back a shunt that has served its purpose.
function release(s: Shunt, reason: string)
	{
	if ( ! is_live(s) )
		return;

	s$ending = reason;

	if ( s$sent )
		tell(s);
	else
		conclude(s, reason);
	}

# Take back a shunt that is no longer allowed. `about` describes the cause.
function revoke(s: Shunt, reason: string, about: Info)
	{
	about$shunt_id = s$id;
	about$action = s$about$action;
	write_row(about, "revoked", reason);
	release(s, reason);
	}

function send_batch()
	{
	local sent = 0;

	while ( sent < batch_size && backlog_at < |backlog| )
		{
		local id = backlog[++backlog_at - 1];

		if ( id in shunts )
			{
			tell(shunts[id]);
			++sent;
			}
		}

	Spillway::Bridge::sync(backlog_at == |backlog|);
	}

event Spillway::Bridge::hello_v1(session: string, early_bypass: bool, max_lifetime: double)
	{
	backlog = vector();
	backlog_at = 0;
	clear_table(unanswered);

	# Revokes go first.
	for ( _, ending in vector(T, F) )
		for ( id, s in shunts )
			if ( s?$ending == ending )
				backlog += id;

	send_batch();
	}

event Spillway::Bridge::pull_v1(session: string)
	{
	if ( Spillway::Bridge::is_current(session) )
		send_batch();
	}

event Spillway::Bridge::ping_v1(session: string)
	{
	local due: vector of Shunt;

	if ( Spillway::Bridge::is_current(session) )
		for ( id in unanswered )
			if ( |due| < batch_size && current_time() - shunts[id]$asked > retry_after )
				due += shunts[id];

	for ( _, s in due )
		tell(s);
	}

event Spillway::Bridge::outcome_v1(id: string, status: string, action: string, reason: string, bytes: count)
	{
	if ( id !in shunts )
		{
		# A request that was sent twice may be refused first, and so forgotten, and then
		# installed. No later command could revoke that shunt.
		if ( status == "installed" && action != "block" )
			Spillway::Bridge::revoke(id, "Zeek had given it up");

		return;
		}

	local s = shunts[id];
	s$bytes = bytes;
	reason = unescape_URI(reason);

	# Where there is no firewall to skip, a bypass is installed as a whitelist.
	if ( action != "" )
		s$about$action = action;

	if ( status == "ended" )
		{
		s$forbidden = ! s?$ending && /^(held|revoked) by / in reason;
		s$lapsed = s$renewed && starts_with(reason, "reached its deadline") && time_left(s) > retry_after;

		# The controller quotes our own reason back; the log need not.
		conclude(s, s?$ending && ends_with(reason, s$ending) ? s$ending : reason);
		return;
		}

	if ( ! s$installed )
		{
		s$installed = T;
		s$refused = F;
		write_row(s$about, "installed", reason);
		}

	if ( s?$ending )
		return;

	delete unanswered[id];
	hook shunt_heard_of(s);
	}

event Spillway::Bridge::refusal_v1(id: string, op: string, code: string, reason: string)
	{
	if ( op == "load" || id !in shunts )
		return;

	local s = shunts[id];
	reason = unescape_URI(reason);

	# A renewal that follows a refused request finds nothing to renew.
	if ( op == "renew" && code == "not_found" )
		return;

	# The operator wants it so. That is no news for a notice, and unlike after a
	# refusal, a narrower shunt would fare no better.
	if ( op == "request" && ( code == "held" || code == "observed" ) )
		{
		write_row(s$about, code == "held" ? "refused" : "observed", reason);
		s$refused = F;
		s$forbidden = T;
		forget(s, reason);
		return;
		}

	if ( ! s$refused )
		{
		write_row(s$about, "refused", op == "request" ? reason : fmt("%s: %s", op, reason));
		NOTICE(Notice::Info($note=Shunt_Refused, $identifier=code + s$request$policy, $sub=code,
		                    $msg=fmt("The controller refused a %s: %s", s$about$action, reason)));
		}

	s$refused = T;
	s$futile = op == "request" && code in lasting_refusals;

	if ( code in passing_refusals || op == "revoke" || ( code == "table_full" && s$request$action == BLOCK ) )
		add unanswered[id];
	else if ( op == "request" && s?$ending )
		return;
	else if ( op == "request" )
		forget(s, reason);
	else
		s$renewed = F;
	}

event Spillway::Bridge::lost()
	{
	NOTICE(Notice::Info($note=Bridge_Lost,
	                    $msg="No spillway-bridge joins Zeek to the controller; nothing can be shunted or revoked"));
	}
