##! The policies that tests/ checks. Put your site's own in their place.

@load spillway

redef Spillway::policies += {
	["project-x"] = Spillway::Policy(
		$local_nets=set(192.0.2.10/32),
		# Under zeekctl, give a path such as "/etc/spillway/partners.txt".
		$remote_nets=Spillway::nets_from(@DIR + "/partners.txt"),
		$direction=Spillway::OUTBOUND,
		$paths=set("/data/project-x/"),
		$windows=set("Fri 02:00-08:00")),

	["guests"] = Spillway::Policy(
		$local_nets=set(192.0.2.0/24),
		$remote_nets=set(0.0.0.0/0, [::]/0),
		$users=set("guest"),
		$action=Spillway::INSPECT),
};
