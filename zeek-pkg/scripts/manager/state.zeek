##! What the manager knows: the announced ports, and the connections that
##! workers follow.

@load ../reports
@load ./targets

module Spillway;

export {
	## The manager follows at most this many announced ports. Others earn nothing.
	const max_listeners = 20000 &redef;

	## And at most this many connections.
	const max_flows = 100000 &redef;

	## A port with more announcements or connections than this earns nothing.
	const max_per_listener = 256 &redef;
}

# A channel, with what the manager keeps beside it.
type Offer: record {
	channel: Channel;
	node: string;
	# For each pair of hosts, the last transfer whose refusal the log explains.
	explained: table[addr, addr] of count &default=table();
};

type Flow: record {
	sighting: Sighting;
	node: string;
	target: Target &default=Target();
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
	# Connections that it had before its announcement are about to be reported.
	surveying: bool &default=F;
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

function belongs_to(f: Flow, o: Offer, l: Listener): bool
	{
	local start = f$sighting$start;
	return reaches(f, l) && o$channel$announced <= start &&
	    ( ! o$channel?$retired || start <= o$channel$retired );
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
