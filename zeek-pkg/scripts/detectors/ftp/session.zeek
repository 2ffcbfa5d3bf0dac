##! Defines the state of one FTP or GridFTP control channel.

@load ../../policy/paths
@load ../../reports

module Spillway::FTP;

export {
	## A session with more unanswered commands than this is no longer followed.
	option max_pending_commands = 256;

	## A session is no longer followed if it announces more data channels than this in
	## a row without completing a transfer.
	option max_unused_channels = 64;

	## The address that stands for a client whose real address is not known.
	const unknown_host = 0.0.0.0;

	## A command that has had no final reply yet.
	type Pending: record {
		## The command's name, in upper case.
		verb: string;
		## The command's argument. A password is not kept.
		arg: string;
		## The time at which the command was seen.
		sent: time;
		## The command's number among the session's transfers, or 0 if it is no
		## transfer.
		serial: count &default=0;
		## The server has begun the transfer.
		started: bool &default=F;
		## The resolved path. It is set once no command ahead in the queue can
		## change it.
		path: Spillway::Path &optional;
	};

	## One control channel. Its creator sets the first six fields, and the login fields
	## if the login was reported.
	type Session: record {
		## The uid of the connection, or a unique id if the session is reported.
		uid: string;
		## The client's address.
		client: addr;
		## The server's address.
		server: addr;
		## The reporter of the session. It is unset if a sensor reads the session.
		source: Spillway::ReportSource &optional;
		## The encapsulation of the control channel's frames, if a sensor reads it.
		framing: Spillway::Framing &default=Spillway::Framing();
		## The longest time between an announcement and the moment at which Zeek
		## learns of it.
		report_delay: interval &default=0sec;
		## The reason why the session is no longer followed. It is unset until
		## then.
		unreadable: string &optional;
		## The session is no longer followed because it passed a limit.
		flooded: bool &default=F;
		## The reason why part of the session was missed, if it was. Its user and its
		## paths are then unknown, and a reply may answer a command that was not seen.
		missed: string &optional;
		## The server has sent its greeting.
		greeted: bool &default=F;
		## The server has accepted a login.
		logged_in: bool &default=F;
		## The account that the client named.
		user: string &optional;
		## The working directory.
		cwd: Spillway::Path &default=Spillway::Paths::unknown("", "unknown");
		## The reason why a path no longer identifies a file, as after a rename.
		taint: string &optional;
		## The session has asked for TLS on its data connections.
		secured: bool &default=F;
		## The server will announce the data channel in its reply to the next
		## transfer command.
		delayed: bool &default=F;
		## The declared size of the next file, or 0.
		next_size: count &default=0;
		## The file of the last SIZE command.
		sized: string &optional;
		## The server's answer to that command.
		size: count &default=0;
		## The number of transfer commands so far.
		transfers: count &default=0;
		## The number of data channels that have been reported so far.
		announcements: count &default=0;
		## The number of announcements since the last completed transfer.
		unused: count &default=0;
		## The commands that have had no final reply, oldest first.
		pending: vector of Pending &default=vector();
		## The current data channel.
		channel: Spillway::ChannelReport &optional;
		## The last finished transfer on that channel.
		last: Spillway::Command &optional;
	};
}
