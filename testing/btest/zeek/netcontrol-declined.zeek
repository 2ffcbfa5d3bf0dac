# @TEST-DOC: NetControl gets no shunt on a connection that the switch cannot match, and cannot hide a control channel, standalone or in a cluster.
# @TEST-PORT: PORT
# @TEST-EXEC: run-cluster two-workers %INPUT >cluster
# @TEST-EXEC: btest-diff cluster
# @TEST-EXEC: zeek -C -r worker-1.pcap %INPUT | sort >standalone
# @TEST-EXEC: cmp cluster standalone
# @TEST-EXEC: test "$(zeek-cut category msg <manager/netcontrol.log | grep -c '^NetControl::ERROR.*cannot match')" = 6

@load spillway
@load spillway/netcontrol

redef Spillway::worker_poll_timeout = 1min;

function shunt(id: conn_id)
	{
	NetControl::shunt_flow(flow_id($src_h=id$resp_h, $src_p=id$resp_p, $dst_h=id$orig_h, $dst_p=id$orig_p), 1hr);
	}

event ftp_request(c: connection, command: string, arg: string)
	{
	if ( command == "PASS" )
		shunt(c$id);
	}

event connection_established(c: connection)
	{
	if ( c$id$resp_p == 22/tcp )
		NetControl::drop_connection(c$id, 1hr);

	if ( c$id$resp_p == 443/tcp )
		shunt(c$id);
	}

global rows = 0;

event Spillway::log_spillway(rec: Spillway::Info)
	{
	print rec$orig_p, rec$resp_p, rec$status, rec?$reason ? rec$reason : rec$action;

	if ( ++rows == 11 && Cluster::is_enabled() )
		terminate();
	}

# @TEST-START-FILE worker-2
open END 203.0.113.1:1 203.0.113.2:1
# @TEST-END-FILE

# @TEST-START-FILE worker-1
wrap vlan
open A 192.0.2.10:41000 198.51.100.20:22
open A 192.0.2.10:41000 198.51.100.20:443
wrap s-vlan,vlan
open A 192.0.2.10:41001 198.51.100.20:22
wrap mpls
open A 192.0.2.10:41002 198.51.100.20:22
wrap gre
open A 192.0.2.10:41003 198.51.100.20:22
open A 192.0.2.10:41003 198.51.100.20:443
wrap mpls none
open A 192.0.2.10:41004 198.51.100.20:22
open A 192.0.2.10:41004 198.51.100.20:443
wrap none mpls
open A 192.0.2.10:41005 198.51.100.20:22
open A 192.0.2.10:41005 198.51.100.20:443
wrap none
login
open END 203.0.113.1:1 203.0.113.2:1
# @TEST-END-FILE
