##! Makes a site's scripts answer a question and do nothing else. site_policy.py loads this after
##! the site's scripts, and before the script that asks.

module SpillwayQuestion;

export {
	## Writes this JSON and Zeek's complaints to answers.json, and ends Zeek.
	global reply: event(answers: string);
}

redef exit_only_after_terminate = T;
redef Log::default_writer = Log::WRITER_NONE;
redef Spillway::Bridge::expected = F;

global problems: vector of string;

hook Notice::policy(n: Notice::Info) &priority=100
	{
	if ( n$note == Spillway::Bad_List )
		problems += n$msg;

	# The site's actions, such as mail, are not for a question.
	break;
	}

event reporter_error(t: time, msg: string, location: string)
	{
	problems += fmt("%s %s", location, msg);
	}

# Zeek only warns of a line that it skips in a config file or a feed.
event reporter_warning(t: time, msg: string, location: string)
	{
	if ( /^Spillway cannot use the list/ !in msg )
		problems += "Zeek warned: " + msg;
	}

event reply(answers: string)
	{
	local f = open("answers.json");
	write_file(f, fmt("{\"answers\": %s, \"problems\": %s}", answers, to_json(problems)));
	close(f);
	exit(0);
	}
