##! Requests, renews and revokes shunts, and logs each step. Without a bridge the same decisions
##! are logged, which makes a dry run. answers.zeek handles the controller's answers, and
##! resync.zeek repeats what the controller has missed.

@load base/frameworks/notice
@load ../log
@load ./bridge

module Spillway;

export {
	## The notices that Spillway raises.
	redef enum Notice::Type += {
		## The controller refused a shunt.
		Shunt_Refused,
		## No bridge connects Zeek to the controller, so nothing can be shunted or
		## revoked.
		Bridge_Lost,
	};

	## The longest time that a bypass or a whitelist lasts, whatever its policy allows.
	## The controller may set a lower limit.
	option max_lifetime = 1day;

	## The longest time that a block by a policy lasts.
	option block_lifetime = 1hr;

	## A bypass or a whitelist ends when it has carried nothing for this long.
	option idle_timeout = 5min;

	## The most shunts that Zeek has at one time. It declines any more.
	const max_shunts = 20000 &redef;
}

# A shunt that Zeek has requested.
type Shunt: record {
	id: string;
	request: ShuntRequest;
	# The columns that all the shunt's rows in the log share.
	about: Info;
	requested: time;
	deadline: time;
	# The request has gone to a bridge, so the controller may have the shunt.
	sent: bool &default=F;
	# The wall-clock time at which the shunt's state was last sent.
	asked: time &default=double_to_time(0);
	# The deadline has moved since the first request.
	renewed: bool &default=F;
	installed: bool &default=F;
	refused: bool &default=F;
	# The controller refused the shunt for a reason that the next file would not change.
	lasting_refusal: bool &default=F;
	# An operator revoked the shunt or put it on hold, which rules out any narrower shunt too.
	operator_denied: bool &default=F;
	# Zeek's reason for ending the shunt. It is set from the moment at which Zeek decides to.
	ending: string &optional;
	ended: bool &default=F;
	# The shunt repeats a request that was turned down with this code. It has no rows in the log
	# until the answer is another.
	repeats: string &optional;
	# The code for the shunt's end or refusal, and the revoking client's own reason.
	code: string &default="";
	end_note: string &default="";
	# The reason why the shunt ended or was refused. It is for people, and no logic reads it.
	reason: string &default="";
	# The switch's byte count in the controller's latest outcome.
	bytes: count &optional;
};

# Runs at each outcome from the controller, and when a shunt has ended in any other way.
global shunt_updated: hook(s: Shunt);

# The most shunts that are sent at once. Some cluster backends drop the events of a larger burst.
const batch_size = 100;
const retry_after = 3sec;
const sweep_interval = 30sec;

global shunts: table[string] of Shunt;
# The ids of the shunts whose state is sent again unless the controller answers.
global unanswered: set[string];
global sweeping = F;

function is_live(s: Shunt): bool
	{
	return ! s$ended && ! s?$ending;
	}

function early_bypass_allowed(): bool
	{
	return Spillway::Bridge::early_allowed;
	}

function controller_reachable(): bool
	{
	return Spillway::Bridge::is_up();
	}

function remove_shunt(s: Shunt, reason: string)
	{
	s$reason = reason;
	s$ended = T;
	delete shunts[s$id];
	delete unanswered[s$id];
	hook shunt_updated(s);
	}

function end_shunt(s: Shunt, reason: string)
	{
	local row = copy(s$about);

	if ( s?$bytes )
		row$bytes = s$bytes;

	if ( ! s?$repeats )
		write_row(row, "ended", reason, s?$ending && s$code == "revoked" ? "" : s$code);

	remove_shunt(s, reason);
	}

# Returns the deadline, or the earlier one that the controller allows.
function allowed_deadline(s: Shunt, deadline: time): time
	{
	# One second is left spare, since the controller starts counting a little later than Zeek.
	local longest = s$requested + Spillway::Bridge::longest_lifetime - 1sec;
	return deadline < longest ? deadline : longest;
	}

function time_left(s: Shunt): interval
	{
	return allowed_deadline(s, s$deadline) - network_time();
	}

# Sends the operations that bring the controller to the shunt's wanted state. Repeating them is
# harmless, but a renewal rewrites the switch's entries. *deadline_known* therefore leaves the
# renewal out, unless the last one is unanswered.
function send_state(s: Shunt, deadline_known: bool &default=F)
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

# Ends the shunts that are past their deadline. Without a bridge, nothing else would end them.
event sweep_shunts()
	{
	local overdue: vector of Shunt;

	for ( _, s in shunts )
		if ( network_time() > s$deadline + retry_after )
			overdue += s;

	for ( _, s in overdue )
		{
		s$code = "deadline";
		end_shunt(s, "reached its deadline");
		}

	sweeping = |shunts| > 0;

	if ( sweeping )
		schedule sweep_interval { sweep_shunts() };
	}

function track_shunt(s: Shunt)
	{
	shunts[s$id] = s;

	if ( ! sweeping )
		schedule sweep_interval { sweep_shunts() };

	sweeping = T;
	}

function new_shunt(r: ShuntRequest, deadline: time, about: Info): Shunt
	{
	about$action = word(r$action);
	return Shunt($id=unique_id("S"), $request=r, $about=about, $requested=network_time(), $deadline=deadline);
	}

# Requests the shunt and logs that. At the limit of max_shunts, it ends at once instead.
function submit(s: Shunt): Shunt
	{
	if ( |shunts| >= max_shunts )
		{
		s$code = "limit";
		s$refused = T;

		if ( ! s?$repeats )
			{
			write_row(s$about, "declined", "Spillway::max_shunts is reached", s$code);
			Reporter::net_weird("spillway_too_many_shunts");
			}

		remove_shunt(s, "Spillway::max_shunts is reached");
		return s;
		}

	s$about$shunt_id = s$id;
	track_shunt(s);
	send_state(s);

	if ( ! s?$repeats )
		write_row(s$about, "requested", s$request$note, ! s$sent && Spillway::Bridge::is_dry_run() ? "dry_run" : "");

	return s;
	}

function request_shunt(r: ShuntRequest, deadline: time, about: Info): Shunt
	{
	return submit(new_shunt(r, deadline, about));
	}

# Requests a shunt in place of one that was turned down. A refusal does not use up an id, and the
# controller audits it only once if the id is the same.
function repeat_request(last: Shunt, r: ShuntRequest, deadline: time, about: Info): Shunt
	{
	local s = new_shunt(r, deadline, about);

	# An operator's revoke stays in force as a hold.
	if ( last$refused || last$operator_denied )
		s$repeats = last$code == "revoked" ? "held" : last$code;

	if ( ! last?$bytes )
		s$id = last$id;

	return submit(s);
	}

# Returns T if the switch would notice the new deadline. The times of a shunt from an earlier Zeek are
# not exact, and a renewal would rewrite its entries for nothing.
function moves_deadline(s: Shunt, deadline: time): bool
	{
	return |allowed_deadline(s, deadline) - allowed_deadline(s, s$deadline)| > 0.5;
	}

function move_deadline(s: Shunt, deadline: time)
	{
	s$deadline = deadline;
	s$renewed = T;
	send_state(s);
	}

# Ends a shunt that is no longer needed.
function release(s: Shunt, reason: string)
	{
	if ( ! is_live(s) )
		return;

	s$ending = reason;

	if ( s$sent )
		send_state(s);
	else
		end_shunt(s, reason);
	}

# Ends a shunt that is no longer allowed, and logs a revoked row. *about* describes the cause.
function revoke(s: Shunt, reason: string, about: Info)
	{
	about$shunt_id = s$id;
	about$action = s$about$action;
	write_row(about, "revoked", reason);
	release(s, reason);
	}
