##! Writes spillway.log, which has one row for each step in a shunt's life, and one for each
##! transfer that got no shunt.

@load ./policy/scope
@load ./transfer

module Spillway;

export {
	## The identifier of the spillway.log stream.
	redef enum Log::ID += { LOG };

	## A default logging policy hook for the stream.
	global log_policy: Log::PolicyHook;

	## The columns of spillway.log. The addresses and ports are those of the data
	## connection.
	type Info: record {
		## The network time of the step.
		ts: time &log;
		## The uid of the data connection. A row that covers any source port has
		## the uid of the control channel, or of one of the service's connections.
		uid: string &log &optional;
		## The shunt's id at the controller.
		shunt_id: string &log &optional;
		## The step: requested, kept, declined, revoked, installed, refused or
		## ended. It is observed if an observe-only controller installed nothing.
		status: string &log;
		## The shunt's action: bypass, whitelist or block.
		action: string &log &optional;
		## The policy that decided. A declined row names the one that came nearest
		## to granting.
		policy: string &log &optional;
		## How the transfer was recognised.
		trigger: string &log &optional;
		## The transport protocol.
		proto: transport_proto &log &optional;
		## The host that opens the connection.
		orig_h: addr &log &optional;
		## The source port. It is unset if the row covers any.
		orig_p: port &log &optional;
		## The host that accepts the connection.
		resp_h: addr &log &optional;
		## The destination port.
		resp_p: port &log &optional;
		## The account that logged in.
		user: string &log &optional;
		## The path of the file.
		path: string &log &optional;
		## The reason for the step. A requested row has the policy's note here.
		reason: string &log &optional;
		## The bytes that the switch counted in both directions. Only an ended row
		## has this.
		bytes: count &log &optional;
		## The VLAN, or 0 for untagged frames. It is unset if the row covers any.
		vlan: count &log &optional;
		## The reason as a code for programs, in a row that says no. An ended row has one
		## unless Zeek itself asked for the end.
		code: string &log &optional;
		## The one of the two hosts that is not in a policy's local_nets. It is unset if
		## both are, or neither is.
		peer: addr &log &optional;
		## The number of the experiment in the transfer's SciTag.
		experiment: count &log &optional;
		## The number of the activity in that tag.
		activity: count &log &optional;
	};

	## Raised for each row as it is logged.
	global log_spillway: event(rec: Info);
}

# The rows that have been written since the last row of spillway_status.log.
global rows_written = 0;

event zeek_init() &priority=5
	{
	Log::create_stream(LOG, Log::Stream($columns=Info, $ev=log_spillway, $path="spillway",
	                                    $policy=log_policy));
	}

# Returns a row with the columns that describe the transfer.
function row_for(t: Transfer): Info
	{
	local row = Info($ts=network_time(), $status="", $uid=t$uid, $orig_h=t$orig_h,
	                 $resp_h=t$resp_h, $resp_p=t$resp_p,
	                 $proto=get_port_transport_proto(t$resp_p));

	# The log shows one trigger. Later ones in this list give more facts, and so take
	# precedence.
	for ( _, trigger in vector(THRESHOLD, HANDSHAKE, SCITAG, IPERF3, XROOTD, GRIDFTP_DATA, DTN, FTP) )
		if ( trigger in t$triggers )
			row$trigger = word(trigger);

	if ( ( t$orig_h in local_hosts ) != ( t$resp_h in local_hosts ) )
		row$peer = t$orig_h in local_hosts ? t$resp_h : t$orig_h;

	if ( t?$orig_p )
		row$orig_p = t$orig_p;

	if ( t?$vlan )
		row$vlan = t$vlan;

	if ( t?$tag )
		{
		row$experiment = t$tag$experiment;
		row$activity = t$tag$activity;
		}

	if ( t?$user )
		row$user = t$user;

	if ( t?$path )
		row$path = t$path$literal;

	return row;
	}

function write_row(about: Info, status: string, reason: string &default="", code: string &default="")
	{
	local row = copy(about);
	row$ts = network_time();
	row$status = status;

	if ( reason != "" )
		row$reason = reason;

	if ( code != "" )
		row$code = code;

	++rows_written;
	Log::write(LOG, row);
	}
