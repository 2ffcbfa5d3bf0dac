# @TEST-DOC: A policy that is malformed or can never match fails `zeek -a`, by name.
# @TEST-EXEC: sh %INPUT >output
# @TEST-EXEC: btest-diff output

try() {
    printf '@load hosts\nredef Spillway::policies %s { ["p"] = Spillway::Policy(%s) };\n' "${2:-+=}" "$1" >try.zeek
    zeek -b -a ${3:-} try.zeek >said 2>&1 && echo "passes: $1" || sed 's/.*: Spillway policy/Spillway policy/' said
}

hosts='$local_nets=campus, $remote_nets=partner'

try "$hosts"
try '$local_nets=campus'
try '$local_nets=campus' =
try '$local_nets=set(192.0.2.0/24), $remote_nets=set([2001:db8::]/32)'
try '$local_nets=set(192.0.2.0/24), $remote_nets=set(192.0.2.0/25)'
try "$hosts"', $paths=set("data/x")'
try "$hosts"', $paths=set("/data/*")'
try "$hosts"', $paths=set("/data/données")'
try "$hosts"', $paths=set("/data/données"), $action=Spillway::INSPECT'
try "$hosts"', $paths=set()'
try "$hosts"', $triggers=set()'
try "$hosts"', $paths=set("/data"), $triggers=set(Spillway::XROOTD)'
try "$hosts"', $server_names=set("a"), $triggers=set(Spillway::IPERF3)'
try "$hosts"', $windows=set("Fry 02:00-08:00")'
try "$hosts"', $local_ports=set("51000-50000")'
try "$hosts"', $remote_ports=set("http")'
try "$hosts"', $local_ports=set("20"), $remote_ports=set("21")'
try "$hosts"', $expires="2027-02-30"'
try "$hosts"', $grace=5min'
try "$hosts"', $mirror=T, $action=Spillway::WHITELIST'
service="$hosts"', $scope=Spillway::SERVICE'
try "$service"
try "$service"', $action=Spillway::BLOCK'
try "$service"', $direction=Spillway::INBOUND'
try "$service"', $server_names=set("a")'
try "$service"', $local_ports=set("1"), $remote_ports=set("2")'
try "$service"', $triggers=set(Spillway::GRIDFTP_DATA)'
try "$hosts"', $triggers=set(Spillway::HANDSHAKE)'
try '$local_nets=campus, $remote_nets=set([::]/0), $local_ports=set("22"), $triggers=set(Spillway::HANDSHAKE)'
printf '@load hosts\nredef Spillway::policies += { ["p"] = Spillway::Policy(%s) };\n' "$hosts" >first.zeek
try "$hosts" += ./first.zeek
