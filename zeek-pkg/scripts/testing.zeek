##! Lets a site test its policies, with no capture, switch or controller. Load this after them,
##! and state what should happen in a handler of Spillway::Test::run.
##! docs/how-to/test-a-policy.md has an example.
##!
##! Zeek prints a line for each statement. It exits with status 1 if one is false, or if there
##! was none.

@load ./__load__

module Spillway::Test;

export {
	## Raised once the policies' lists have been read. A site's tests go into its handlers.
	global run: event();

	## States that the transfer is bypassed, and by *policy* if that is given.
	global bypassed: function(c: Spillway::Case, policy: string &default="");

	## States that the transfer is whitelisted, and by *policy* if that is given.
	global whitelisted: function(c: Spillway::Case, policy: string &default="");

	## States that the transfer is blocked, and by *policy* if that is given.
	global blocked: function(c: Spillway::Case, policy: string &default="");

	## States that the transfer gets no shunt, and for the reason *code* if that is given.
	global not_bypassed: function(c: Spillway::Case, code: string &default="");
}

redef exit_only_after_terminate = T;
redef Spillway::Bridge::expected = F;

global passed = 0;
global failed = 0;

const outcomes = table([Spillway::BYPASS] = "bypassed", [Spillway::WHITELIST] = "whitelisted",
                       [Spillway::BLOCK] = "blocked", [Spillway::INSPECT] = "not bypassed");

function record_result(ok: bool, text: string)
	{
	passed += ok ? 1 : 0;
	failed += ok ? 0 : 1;

	# btest shows a failed test's standard error.
	if ( ok )
		print "ok: " + text;
	else
		print open("/dev/stderr"), "FAILED: " + text;
	}

function describe(c: Spillway::Case): string
	{
	return fmt("%s to %s", c$from, c$to) + ( c?$user ? " as " + c$user : "" ) + ( c?$path ? ", " + c$path : "" ) +
	    ( c?$at ? ", at " + c$at : "" );
	}

function expect(c: Spillway::Case, action: Spillway::Action, detail: string)
	{
	local at = c?$at ? Spillway::Windows::moment(c$at, current_time()) : current_time();

	if ( at == double_to_time(0) )
		{
		record_result(F, fmt("cannot read the time \"%s\"; write \"Fri 03:00\" or \"2031-03-14 03:00\"", c$at));
		return;
		}

	if ( c?$path && c$path[0] != "/" )
		{
		record_result(F, fmt("the path \"%s\" must be absolute", c$path));
		return;
		}

	local d = Spillway::decide(c, at);
	local actual = d$action == Spillway::INSPECT ? fmt("%s (%s; policy %s; %s)", outcomes[d$action], d$code, d$policy, d$reason) :
	    fmt("%s by %s", outcomes[d$action], d$policy);
	local ok = d$action == action && detail in set("", action == Spillway::INSPECT ? d$code : d$policy);
	record_result(ok, fmt("%s is %s", describe(c), actual) +
	                  ( ok ? "" : fmt(", but should be %s%s", outcomes[action], detail == "" ? "" : " (" + detail + ")") ));
	}

function bypassed(c: Spillway::Case, policy: string)
	{
	expect(c, Spillway::BYPASS, policy);
	}

function whitelisted(c: Spillway::Case, policy: string)
	{
	expect(c, Spillway::WHITELIST, policy);
	}

function blocked(c: Spillway::Case, policy: string)
	{
	expect(c, Spillway::BLOCK, policy);
	}

function not_bypassed(c: Spillway::Case, code: string)
	{
	expect(c, Spillway::INSPECT, code);
	}

hook Notice::policy(n: Notice::Info)
	{
	if ( n$note == Spillway::Bad_List )
		record_result(F, n$msg);
	}

# A script error ends its handler, and so would skip the statements after it.
event reporter_error(t: time, msg: string, location: string)
	{
	record_result(F, fmt("Zeek reported an error: %s %s", location, msg));
	}

# Zeek only warns of a line that it skips in a config file or a feed.
event reporter_warning(t: time, msg: string, location: string)
	{
	if ( /Input::READER_|disabled_policies/ in msg )
		record_result(F, "Zeek warned: " + msg);
	}

event sum_up()
	{
	if ( passed + failed == 0 )
		record_result(F, "nothing was tested; write a handler of the event Spillway::Test::run");

	print fmt("%d passed, %d failed", passed, failed);
	flush_all();
	exit(failed > 0 ? 1 : 0);
	}

event run() &priority=-1000
	{
	event sum_up();
	}

event Spillway::policy_ready() &priority=-10
	{
	event Spillway::Test::run();
	}
