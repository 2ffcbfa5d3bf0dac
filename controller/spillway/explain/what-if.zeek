##! Answers the question in the environment variable SPILLWAY_QUESTION by the site's policies,
##! for `spillway why --what-if`. site_policy.py loads this after question.zeek.

module SpillwayWhatIf;

type Question: record {
	at: time;
	# The sender, and then the receiver. Each granting policy supplies those that are missing.
	hosts: vector of addr;
	triggers: vector of Spillway::Trigger;
	from_port: count;
	to_port: count;
	size: count;
	user: string &optional;
	path: string &optional;
	server_name: string &optional;
	subject: string &optional;
	experiment: count &optional;
	activity: count;
};

type Answer: record {
	sender: addr;
	receiver: addr;
	trigger: Spillway::Trigger;
	decision: Spillway::Decision;
	# The policy that supplied a host, if one did.
	hosts_of: string;
};

global answers: vector of Answer;

function ask(q: Question, sender: addr, receiver: addr, hosts_of: string)
	{
	for ( _, trigger in q$triggers )
		{
		local c = Spillway::Case($from=sender, $to=receiver, $trigger=trigger, $size=q$size, $activity=q$activity,
		                         $from_port=count_to_port(q$from_port, tcp), $to_port=count_to_port(q$to_port, tcp));

		if ( q?$user )
			c$user = q$user;

		if ( q?$path )
			c$path = q$path;

		if ( q?$server_name )
			c$server_name = q$server_name;

		if ( q?$subject )
			c$subject = q$subject;

		if ( q?$experiment )
			c$experiment = q$experiment;

		answers += Answer($sender=sender, $receiver=receiver, $trigger=trigger, $hosts_of=hosts_of,
		                  $decision=Spillway::decide(c, q$at));
		}
	}

# Returns the lowest address of the set in one IP version, or no address if it has none.
function lowest(nets: set[subnet], v4: bool): vector of addr
	{
	local found: vector of addr;

	for ( net in nets )
		if ( is_v4_subnet(net) == v4 && ( |found| == 0 || subnet_to_addr(net) < found[0] ) )
			found[0] = subnet_to_addr(net);

	return found;
	}

function ask_for_policy(q: Question, name: string, p: Spillway::Policy)
	{
	for ( _, v4 in |q$hosts| == 0 ? vector(T, F) : vector(is_v4_addr(q$hosts[0])) )
		{
		local given_is_local = |q$hosts| == 1 && q$hosts[0] in p$local_nets;
		local here = given_is_local ? q$hosts : lowest(p$local_nets, v4);
		local there = |q$hosts| == 1 && ! given_is_local ? q$hosts : lowest(p$remote_nets, v4);

		if ( |here| == 0 || |there| == 0 )
			next;

		if ( |q$hosts| == 1 ? ! given_is_local : p?$direction && p$direction == Spillway::INBOUND )
			ask(q, there[0], here[0], name);
		else
			ask(q, here[0], there[0], name);

		return;
		}
	}

event Spillway::policy_ready() &priority=-10
	{
	local q = from_json(getenv("SPILLWAY_QUESTION"), Question)$v as Question;

	if ( |q$hosts| == 2 )
		ask(q, q$hosts[0], q$hosts[1], "");
	else
		for ( name, p in Spillway::policies )
			if ( p$action == Spillway::BYPASS || p$action == Spillway::WHITELIST )
				ask_for_policy(q, name, p);
	}

# A script error in a site's hook ends only that handler, and is reported by an event.
event Spillway::policy_ready() &priority=-1000
	{
	event SpillwayQuestion::reply(to_json(answers));
	}
