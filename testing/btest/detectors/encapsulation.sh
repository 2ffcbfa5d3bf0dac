# @TEST-DOC: No shunt is asked for on a connection whose frames the switch cannot match, and the log says why.
# @TEST-EXEC: sh -e %INPUT >decisions
# @TEST-EXEC: btest-diff decisions

cat >policies.zeek <<'END'
@load project-x
@load hosts
redef Spillway::threshold_bytes = 20000;
redef Spillway::policies += {
	["private"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $paths=set("/data/private"),
	                               $triggers=set(Spillway::FTP), $action=Spillway::BLOCK),
	["large"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $remote_ports=set("443"),
	                             $triggers=set(Spillway::THRESHOLD), $action=Spillway::WHITELIST),
};
END
echo 'event zeek_init() { Spillway::Bridge::early_allowed = F; }' >exact.zeek

# session FILE CONTROL-LAYERS DATA-LAYERS
session() {
    printf '%s\n' "wrap $2" login '> PORT 198,51,100,20,195,80' '< 200 OK' "> RETR $1" \
        "wrap $3" 'open D 192.0.2.10:41000 198.51.100.20:50000' '< 150 Go' 'D> *100'
}

allowed=/data/genomics/project-x/a

for layers in vlan s-vlan priority s-vlan,vlan vlan,vlan,vlan priority,vlan 9100 mpls vlan,mpls pppoe gre ip vxlan \
    "mpls none" "none mpls"; do
    name=$(echo "data-$layers" | sed 's/ /-answered-/')
    session $allowed none "$layers" >"$name"
    decide "$name" policies.zeek exact.zeek
done

# Nothing tells how the data will be wrapped until it comes.
session $allowed none s-vlan,vlan >early-data
session $allowed s-vlan,vlan s-vlan,vlan >early-both
# A dialogue in a tunnel must not open the firewall for the hosts that have its addresses outside.
session $allowed gre none >early-control
session /data/private/a none mpls >block
session /data/private/a gre none >block-control
session /data/private/a none "gre none" >block-half-plain
{ session $allowed none none && printf 'rewrap C gre\n> NOOP\n'; } >control-enters-a-tunnel
{ session $allowed none none && printf 'rewrap D gre\nD> *100\n'; } >data-enters-a-tunnel
printf 'wrap mpls\nopen A 192.0.2.10:41000 198.51.100.20:443\nA< *30000\n' >whitelist
printf 'wrap none pppoe\nudp A 192.0.2.10:41000 198.51.100.20:443\nrepeat 20 A> *1400 ; A< *10\n' >udp
printf 'wrap ipv6-options\nopen A [2001:db8:1::10]:41000 [2001:db8:2::20]:443\nA< *30000\n' >ipv6-options

for name in early-data early-both early-control block block-control block-half-plain control-enters-a-tunnel \
    data-enters-a-tunnel whitelist udp ipv6-options; do
    decide $name policies.zeek
done
