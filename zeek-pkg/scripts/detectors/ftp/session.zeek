##! What is known of one FTP or GridFTP control channel.

@load ../../policy/paths
@load ../../reports

module Spillway::FTP;

export {
	## A session with more unanswered commands than this is no longer followed.
	option max_pending_commands = 256;

	## Nor is one that announces more data channels than this in a row, and
	## completes no transfer on them.
	option max_unused_channels = 64;

	## Stands for a client whose address is not known.
	const unknown_host = 0.0.0.0;

	## A command that the server has not finished with.
	type Pending: record {
		verb: string;
		arg: string;
		sent: time;
		serial: count &default=0;
		## The server has begun the transfer.
		started: bool &default=F;
		## Set once nothing ahead in the queue can change it.
		path: Spillway::Path &optional;
	};

	## One control channel. The caller sets the first six fields, and a reported login.
	type Session: record {
		uid: string;
		client: addr;
		server: addr;
		source: Spillway::Source &optional;
		## The control channel's frames, if it is read on the wire.
		framing: Spillway::Framing &default=Spillway::Framing();
		## How much earlier than it is told a data channel may have been announced.
		lead: interval &default=0sec;
		## Why the dialogue is no longer followed.
		blind: string &optional;
		## The reason is one of the limits above.
		flooded: bool &default=F;
		greeted: bool &default=F;
		logged_in: bool &default=F;
		user: string &optional;
		cwd: Spillway::Path &default=Spillway::Paths::unknown("", "unknown");
		## Why paths no longer tell which file is meant.
		taint: string &optional;
		secured: bool &default=F;
		## The next transfer will be told its data channel by the server.
		delayed: bool &default=F;
		next_size: count &default=0;
		## The last file that SIZE was asked about, and the answer.
		sized: string &optional;
		size: count &default=0;
		transfers: count &default=0;
		announcements: count &default=0;
		unused: count &default=0;
		pending: vector of Pending &default=vector();
		channel: Spillway::Channel &optional;
		last: Spillway::Command &optional;
	};
}
