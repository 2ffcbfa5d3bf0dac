##! Defines the request that the rest of the package passes to the lifecycle.

@load ../transfer

module Spillway;

export {
	## The traffic that a shunt covers: either a prefix, or two hosts and perhaps their
	## ports.
	type Match: record {
		## The addresses to block. If this is set, the other fields are not.
		prefix: subnet &optional;
		## The transport protocol.
		proto: transport_proto &default=unknown_transport;
		## The host that opens the connection.
		orig_h: addr &optional;
		## The source port. It is unset if the shunt covers any.
		orig_p: port &optional;
		## The host that accepts the connection.
		resp_h: addr &optional;
		## The destination port.
		resp_p: port &optional;
		## The VLAN, or 0 for untagged frames. It is unset if the shunt covers any.
		vlan: count &optional;
	};

	## The control channel that authorised a watched shunt. The controller ends the
	## shunt when Zeek can no longer see that channel.
	type Watch: record {
		## The control channel's client.
		client: addr;
		## The control channel's server.
		server: addr;
		## The time from which Zeek must have seen the channel without a break.
		since: time;
		## The reporter's feed that carries the channel, or "" if a sensor reads
		## it.
		feed: string &default="";
	};

	## The shunt to ask the controller for.
	type ShuntRequest: record {
		## What the switch does with the traffic.
		action: Action;
		## The traffic that the shunt covers.
		match: Match;
		## The shunt ends when it has carried nothing for this long. 0 sets no such
		## limit.
		idle_timeout: interval &default=0sec;
		## The shunt is a block with no deadline.
		permanent: bool &default=F;
		## The switch still copies the traffic to the sensors.
		mirror: bool &default=F;
		## The shunt is for every connection of a service.
		service: bool &default=F;
		## The control channel that the shunt depends on, if it is watched.
		watch: Watch &optional;
		## The name of the policy that decided.
		policy: string &default="";
		## The account that logged in.
		user: string &default="";
		## The path of the file.
		path: string &default="";
		## Free text for the operator.
		note: string &default="";
		## The facts by which a later Zeek can judge the shunt again.
		facts: string &default="";
	};
}
