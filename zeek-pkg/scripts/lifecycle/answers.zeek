##! Applies the controller's outcomes and refusals to the shunts, and logs them.

@load ./main

module Spillway;

const temporary_refusals = set("unavailable", "rate_limited");
const lasting_refusals = set("forbidden", "too_wide");

# Logs the request of a shunt that has had no row so far.
function log_request(s: Shunt)
	{
	if ( s?$repeats )
		write_row(s$about, "requested", s$request$note);

	delete s$repeats;
	}

event Spillway::Bridge::end_code_v1(id: string, code: string, note: string)
	{
	if ( id !in shunts )
		return;

	shunts[id]$code = code;
	shunts[id]$end_note = unescape_URI(note);
	}

event Spillway::Bridge::outcome_v1(id: string, status: string, action: string, reason: string, bytes: count)
	{
	if ( id !in shunts )
		{
		# A request that was sent twice may first be refused, so that Zeek forgets it, and
		# then be installed. No later command could revoke that shunt, so it is revoked
		# now.
		if ( status == "installed" && action != "block" )
			Spillway::Bridge::revoke(id, "Zeek had given it up");

		return;
		}

	local s = shunts[id];
	s$bytes = bytes;
	reason = unescape_URI(reason);

	# In a domain with no firewall, the controller installs a bypass as a whitelist.
	if ( action != "" )
		s$about$action = action;

	if ( status == "ended" )
		{
		s$operator_denied = ! s?$ending && ( s$code == "held" || s$code == "revoked" );

		# If Zeek's own revoke ended the shunt, the log shows Zeek's reason alone.
		end_shunt(s, s?$ending && s$end_note == s$ending ? s$ending : reason);
		return;
		}

	if ( ! s$installed )
		{
		s$installed = T;
		s$refused = F;
		s$code = "";
		log_request(s);
		write_row(s$about, "installed", reason);
		}

	if ( s?$ending )
		return;

	delete unanswered[id];
	hook shunt_updated(s);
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

	local repeated = s?$repeats && s$repeats == code;

	if ( ! repeated )
		log_request(s);

	if ( op == "request" )
		s$code = code;

	# A hold or observe-only mode is the operator's choice, so it raises no notice. Unlike
	# other refusals, it also applies to any narrower shunt.
	if ( op == "request" && ( code == "held" || code == "observed" ) )
		{
		if ( ! repeated )
			write_row(s$about, code == "held" ? "refused" : "observed", reason, code);

		s$refused = F;
		s$operator_denied = T;
		remove_shunt(s, reason);
		return;
		}

	if ( ! s$refused && ! repeated )
		{
		write_row(s$about, "refused", op == "request" ? reason : fmt("%s: %s", op, reason), code);
		NOTICE(Notice::Info($note=Shunt_Refused, $identifier=code + s$request$policy, $sub=code,
		                    $msg=fmt("The controller refused a %s: %s", s$about$action, reason)));
		}

	s$refused = T;
	s$lasting_refusal = op == "request" && code in lasting_refusals;

	if ( code in temporary_refusals || op == "revoke" || ( code == "table_full" && s$request$action == BLOCK ) )
		add unanswered[id];
	else if ( op == "request" && s?$ending )
		return;
	else if ( op == "request" )
		remove_shunt(s, reason);
	else
		s$renewed = F;
	}
