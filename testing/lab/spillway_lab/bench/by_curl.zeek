##! This is the baseline of `spillway bench reaction`. The package decides on
##! the campus host's transfers as usual, but there is no bridge. Zeek runs curl
##! for each flow through Exec::run, as SciPass's script does.

@load base/utils/exec
@load spillway

redef Spillway::Bridge::expected = F;

redef Spillway::policies += {
	["project-x"] = Spillway::Policy(
		$local_nets=set(192.0.2.200/32),
		$remote_nets=set(198.51.100.0/24),
		$direction=Spillway::OUTBOUND,
		$paths=set("/run/lab/data/project-x/")),
};

event Spillway::log_spillway(rec: Spillway::Info)
	{
	if ( rec$status != "requested" )
		return;

	local ends = fmt("\"orig_h\":\"%s\",\"resp_h\":\"%s\",\"resp_p\":%d", rec$orig_h, rec$resp_h, rec$resp_p);
	local body = fmt("{\"action\":\"bypass\",\"match\":{\"proto\":\"tcp\",%s}}", ends);
	local curl = Exec::Command($cmd=fmt("curl -q -sS --fail-with-body --noproxy '*' -X PUT -H @headers -d '%s' %s%s",
	                                    body, "http://127.0.0.1:8653/api/v1/shunts/", rec$shunt_id));

	when [curl] ( local result = Exec::run(curl) )
		{
		if ( result$exit_code != 0 )
			Reporter::error(fmt("curl failed: %s", result));
		}
	}
