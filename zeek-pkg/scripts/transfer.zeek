##! Defines Transfer, the record that a policy judges, and the other types that detectors,
##! policies and the lifecycle share.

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

	## The direction in which the data goes, regardless of who opened the connection.
	type Direction: enum {
		## From the local host to the remote one.
		OUTBOUND,
		## From the remote host to the local one.
		INBOUND,
	};

	## How a transfer was recognised.
	type Trigger: enum {
		## An FTP or GridFTP control channel in clear text announced the transfer.
		FTP,
		## The connection begins with the bytes of a GridFTP data channel.
		GRIDFTP_DATA,
		## The connection begins with XRootD's handshake.
		XROOTD,
		## The connection is one of iperf3's test streams.
		IPERF3,
		## The connection or its service carried :zeek:see:`Spillway::threshold_bytes`
		## within :zeek:see:`Spillway::threshold_time`.
		THRESHOLD,
		## A transfer node reported the control channel that announced the
		## transfer.
		DTN,
		## A SciTags firefly names the connection.
		SCITAG,
		## The TCP connection is open, and a policy with this trigger names its hosts and
		## its port.
		HANDSHAKE,
	};

	## What one shunt of a policy covers.
	type Scope: enum {
		## One connection, or the streams of one data channel.
		CONNECTION,
		## Every TCP connection from one host to one port of another.
		SERVICE,
	};

	## A SciTag, which is what a firefly says of a flow.
	type Tag: record {
		## The number of the experiment.
		experiment: count;
		## The number of the activity within that experiment.
		activity: count;
	};

	## A path that a client named, in the forms in which servers may read it.
	type Path: record {
		## The absolute path. If *doubt* is set, this is only what the client sent.
		literal: string;
		## The path as Globus reads it, which is without its non-ASCII bytes.
		ascii: string &default="";
		## The reason why the path cannot be resolved. It is unset if the path is
		## known.
		doubt: string &optional;
	};

	## What is known of a connection's TLS handshake.
	type TLS: record {
		## The connection has no TLS, so no server name or certificate can exist.
		absent: bool &default=F;
		## The server name in the client's hello, or "" if the hello has none.
		server_name: string &optional;
		## The subjects of both ends' own certificates, if they are visible.
		subjects: set[string] &optional;
	};

	## Everything that a policy judges. A field is unset if the fact is hidden or not
	## known yet.
	type Transfer: record {
		## The uid of the data connection, or of the control channel if there is no
		## data connection yet.
		uid: string;
		## The host that opens the data connection.
		orig_h: addr;
		## The source port. It is unset if the transfer may use any.
		orig_p: port &optional;
		## The host that accepts the data connection.
		resp_h: addr;
		## The destination port.
		resp_p: port;
		## Every way in which the transfer was recognised.
		triggers: set[Trigger];
		## The host that sends the data.
		sender: addr &optional;
		## The account that logged in.
		user: string &optional;
		## The file, or the directory that is listed.
		path: Path &optional;
		## The transfer is a directory listing.
		listing: bool &default=F;
		## The data connection's TLS handshake.
		tls: TLS &default=TLS();
		## A lower bound on the size in bytes, either seen or declared.
		size: count &default=0;
		## The uid of the control channel, or "" if there is none.
		control: string &default="";
		## The transfer's number on that control channel, from 1; or 0 if it has
		## none.
		serial: count &default=0;
		## The VLAN, or 0 if the frames are untagged. It is unset if the two
		## directions differ.
		vlan: count &optional;
		## The SciTag of the latest firefly.
		tag: Tag &optional;
		## The transfer stands for every connection of a service, including those to
		## come. Its uid is that of the one at which it was recognised.
		service: bool &default=F;
	};

	## Returns an enum value as the logs spell it, such as "gridftp-data".
	global word: function(value: any): string;
}

function word(value: any): string
	{
	return to_lower(subst_string(subst_string(cat(value), "Spillway::", ""), "_", "-"));
	}
