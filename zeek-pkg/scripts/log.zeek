##! spillway.log: one row for each step in a shunt's life, and for each transfer
##! that got none.

@load ./transfer

module Spillway;

export {
	redef enum Log::ID += { LOG };

	## A default logging policy hook for the stream.
	global log_policy: Log::PolicyHook;

	## The columns. Addresses and ports are the data connection's.
	type Info: record {
		## Network time.
		ts: time &log;
		## The data connection; or the control channel, for a row that
		## covers any source port.
		uid: string &log &optional;
		## The shunt's id at the controller.
		shunt_id: string &log &optional;
		## requested, kept, declined, revoked, installed, refused or ended; or
		## observed, if the controller is observe-only and installed nothing.
		status: string &log;
		## bypass, whitelist or block.
		action: string &log &optional;
		## The policy that decided; in a declined row, the one that came nearest.
		policy: string &log &optional;
		## How the transfer was recognised.
		trigger: string &log &optional;
		## The transport protocol.
		proto: transport_proto &log &optional;
		## The host that opens the connection.
		orig_h: addr &log &optional;
		## Its port. Unset for any.
		orig_p: port &log &optional;
		## The host that accepts the connection.
		resp_h: addr &log &optional;
		## Its port.
		resp_p: port &log &optional;
		## The account that logged in.
		user: string &log &optional;
		## The file.
		path: string &log &optional;
		## Why; in a requested row, the policy's note.
		reason: string &log &optional;
		## In an ended row, what the switch counted in both directions.
		bytes: count &log &optional;
	};

	## Raised for each row as it is logged.
	global log_spillway: event(rec: Info);
}

event zeek_init() &priority=5
	{
	Log::create_stream(LOG, Log::Stream($columns=Info, $ev=log_spillway, $path="spillway",
	                                    $policy=log_policy));
	}

# The columns that describe a transfer.
function row_for(t: Transfer): Info
	{
	local row = Info($ts=network_time(), $status="", $uid=t$uid, $orig_h=t$orig_h,
	                 $resp_h=t$resp_h, $resp_p=t$resp_p,
	                 $proto=get_port_transport_proto(t$resp_p));

	# The trigger that tells the most.
	for ( _, trigger in vector(THRESHOLD, IPERF3, XROOTD, GRIDFTP_DATA, DTN, FTP) )
		if ( trigger in t$triggers )
			row$trigger = word(trigger);

	if ( t?$orig_p )
		row$orig_p = t$orig_p;

	if ( t?$user )
		row$user = t$user;

	if ( t?$path )
		row$path = t$path$literal;

	return row;
	}

function write_row(about: Info, status: string, reason: string &default="")
	{
	local row = copy(about);
	row$ts = network_time();
	row$status = status;

	if ( reason != "" )
		row$reason = reason;

	Log::write(LOG, row);
	}
