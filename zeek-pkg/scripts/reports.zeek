##! Defines the messages between the detectors and the manager.
##!
##! A control channel and its data connections may reach different workers, so workers only
##! describe what they see, and the manager judges. Every report gives the whole state of
##! its subject. Reports are numbered so that the manager notices a loss, because the lost
##! report might have revoked a shunt.

@load ./transfer

module Spillway;

export {
	## An address and a port.
	type Endpoint: record {
		## The host's address.
		h: addr;
		## The port on that host.
		p: port;
	};

	## An FTP command that transfers a file or a listing.
	type Command: record {
		## The command's number among the transfers of its control channel, from 1.
		serial: count;
		## The server sends the data. It is unset if a reporter cannot tell.
		download: bool &optional;
		## The command lists a directory, or a reporter has found no file for it.
		listing: bool;
		## The file or directory that the command names.
		path: Path;
		## The time of the server's final reply. It is unset until then.
		finished: time &optional;
	};

	## The reporter on a transfer node that reports a control channel.
	type ReportSource: record {
		## The controller's name for the reporter's current feed, which is an
		## unbroken sequence of reports.
		feed: string;
		## The addresses whose transfers the reporter may report.
		hosts: set[addr];
		## The subject of the client's certificate, or "" if there is none.
		subject: string;
	};

	## The encapsulation of a connection's frames, as far as they were examined.
	type Framing: record {
		## The encapsulation that keeps the switch from matching some frames, such
		## as "MPLS"; or "".
		encapsulation: string &default="";
		## The switch can match at least some of the frames.
		plain: bool &default=F;
		## The VLAN of all the frames, or 0 if they are untagged. It is unset if
		## they differ.
		vlan: count &optional;
	};

	## A detector's report of a data channel that a control channel has announced.
	type ChannelReport: record {
		## An identifier that is unique to this announcement.
		id: string;
		## The control channel's uid.
		uid: string;
		## The control channel's client.
		client: addr;
		## The control channel's server.
		server: addr;
		## The addresses and ports that will accept the data connections.
		listeners: vector of Endpoint;
		## The channel's connections, if a reporter has found them among the server's
		## sockets. Each is the server's end and then the peer's, with the latest time
		## at which it can have begun.
		sockets: table[addr, port, addr, port] of time &optional;
		## The host that is expected to open the data connections, if it is known.
		peer: addr &optional;
		## The server accepts the data connections, and the client's side opens
		## them.
		passive: bool;
		## The time of the announcement. Older connections do not belong to the
		## channel.
		announced: time;
		## The time at which the channel was replaced or closed. Newer connections
		## do not belong to it.
		retired: time &optional;
		## The reason why the channel may get no bypass or whitelist, if there is
		## one.
		ineligible: string &optional;
		## The account that logged in.
		user: string &optional;
		## The session has asked for TLS on its data connections.
		secured: bool &default=F;
		## The largest size that has been declared for one of the channel's files.
		size: count &default=0;
		## The transfers that are running or queued. If there are none, this has
		## the last finished one.
		commands: vector of Command &default=vector();
		## The reporter of the control channel. It is unset if a sensor reads the
		## channel.
		source: ReportSource &optional;
		## The encapsulation of the control channel's frames.
		framing: Framing &default=Framing();
	};

	## A detector's report of one connection.
	type ConnectionReport: record {
		## The connection's uid.
		uid: string;
		## The connection's addresses and ports.
		id: conn_id;
		## The time of the first packet.
		start: time;
		## The worker saw the whole TCP handshake, or UDP in both directions.
		established: bool &default=F;
		## The connection is a control channel.
		control: bool &default=F;
		## The ways in which the connection's own packets were recognised.
		triggers: set[Trigger] &default=set();
		## The host that sends the data, once that is known.
		sender: addr &optional;
		## The bytes seen in the busier direction.
		size: count &default=0;
		## The connection's TLS handshake.
		tls: TLS &default=TLS();
		## The encapsulation of the connection's frames.
		framing: Framing &default=Framing();
		## The connection's SciTag.
		tag: Tag &optional;
		## A policy with the scope SERVICE names the port that the connection goes to.
		to_service: bool &default=F;
		## Such a policy names the port that the connection comes from.
		from_service: bool &default=F;
		## This is the connection's first report.
		first: bool &default=F;
		## The connection has ended.
		closed: bool &default=F;
	};

	## Sends the current state of a data channel to the manager.
	global report_channel: function(channel: ChannelReport);

	## Sends the current state of a connection to the manager.
	global report_connection: function(report: ConnectionReport);

	## Returns T on the node that judges transfers, which is the manager or a
	## standalone Zeek.
	global is_manager: function(): bool;

	## Returns T if this Zeek reads an interface or is part of a cluster.
	global has_live_sensors: function(): bool;
}

# The load of a process that reads packets. Both fields are shares, from 0 to 1.
type Load: record {
	cpu: double;
	dropped: double;
};

# These events go from a worker to the manager. *node* names the worker, and is
# "" if the manager raised the event itself. *seq* counts that node's reports.
global channel_reported: event(node: string, seq: count, channel: ChannelReport);
global connection_reported: event(node: string, seq: count, report: ConnectionReport);
# The worker cannot list all the open connections of an announced port.
global search_failed: event(node: string, seq: count, listener: Endpoint);
# The worker answers load_wanted, and quotes the time of that request.
global load_measured: event(sensor: string, asked: time, load: Load);

# This event goes from any node to the manager.
global host_distrusted: event(host: addr, reason: string, span: interval);

# These events go from the manager to every worker.
# A port has been announced. Each worker reports its connections on that port,
# and then answers the poll, unless *poll* is "".
global listener_opened: event(manager_started: time, listener: Endpoint, peers: set[addr], poll: string);
global listener_closed: event(listener: Endpoint);
global load_wanted: event(asked: time);
# The service has gained or lost its shunt. While it has one, workers report all its connections.
global service_shunted: event(client: addr, server: addr, at: port, shunted: bool);
# A worker has seen a firefly, and the manager passes its tag on.
global flow_tagged: event(id: conn_id, tag: Tag);

# These events go from the manager to the worker that has the connection.
# The connection is on a shunt. *hidden* says that the shunt passes it without the sensors,
# and *since* is when the shunt was requested.
global shunt_began: event(id: conn_id, shunt_id: string, hidden: bool, since: time);
global shunt_ceased: event(id: conn_id);
# The controller refused the connection's latest shunt. *before* is the last one that was installed, or "".
global shunt_never_began: event(id: conn_id, before: string);
# The connection has closed. If *counted* is set, *bytes* is the switch's count.
global shunt_counted: event(uid: string, counted: bool, bytes: count);

# Each of these functions raises the event of its name on the node that handles
# it. cluster.zeek and non-cluster.zeek define them.
global send_channel_reported: function(channel: ChannelReport);
global send_connection_reported: function(report: ConnectionReport);
global send_search_failed: function(listener: Endpoint);
global send_load_measured: function(sensor: string, asked: time, load: Load);
global send_flow_tagged: function(id: conn_id, tag: Tag);
global send_host_distrusted: function(host: addr, reason: string, span: interval);
global send_listener_opened: function(manager_started: time, listener: Endpoint, peers: set[addr], poll: string);
global send_listener_closed: function(listener: Endpoint);
global send_service_shunted: function(client: addr, server: addr, at: port, shunted: bool);
global send_load_wanted: function(asked: time);
global send_shunt_began: function(node: string, id: conn_id, shunt_id: string, hidden: bool, since: time);
global send_shunt_ceased: function(node: string, id: conn_id);
global send_shunt_never_began: function(node: string, id: conn_id, before: string);
global send_shunt_counted: function(node: string, uid: string, counted: bool, bytes: count);

# Returns this process's name in the cluster, or "zeek" if it runs alone.
global process_name: function(): string;

global reports_sent = 0;

# Returns T while a live Zeek shuts down. Zeek then ends every connection, and that must not be
# reported, because unwatched shunts are meant to outlive Zeek.
function is_stopping(): bool
	{
	return zeek_is_terminating() && ! reading_traces();
	}

# Returns T if the switch cannot apply the action to such frames. One plain frame is enough for a
# block, because otherwise a peer could escape it by sending a single packet through a tunnel.
function rules_out(framing: Framing, action: Action): bool
	{
	return framing$encapsulation != "" && action != INSPECT && ! ( action == BLOCK && framing$plain );
	}

# Returns the reason to log when rules_out is T.
function unmatchable(framing: Framing): string
	{
	return "the switch cannot match a connection inside " + framing$encapsulation;
	}

function report_channel(channel: ChannelReport)
	{
	if ( ! is_stopping() )
		send_channel_reported(channel);
	}

function report_connection(report: ConnectionReport)
	{
	if ( ! is_stopping() )
		send_connection_reported(report);
	}
