# @TEST-DOC: A policy follows a file of 100,000 prefixes. A broken, half-written or missing file keeps the last good list, and says so.
# @TEST-EXEC: awk 'BEGIN { for ( i = 0; i < 100000; i++ ) printf "10.%d.%d.%d/25\n", i / 512, i / 2 % 256, i % 2 * 128 }' >many
# @TEST-EXEC: (cat many; printf '198.51.100.21\n198.51.100.128/25\n') >partners
# @TEST-EXEC: echo '# none' >watched
# @TEST-EXEC: timeout 120 zeek -b %INPUT >output
# @TEST-EXEC: btest-diff output

@load spillway

redef exit_only_after_terminate = T;
redef Spillway::Bridge::expected = F;

redef Spillway::policies += {
	["partners"] = Spillway::Policy($local_nets=set(192.0.2.0/24), $remote_nets=Spillway::nets_from("partners")),
	["watched"] = Spillway::Policy($local_nets=set(192.0.2.0/24), $remote_nets=Spillway::nets_from("watched"),
	                               $action=Spillway::INSPECT),
};

# Each edit has exactly one effect, which starts the next.
const edits = vector(
	"sed -i /198.51.100.21/d partners",
	"(cat many; printf 198.51.100.12) >new; mv new partners",
	": >partners",
	"rm partners",
	"(cat many; printf '198.51.100.21\\r\\n198.51.100.128/25') >new; mv new partners",
	"echo 10.195.79.128/25 >watched",
	"echo 10.195.79.128/2 >watched",
	"echo '# none' >watched");
global done = 0;
global started = 0;

event next_edit()
	{
	if ( done == |edits| )
		terminate();
	else
		{
		print "== " + edits[done];
		piped_exec(edits[++done - 1], "");
		}
	}

event Spillway::policy_ready()
	{
	for ( i, peer in vector(10.195.79.200, 198.51.100.21, 198.51.100.200) )
		Spillway::report_connection(Spillway::ConnectionReport($uid=cat(i), $start=network_time(), $established=T,
		    $triggers=set(Spillway::GRIDFTP_DATA),
		    $id=conn_id($orig_h=192.0.2.10, $orig_p=41000/tcp, $resp_h=peer, $resp_p=50000/tcp, $proto=6)));
	}

event Spillway::log_spillway(rec: Spillway::Info)
	{
	if ( rec$status == "ended" )
		return;

	print fmt("%s %s %s", rec$status, rec$resp_h, rec?$code && rec$code != "dry_run" ? rec$code : "");

	if ( ++started >= 3 )
		event next_edit();
	}

event Notice::log_notice(rec: Notice::Info)
	{
	print rec$msg;
	event next_edit();
	}
