##! Defines the manager's state: the announced ports, their data channels, and the
##! connections that workers report.

@load ../rate-window
@load ../reports
@load ./targets

module Spillway;

export {
	## The most announced ports that the manager follows. Further ports get no shunt.
	## Control channels with no end in any policy's local_nets may use a tenth of this
	## limit.
	const max_listeners = 20000 &redef;

	## How long a data channel still expects connections after it was used, replaced or
	## closed. This allows for a connection or a report that is late.
	const settle_time = 2sec &redef;

	## The most connections that the manager follows. Further connections get no shunt.
	## Those that are followed only for their service may use half of this limit.
	const max_flows = 100000 &redef;

	## The most announcements, and the most connections, that the manager follows on
	## one port. A port with more gets no bypass or whitelist.
	const max_per_listener = 256 &redef;
}

# A data channel that a control channel has announced.
type DataChannel: record {
	report: ChannelReport;
	# The worker that reads the control channel.
	node: string;
	# The time of the announcement, but no later than the manager's clock when it learned of
	# it. A worker's clock may be ahead.
	since: time;
	# The time, on the manager's clock, at which the channel stops expecting connections.
	settles: time &optional;
	# For each pair of hosts, the serial of the last transfer that the log shows as declined.
	explained: table[addr, addr] of count &default=table();
};

# A verdict that waits for a missing fact.
type Undecided: record {
	verdict: Verdict;
	channels: vector of DataChannel;
	since: time;
};

# The connections from one host to another's port, where a policy has the scope SERVICE.
type Service: record {
	# Its triggers are those that its connections have shown, alone or together.
	transfer: Transfer;
	target: Target &default=Target();
	# The uids of its open connections.
	flows: set[string] &default=set() &ordered;
	window: RateWindow;
	# The time of the last report.
	active: time;
	# The time from which fresh traffic counts as a new transfer, if the service has no shunt.
	next_row: time;
	# Its connections need no shunts of their own, because it has one or an operator has ruled
	# that out.
	covers: bool &default=F;
	# The workers have been told that it has a shunt.
	announced: bool &default=F;
	has_control_channel: bool &default=F;
	# A connection that its shunt would cover could not be followed.
	over_limit: bool &default=F;
	# The code with which the log shows it as declined, or "".
	explained: string &default="";
};

# A connection that the manager follows.
type Flow: record {
	report: ConnectionReport;
	# The worker that sees the connection.
	node: string;
	target: Target &default=Target();
	# The ids of the channels that were idle when the connection began, and so do not own it.
	idle_channels: set[string] &default=set();
	# The log shows why the connection has no shunt.
	explained: bool &default=F;
	# A verdict has said that only a veto or `disabled_policies` keeps it from a shunt.
	vetoed: bool &default=F;
	undecided: Undecided &optional;
	# The shunt that the worker has been told carries the connection.
	active_shunt: Shunt &optional;
	# The shunts that have carried the connection, and whose counts are not yet in *bytes*.
	uncounted_shunts: vector of Shunt &default=vector();
	bytes: count &optional;
	service: Service &optional;
	# What the connection has added to its service so far.
	counted_bytes: count &default=0;
	counted_triggers: set[Trigger] &default=set();
};

# An announced port.
type Listener: record {
	at: Endpoint;
	channels: table[string] of DataChannel &default=table() &ordered;
	# The connections to this port and from it, by uid.
	flows: table[string] of Flow &default=table() &ordered;
	# The targets of early shunts, by the host that is expected to connect.
	early: table[addr] of Target &default=table() &ordered;
	# The port has had more channels or connections than the manager follows, so its state is
	# incomplete.
	over_limit: bool &default=F;
	# The control channel has no end in a policy's local_nets, so the port counts against the
	# smaller limit.
	out_of_scope: bool &default=F;
	# The connections that the port had before its announcement are about to be reported.
	searching: bool &default=F;
	# Some of those connections may not have been reported.
	search_incomplete: bool &default=F;
	# The id of the worker poll that an early shunt waits for.
	poll: string &optional;
	# The poll has ended. This is set only during the review that follows it.
	all_answered: bool &default=F;
};

redef record Shunt += {
	# The port and the connection to review when the controller ends or refuses the shunt.
	listener: Endpoint &optional;
	flow: string &optional;
};

global listeners: table[addr, port] of Listener &ordered;
global flows: table[string] of Flow &ordered;

# These run for each report of a followed connection, for each report of one that cannot be
# followed, and when a connection is no longer followed.
global flow_reported: hook(f: Flow, report: ConnectionReport);
global flow_over_limit: hook(report: ConnectionReport);
global flow_forgotten: hook(f: Flow);

function forget_flow(f: Flow)
	{
	delete flows[f$report$uid];
	hook flow_forgotten(f);
	}

# Returns T if the connection goes to the announced port, and F if it comes from there.
function reaches(f: Flow, l: Listener): bool
	{
	return f$report$id$resp_h == l$at$h && f$report$id$resp_p == l$at$p;
	}

# Returns the host at the other end of the connection from the announced port.
function peer_of(f: Flow, l: Listener): addr
	{
	return reaches(f, l) ? f$report$id$orig_h : f$report$id$resp_h;
	}

# Returns T if the channel's last transfer is over and no other is queued.
function is_idle(channel: ChannelReport): bool
	{
	return |channel$commands| > 0 && channel$commands[-1]?$finished;
	}

function is_settled(ch: DataChannel): bool
	{
	return ch?$settles && ch$settles <= network_time();
	}

# Returns T if the server's own sockets show that it has the end *own* of this connection.
function has_socket(channel: ChannelReport, own: Endpoint, other: Endpoint, start: time): bool
	{
	return [own$h, own$p, other$h, other$p] in channel$sockets && start <= channel$sockets[own$h, own$p, other$h, other$p];
	}

function belongs_to(f: Flow, ch: DataChannel, l: Listener): bool
	{
	local start = f$report$start;
	local channel = ch$report;

	if ( channel?$sockets )
		{
		local orig = Endpoint($h=f$report$id$orig_h, $p=f$report$id$orig_p);
		return reaches(f, l) && ( has_socket(channel, orig, l$at, start) || has_socket(channel, l$at, orig, start) );
		}

	# A server may give a port to another session while the session that last used it is idle.
	if ( is_idle(channel) && start > channel$commands[-1]$finished + settle_time )
		add f$idle_channels[channel$id];

	return reaches(f, l) && channel$id !in f$idle_channels && channel$announced <= start &&
	    ( ! channel?$retired || start <= channel$retired );
	}

function channels_of(f: Flow, l: Listener): vector of DataChannel
	{
	local found: vector of DataChannel;

	for ( _, ch in l$channels )
		if ( belongs_to(f, ch, l) )
			found += ch;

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
