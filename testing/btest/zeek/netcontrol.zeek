# @TEST-DOC: NetControl's rules become shunts, and NetControl learns the outcome of each.
# @TEST-EXEC: decide quiet %INPUT >output
# @TEST-EXEC: zeek-cut rule_id cmd state entity msg <netcontrol.log | grep -v '^-' >>output
# @TEST-EXEC: zeek-cut note msg <notice.log >>output
# @TEST-EXEC: btest-diff output

@load spillway
@load spillway/netcontrol

global removable: string;

event NetControl::init_done()
	{
	event Spillway::Bridge::hello_v1("test", T, 86400.0);

	local id = conn_id($orig_h=192.0.2.10, $orig_p=41000/tcp, $resp_h=198.51.100.20, $resp_p=22/tcp);
	removable = NetControl::drop_address(198.51.100.66, 0sec, "scanner");
	NetControl::drop_address(198.51.100.53, 1hr, "refuse me");
	NetControl::drop_connection(id, 1hr, "expire me");
	NetControl::shunt_flow(flow_id($src_h=id$orig_h, $src_p=id$orig_p, $dst_h=id$resp_h, $dst_p=id$resp_p), 1hr);
	NetControl::whitelist_address(198.51.100.1, 1hr);
	}

event answer(id: string, note: string)
	{
	if ( note == "refuse me" )
		event Spillway::Bridge::refusal_v1(id, "request", "forbidden", "never_block");
	else
		event Spillway::Bridge::outcome_v1(id, "installed", "", "", 0);

	if ( note == "expire me" )
		event Spillway::Bridge::outcome_v1(id, "ended", "", "reached%20its%20deadline", 120);
	}

global scanner: string;

event Spillway::log_spillway(rec: Spillway::Info)
	{
	if ( rec$status == "requested" )
		event answer(rec$shunt_id, rec?$reason ? rec$reason : "");

	if ( rec$status == "requested" && rec$orig_h == 198.51.100.66 )
		scanner = rec$shunt_id;
	}

event NetControl::rule_added(r: NetControl::Rule, p: NetControl::PluginState, msg: string) &priority=-10
	{
	if ( r$id != removable )
		return;

	NetControl::remove_rule(r$id, "pardoned");
	event Spillway::Bridge::end_code_v1(scanner, "revoked", "pardoned");
	event Spillway::Bridge::outcome_v1(scanner, "ended", "", "revoked%20by%20zeek:%20pardoned", 0);
	}

# @TEST-START-FILE quiet
wait 1
# @TEST-END-FILE
