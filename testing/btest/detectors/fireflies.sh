# @TEST-DOC: A firefly from one of a flow's ends tags it, either way round, and a policy can go by the tag's numbers or names.
# @TEST-EXEC: sh %INPUT >output 2>&1
# @TEST-EXEC: btest-diff output

# policy FIELDS [SCRIPT]
policy() {
    printf '@load hosts\n%s\nredef Spillway::policies += { ["p"] = Spillway::Policy(%s) };\n' "${2:-}" \
        "\$local_nets=campus, \$remote_nets=partner, $1" >site.zeek
    echo "# $1"
}
# firefly EXPERIMENT [STATE [FLOW]]
firefly() {
    printf 'F> <134>1 - dtn xrootd - firefly-json - {"flow-lifecycle": {"state": "%s"}, ' "${2:-start}"
    printf '"context": {"experiment-id": %s, "activity-id": 4}, "flow-id": {"protocol": "tcp", %s}}\n' "$1" \
        "${3:-\"src-ip\": \"192.0.2.10\", \"src-port\": 443, \"dst-ip\": \"198.51.100.20\", \"dst-port\": 41000}"
}
try() {
    name=$1
    shift
    printf '%s\n' 'udp F 192.0.2.10:30000 198.51.100.20:10514' "$@" 'A< *100' 'wait 11' >"$name"
    decide "$name" ./site.zeek
}
open='open A 198.51.100.20:41000 192.0.2.10:443'

policy '$experiments=set("2"), $activities=set("4")'
decide xrootd-get-firefly ./site.zeek
zeek-cut status experiment activity <spillway.log
decide xrootd-get ./site.zeek
try after "$open" "$(firefly 2)"
try before "$(firefly 2)" "$open"
try turned "$open" "$(firefly 2 ongoing '"dst-ip":"::ffff:192.0.2.10","dst-port":443,"src-ip":"198.51.100.20","src-port":41000')"
try changed "$open" "$(firefly 2)" 'A< *100' "$(firefly 3 ongoing)"
try only-an-end "$open" "$(firefly 2 end)"
try from-a-third-host 'udp F 192.0.2.11:30000 198.51.100.20:10514' "$open" "$(firefly 2)"
try damaged "$open" "$(firefly '"x"')" "$(firefly 99999999999999999999999)" 'F> firefly-json {"src-ip":' \
    "$(firefly 2 start '"src-ip":"1.2.3","src-port":443,"dst-ip":"198.51.100.20","dst-port":41000')" \
    "$(firefly 2 start '"src-ip":"192.0.2.10","src-port":65979,"dst-ip":"198.51.100.20","dst-port":41000')"
try in-a-tunnel 'wrap gre' "$open" "$(firefly 2)"
sed -i 's/$remote_nets=partner/$remote_nets=set(198.51.100.64\/26)/' site.zeek
try another-peer "$open" "$(firefly 2)"

printf '\357\273\277{"version": 1, "experiments": [\r\n%s,\r\n%s]}\r\n' \
    '{"expName": "atlas", "expId": 2, "activities": [{"activityName": "Data Challenge", "activityId": 4}]}' \
    '{"expName": "cms", "expId": 3, "activities": [{"activityName": "Debug", "activityId": 4}]}' >registry.json
registry='redef Spillway::scitag_registry = "registry.json";'

policy '$experiments=set("ATLAS", "cms"), $activities=set("data challenge")' "$registry"
try named "$open" "$(firefly 2)"
try another-experiments-activity "$open" "$(firefly 3)"

complaints() {
    zeek -C -r named.pcap ./site.zeek 2>&1 | grep -o 'Spillway.*'
    zeek-cut status code <spillway.log
}
policy '$experiments=set("atlsa")' "$registry"
complaints
echo '{"experiments": [{"expName": "atlas"' >registry.json
policy '$experiments=set("atlas")' "$registry"
complaints
rm registry.json
zeek -a ./site.zeek spillway/check 2>&1 | grep -o 'Spillway.*'
policy '$experiments=set("atlas")'
zeek -a ./site.zeek spillway/check 2>&1 | grep -o 'Spillway.*'
