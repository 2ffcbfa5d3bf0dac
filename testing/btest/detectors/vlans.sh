# @TEST-DOC: A bypass or a whitelist covers the VLAN on which the transfer was approved, and a block covers all.
# @TEST-EXEC: sh -e %INPUT >decisions
# @TEST-EXEC: btest-diff decisions

cat >policies.zeek <<'END'
@load hosts
redef Spillway::threshold_bytes = 20000;
redef Spillway::policies += {
	["x"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $paths=set("/data/x/")),
	["private"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $paths=set("/data/private"),
	                               $triggers=set(Spillway::FTP), $action=Spillway::BLOCK),
	["large"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $remote_ports=set("443"),
	                             $triggers=set(Spillway::THRESHOLD), $action=Spillway::WHITELIST),
};

module Spillway;

# This prints the match that the controller would be asked for, beside the log's column.
hook log_policy(rec: Info, id: Log::ID, filter: Log::Filter)
	{
	if ( rec$status != "requested" )
		return;

	local m = shunts[rec$shunt_id]$request$match;
	print fmt("match: %s, column: %s", m?$vlan ? cat(m$vlan) : "any", rec?$vlan ? cat(rec$vlan) : "-");
	}
END
echo 'event zeek_init() { Spillway::Bridge::early_allowed = F; }' >exact.zeek

# session FILE CONTROL-LAYERS DATA-LAYERS PEER
session() {
    printf '%s\n' "wrap $2" login "> EPRT |1|$4|50000|" '< 200 OK' "> RETR $1" \
        "wrap $3" "open D 192.0.2.10:41000 $4:50000" '< 150 Go' 'D> *100'
}

session /data/x/a none none 198.51.100.20 >untagged
session /data/x/a vlan vlan 198.51.100.20 >tagged
session /data/x/a priority priority 198.51.100.20 >priority-only
session /data/x/a "vlan vlan-11" "vlan-11 vlan" 198.51.100.20 >directions-differ
session /data/x/a vlan vlan-11 198.51.100.21 >third-party
session /data/private/a vlan vlan 198.51.100.20 >block

for name in two-vlans untagged tagged priority-only directions-differ third-party block; do
    decide $name policies.zeek exact.zeek
done

echo "With early shunts:"

for name in two-vlans tagged third-party; do
    decide $name policies.zeek
done

printf 'wrap vlan\nopen A 192.0.2.10:41000 198.51.100.20:443\nA< *30000\n' >large
printf 'wrap vlan none\nopen A 192.0.2.10:41000 198.51.100.20:443\nA< *30000\n' >large-directions-differ
decide large policies.zeek
decide large-directions-differ policies.zeek
