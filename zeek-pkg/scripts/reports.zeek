##! What detectors tell the manager, and what it tells them.
##!
##! A control channel and its data connections may reach different workers, so
##! workers only describe, and the manager judges. Every report gives the whole
##! state of its subject. Reports are numbered: a lost one might have revoked a
##! shunt, so the manager has to know of the loss.

@load base/frameworks/cluster
@load ./transfer

module Spillway;

export {
	## An address and a port.
	type Endpoint: record {
		h: addr;
		p: port;
	};

	## A command that moves a file or a listing.
	type Command: record {
		## Its number among the transfers of its control channel, from 1.
		serial: count;
		## The server is the one that sends.
		download: bool;
		## It lists a directory.
		listing: bool;
		## What it names.
		path: Path;
		## When the server gave its final reply.
		finished: time &optional;
	};

	## The reporter that tells of a control channel.
	type Source: record {
		## Its present run of reports, by the controller's name for it.
		feed: string;
		## The addresses that it may speak for.
		hosts: set[addr];
		## The name in the client's certificate; "" if there is none.
		subject: string;
	};

	## What a connection's frames are wrapped in, as far as they were examined.
	type Framing: record {
		## What keeps the switch from matching some of them, such as "MPLS"; or "".
		encapsulation: string &default="";
		## The switch can match at least some of them.
		plain: bool &default=F;
	};

	## A data channel, as its control channel describes it.
	type Channel: record {
		## Unique to this announcement.
		id: string;
		## The control channel's uid.
		uid: string;
		## Its two ends.
		client: addr;
		server: addr;
		## Where data connections will be accepted.
		listeners: vector of Endpoint;
		## The host that is expected to open them, if that can be told.
		peer: addr &optional;
		## The listeners are the server's.
		passive: bool;
		## Connections that began before this are not the channel's.
		announced: time;
		## Nor are those that began after this.
		retired: time &optional;
		## Why it can earn no shunt at all.
		barred: string &optional;
		## The account that logged in.
		user: string &optional;
		## The session has asked for TLS on its data connections.
		secured: bool &default=F;
		## The largest size that has been declared for one of its files.
		size: count &default=0;
		## The transfers that are under way or queued; else the last one.
		commands: vector of Command &default=vector();
		## Unset if the control channel is read on the wire.
		source: Source &optional;
		## The control channel's frames.
		framing: Framing &default=Framing();
	};

	## A connection, as the worker that follows it sees it.
	type Sighting: record {
		## Its uid.
		uid: string;
		## Its addresses and ports.
		id: conn_id;
		## When it began.
		start: time;
		## The whole TCP handshake was seen, or UDP in both directions.
		established: bool &default=F;
		## It is a control channel.
		control: bool &default=F;
		## How it was recognised by its own packets.
		triggers: set[Trigger] &default=set();
		## Whichever of its hosts sends the data.
		sender: addr &optional;
		## The bytes seen in its busier direction.
		size: count &default=0;
		## Its TLS handshake.
		tls: TLS &default=TLS();
		## Its frames.
		framing: Framing &default=Framing();
		## It is over.
		closed: bool &default=F;
	};

	## Tell the manager how a data channel stands now.
	global report_channel: function(channel: Channel);

	## Tell the manager how a connection stands now.
	global report_sighting: function(sighting: Sighting);

	## Whether this node is the one that judges: the manager, or a standalone Zeek.
	global is_manager: function(): bool;
}

# From a worker to the manager.
global channel_reported: event(node: string, seq: count, channel: Channel);
global sighting_reported: event(node: string, seq: count, sighting: Sighting);
global survey_failed: event(node: string, seq: count, listener: Endpoint);
global worker_alive: event(node: string, seq: count);
global roll_call_answered: event(node: string, seq: count, id: string);

# From the manager to the workers.
# Unless `roll_call` is "", each worker answers that once it has reported the port's connections.
global listener_opened: event(manager_started: time, listener: Endpoint, peers: set[addr], roll_call: string);
global listener_closed: event(listener: Endpoint);
global shunt_began: event(id: conn_id, shunt_id: string, hidden: bool);
global shunt_ceased: event(id: conn_id);
# Its last shunt was refused after all. `before` is the last that was installed, or "".
global shunt_never_began: event(id: conn_id, before: string);
global shunt_tallied: event(uid: string, counted: bool, bytes: count);

const alive_interval = 1sec;

global reports_sent = 0;

function is_manager(): bool
	{
	return ! Cluster::is_enabled() || Cluster::local_node_type() == Cluster::MANAGER;
	}

# A live Zeek that stops sees every connection end. The shunts that need no
# watching are meant to outlive it, so it keeps that to itself.
function is_stopping(): bool
	{
	return zeek_is_terminating() && ! reading_traces();
	}

# Whether frames like these rule the action out. One plain frame is enough for a
# block, or a peer could escape it by sending a single packet through a tunnel.
function rules_out(framing: Framing, action: Action): bool
	{
	return framing$encapsulation != "" && action != INSPECT && ! ( action == BLOCK && framing$plain );
	}

function unmatchable(framing: Framing): string
	{
	return "the switch cannot match a connection inside " + framing$encapsulation;
	}

function report_channel(channel: Channel)
	{
	if ( is_stopping() )
		return;

	if ( ! is_manager() )
		Cluster::publish(Cluster::manager_topic, channel_reported, Cluster::node, ++reports_sent, channel);
	else
		event Spillway::channel_reported("", ++reports_sent, copy(channel));
	}

function report_sighting(sighting: Sighting)
	{
	if ( is_stopping() )
		return;

	if ( Cluster::is_enabled() )
		Cluster::publish(Cluster::manager_topic, sighting_reported, Cluster::node, ++reports_sent, sighting);
	else
		event Spillway::sighting_reported("", ++reports_sent, copy(sighting));
	}

# This worker cannot tell which connections the port already has.
function report_failed_survey(listener: Endpoint)
	{
	if ( Cluster::is_enabled() )
		Cluster::publish(Cluster::manager_topic, survey_failed, Cluster::node, ++reports_sent, listener);
	else
		event Spillway::survey_failed("", ++reports_sent, listener);
	}

event send_answer(roll_call: string)
	{
	Cluster::publish(Cluster::manager_topic, roll_call_answered, Cluster::node, ++reports_sent, roll_call);
	}

# Tell the manager that this worker has reported all that it had to.
function answer_roll_call(id: string)
	{
	# An idle worker's clock lags by up to that timeout. One that lags by more has packets to read first.
	local lag = current_time() - network_time();

	if ( reading_live_traffic() && lag > 2 * packet_source_inactivity_timeout )
		schedule lag { send_answer(id) };
	else
		event send_answer(id);
	}

event stay_alive()
	{
	Cluster::publish(Cluster::manager_topic, worker_alive, Cluster::node, ++reports_sent);
	schedule alive_interval { stay_alive() };
	}

event zeek_init()
	{
	if ( Cluster::local_node_type() == Cluster::WORKER )
		schedule alive_interval { stay_alive() };
	}
