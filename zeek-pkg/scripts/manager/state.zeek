##! What the manager knows: the announced ports, and the connections that
##! workers follow.

@load ../reports
@load ./targets

module Spillway;

export {
	## The manager follows at most this many announced ports. Others earn nothing.
	## Control channels that touch no policy's local_nets get a tenth of them.
	const max_listeners = 20000 &redef;

	## How long a channel that has been used, replaced or closed still counts as
	## current, in case one of its connections, or the report of it, is late.
	const settle_time = 2sec &redef;

	## The manager follows at most this many connections.
	const max_flows = 100000 &redef;

	## A port with more announcements or connections than this earns nothing.
	const max_per_listener = 256 &redef;
}

# A channel, with what the manager keeps beside it.
type Offer: record {
	channel: Channel;
	node: string;
	# When it was announced, even if its worker's clock is ahead of the manager's.
	since: time;
	# When, by the manager's own clock, it stops expecting connections.
	settles: time &optional;
	# For each pair of hosts, the last transfer whose refusal the log explains.
	explained: table[addr, addr] of count &default=table();
};

type Flow: record {
	sighting: Sighting;
	node: string;
	target: Target &default=Target();
	# The channels that were idle when it began.
	strangers: set[string] &default=set();
	# The last reason for which the log shows it declined.
	explained: string &default="";
	# A refusal that is logged only if it is still the last word at the close.
	undecided: Verdict &optional;
	# The shunt that its worker believes it to be on.
	carrier: Shunt &optional;
	# The shunts that have carried it and whose bytes are not in `bytes` yet.
	carriers: vector of Shunt &default=vector();
	bytes: count &optional;
};

type Listener: record {
	at: Endpoint;
	offers: table[string] of Offer &default=table() &ordered;
	# Connections to this port and from it.
	flows: table[string] of Flow &default=table() &ordered;
	# By the host that is expected to connect.
	early: table[addr] of Target &default=table() &ordered;
	# It has had more than can be followed, so nothing is certain of it.
	overrun: bool &default=F;
	# It counts against the smaller limit.
	stray: bool &default=F;
	# Connections that it had before its announcement are about to be reported.
	surveying: bool &default=F;
	# Some of those may be unknown.
	unsurveyed: bool &default=F;
	# The roll call that an early shunt waits for.
	roll_call: string &optional;
	# Set during the review that follows that, and only then.
	all_answered: bool &default=F;
};

redef record Shunt += {
	# What to review when the controller ends or refuses it.
	listener: Endpoint &optional;
	flow: string &optional;
};

global listeners: table[addr, port] of Listener &ordered;
global flows: table[string] of Flow &ordered;

function reaches(f: Flow, l: Listener): bool
	{
	return f$sighting$id$resp_h == l$at$h && f$sighting$id$resp_p == l$at$p;
	}

# The host at the other end from the listener.
function peer_of(f: Flow, l: Listener): addr
	{
	return reaches(f, l) ? f$sighting$id$orig_h : f$sighting$id$resp_h;
	}

# Its last transfer is over, and no other is asked for.
function is_idle(channel: Channel): bool
	{
	return |channel$commands| > 0 && channel$commands[-1]?$finished;
	}

function is_settled(o: Offer): bool
	{
	return o?$settles && o$settles <= network_time();
	}

function belongs_to(f: Flow, o: Offer, l: Listener): bool
	{
	local start = f$sighting$start;
	local channel = o$channel;

	# A server gives a port out again while the session that last had it sits idle.
	if ( is_idle(channel) && start > channel$commands[-1]$finished + settle_time )
		add f$strangers[channel$id];

	return reaches(f, l) && channel$id !in f$strangers && channel$announced <= start &&
	    ( ! channel?$retired || start <= channel$retired );
	}

function offers_for(f: Flow, l: Listener): vector of Offer
	{
	local found: vector of Offer;

	for ( _, o in l$offers )
		if ( belongs_to(f, o, l) )
			found += o;

	return found;
	}

function listeners_of(id: conn_id): vector of Listener
	{
	local found: vector of Listener;

	if ( [id$resp_h, id$resp_p] in listeners )
		found += listeners[id$resp_h, id$resp_p];

	if ( [id$orig_h, id$orig_p] in listeners )
		found += listeners[id$orig_h, id$orig_p];

	return found;
	}
