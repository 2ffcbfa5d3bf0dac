##! The words that detectors, policies and the lifecycle share.

module Spillway;

export {
	## What a policy does with a transfer.
	type Action: enum {
		## Skip the firewall and, unless mirrored, the sensors.
		BYPASS,
		## Skip the sensors, and still cross the firewall.
		WHITELIST,
		## Stay on the default path, whatever other policies grant.
		INSPECT,
		## Drop in the switch.
		BLOCK,
	};

	## Which way the data goes, whoever opened the connection.
	type Direction: enum {
		## From the local host to the remote one.
		OUTBOUND,
		## From the remote host to the local one.
		INBOUND,
	};

	## How a transfer was recognised.
	type Trigger: enum {
		## An FTP or GridFTP control channel in clear text announced it.
		FTP,
		## Its first bytes are those of a GridFTP data channel.
		GRIDFTP_DATA,
		## It begins with XRootD's handshake.
		XROOTD,
		## It is one of iperf3's test streams.
		IPERF3,
		## It carried :zeek:see:`Spillway::threshold_bytes` quickly enough.
		THRESHOLD,
		## A transfer node reported the control channel that announced it.
		DTN,
	};

	## A path that a client named, as servers may read it.
	type Path: record {
		## The absolute path; or, if there is doubt, just what the client sent.
		literal: string;
		## The same as Globus reads it, without non-ASCII bytes.
		ascii: string &default="";
		## Why the path is unknown. Unset if it is known.
		doubt: string &optional;
	};

	## What is known of a connection's TLS handshake.
	type TLS: record {
		## There is none, so no server name or certificate can exist.
		absent: bool &default=F;
		## The name in the client's hello; "" if the hello has none.
		server_name: string &optional;
		## The subjects of both ends' own certificates, where visible.
		subjects: set[string] &optional;
	};

	## All that a policy judges. A fact that is unset is hidden, or not known yet.
	type Transfer: record {
		## The data connection; or the control channel, if there is none yet.
		uid: string;
		## The host that opens the data connection.
		orig_h: addr;
		## Its port. Unset for any.
		orig_p: port &optional;
		## The host that accepts the data connection.
		resp_h: addr;
		## Its port.
		resp_p: port;
		## Every way in which the transfer was recognised.
		triggers: set[Trigger];
		## Whichever of the two hosts sends the data.
		sender: addr &optional;
		## The account that logged in.
		user: string &optional;
		## The file, or the directory that is listed.
		path: Path &optional;
		## It is a directory listing.
		listing: bool &default=F;
		## Its TLS handshake.
		tls: TLS &default=TLS();
		## It has been seen to be, or declared to be, at least this many bytes.
		size: count &default=0;
		## The uid of its control channel; "" if it has none.
		control: string &default="";
		## Its number among the transfers of that channel; 0 if none.
		serial: count &default=0;
	};

	## An action or a trigger as logs spell it, such as "gridftp-data".
	global word: function(value: any): string;
}

function word(value: any): string
	{
	return to_lower(subst_string(subst_string(cat(value), "Spillway::", ""), "_", "-"));
	}
