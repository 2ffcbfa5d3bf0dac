##! Describes the site's policies and settings for `spillway estimate`.

module Spillway;

type EstimateSite: record {
	threshold_bytes: count;
	threshold_time: double;
	idle_timeout: double;
	local_hosts: set[subnet];
	remote_hosts: set[subnet];
	switched_off: set[string];
	unanswerable: table[string] of vector of string;
};

function unanswerable_conditions(p: Policy): vector of string
	{
	local fields = values_of(p);
	local found: vector of string;

	# conn.log gives the volume and the handshake. It does not give what other detectors would see.
	if ( ! ( triggers_of(p) <= set(THRESHOLD, HANDSHAKE) ) && ( grants(p$action) || p?$triggers ) )
		found += "triggers";

	for ( _, field in vector("users", "paths", "server_names", "subjects", "experiments", "activities") )
		if ( field in fields )
			found += field;

	return found;
	}

event policy_ready() &priority=-10
	{
	local off = copy(disabled_policies);
	local site = EstimateSite($threshold_bytes=threshold_bytes, $threshold_time=|threshold_time|,
	                          $idle_timeout=|idle_timeout|, $local_hosts=local_hosts, $remote_hosts=remote_hosts,
	                          $switched_off=set(), $unanswerable=table());

@ifdef ( spillway_observed_policies )
	off += spillway_observed_policies;
@endif

	for ( name, p in policies )
		{
		if ( name in off && grants(p$action) )
			add site$switched_off[name];

		if ( |unanswerable_conditions(p)| > 0 )
			site$unanswerable[name] = unanswerable_conditions(p);
		}

	event SpillwayQuestion::reply(to_json(site));
	}
