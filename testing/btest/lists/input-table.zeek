# @TEST-DOC: A global set that the site's own input stream changes ends the shunts that it has lost.
# @TEST-EXEC: printf '#fields\tnet\n198.51.100.20/32\n198.51.100.21/32\n' >peers
# @TEST-EXEC: timeout 60 zeek -b %INPUT >output
# @TEST-EXEC: btest-diff output

@load spillway

redef exit_only_after_terminate = T;
redef Spillway::Bridge::expected = F;

type Index: record { net: subnet; };
global peers = set(203.0.113.0/24);

redef Spillway::policies += {
	["peers"] = Spillway::Policy($local_nets=set(192.0.2.0/24), $remote_nets=peers),
};

event zeek_init()
	{
	Input::add_table(Input::TableDescription($source="peers", $name="peers", $idx=Index, $destination=peers));
	Spillway::report_connection(Spillway::ConnectionReport($uid="C", $start=network_time(), $established=T,
	    $triggers=set(Spillway::GRIDFTP_DATA),
	    $id=conn_id($orig_h=192.0.2.10, $orig_p=41000/tcp, $resp_h=198.51.100.21, $resp_p=50000/tcp, $proto=6)));
	}

event Spillway::log_spillway(rec: Spillway::Info)
	{
	if ( rec$status == "declined" )
		return;

	print rec$status;

	if ( rec$status == "ended" )
		terminate();
	else if ( rec$status == "requested" )
		{
		piped_exec("sed -i /21/d peers", "");
		Input::force_update("peers");
		}
	}
