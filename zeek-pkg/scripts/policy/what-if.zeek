##! Judges a transfer that has not happened. A site's tests and ``spillway why --what-if`` use
##! this, and it calls the function that judges live traffic.

@load ../rate-window
@load ./judge

module Spillway;

export {
	## A transfer to ask the policies about.
	type Case: record {
		## The host that sends the data.
		from: addr;
		## The host that receives the data.
		to: addr;
		## The account that logs in. If it is left out, it is unknown.
		user: string &optional;
		## The absolute path of the file. If it is left out, it is unknown.
		path: string &optional;
		## The time, as "Fri 03:00" for the next such moment or as "2031-03-14 03:00". If it
		## is left out, it is now.
		at: string &optional;
		## How Zeek recognises the transfer. Only FTP and DTN show the user and the path.
		trigger: Trigger &default=FTP;
		## The sender's port.
		from_port: port &default=50001/tcp;
		## The receiver's port.
		to_port: port &default=50000/tcp;
		## The size in bytes.
		size: count &default=1000000000000;
		## The server name in the TLS hello.
		server_name: string &optional;
		## The subject of one end's certificate.
		subject: string &optional;
		## The number of the SciTag's experiment. If it is left out, there is no tag.
		experiment: count &optional;
		## The number of the SciTag's activity.
		activity: count &default=0;
	};

	## The policies' answer for a :zeek:see:`Spillway::Case`.
	type Decision: record {
		## The action. INSPECT stands for the default path, through the firewall.
		action: Action;
		## The policy that decided, or the one that came nearest to granting.
		policy: string &default="";
		## The reason why the transfer gets no shunt, as a declined row would give it.
		reason: string &default="";
		## The code of that reason.
		code: string &default="";
		## All the conditions of the nearest policy that are not met.
		unmet: vector of string &default=vector();
		## The time at which a window or an expiry would end the shunt, if one would.
		until: time &optional;
	};

	## Returns the policies' answer for a transfer at the time *at*. It ignores the case's
	## own *at*, and requests and logs nothing.
	global decide: function(c: Case, at: time): Decision;
}

function transfer_for(c: Case): Transfer
	{
	local t = Transfer($uid="", $orig_h=c$from, $orig_p=c$from_port, $resp_h=c$to, $resp_p=c$to_port,
	                   $triggers=set(c$trigger), $sender=c$from, $size=c$size,
	                   $tls=TLS($absent=! c?$server_name && ! c?$subject));

	if ( c?$server_name )
		t$tls$server_name = c$server_name;

	if ( c?$subject )
		t$tls$subjects = set(c$subject);

	if ( c?$experiment )
		{
		t$tag = Tag($experiment=c$experiment, $activity=c$activity);
		add t$triggers[SCITAG];
		}

	if ( c$trigger != FTP && c$trigger != DTN )
		return t;

	t$control = "case";
	t$serial = 1;

	if ( c?$user )
		t$user = c$user;

	if ( c?$path )
		t$path = Spillway::Paths::resolve(Spillway::Paths::unknown("", "unknown"), c$path);

	return t;
	}

function judge_case(c: Case): Verdict
	{
	if ( c$trigger != DTN )
		return judge(transfer_for(c));

	# The sensors see an encrypted session's data channel, but not the client's certificate.
	local seen = copy(c);
	seen$trigger = GRIDFTP_DATA;
	delete seen$subject;
	local t = transfer_for(c);
	add t$triggers[GRIDFTP_DATA];
	return judge_reported(t, transfer_for(seen), PriorGrant());
	}

function decide(c: Case, at: time): Decision
	{
	if ( c$trigger == THRESHOLD && c$size < threshold_bytes )
		return Decision($action=INSPECT, $code="unrecognised", $reason="it is smaller than Spillway::threshold_bytes");

	# Zeek's own clock is moved, so that a site's hook sees the same time as the windows.
	local now = network_time();
	set_network_time(at);
	local v = judge_case(c);
	set_network_time(now);

	local d = Decision($action=v$action, $policy=v?$policy ? v$policy : "", $reason=v$reason, $code=v$code);

	if ( v?$unmet )
		d$unmet = v$unmet;

	if ( grants(v$action) && v$until != Spillway::Windows::never )
		d$until = v$until;

	return d;
	}
