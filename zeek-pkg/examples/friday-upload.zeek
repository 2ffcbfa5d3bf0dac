##! Bypasses one project's uploads to one partner, early on Fridays. Zeek reads the
##! path from a control channel in clear text. For an encrypted one, see
##! docs/how-to/bypass-encrypted-transfers.md.

@load spillway

redef Spillway::policies += {
	["project-x"] = Spillway::Policy(
		$local_nets=set(192.0.2.10/32),
		$remote_nets=set(198.51.100.0/24),
		$direction=Spillway::OUTBOUND,
		$paths=set("/data/genomics/project-x/"),
		$windows=set("Fri 02:00-08:00"),
		$grace=15min,
		$note="genomics core, ticket 4711"),
};
