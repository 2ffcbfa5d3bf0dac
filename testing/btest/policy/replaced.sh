# @TEST-DOC: However one policy comes to replace another, Zeek refuses to start, and so does the check that zeekctl runs.
# @TEST-EXEC: sh %INPUT >output
# @TEST-EXEC: btest-diff output

hosts='$local_nets=campus, $remote_nets=partner'
inspect="Spillway::Policy($hosts, \$action=Spillway::INSPECT)"
bypass="Spillway::Policy($hosts)"
add='redef Spillway::policies +='

said() {
    zeek -b "$@" >said 2>&1 && echo "passes$(cat said)" || sed 's/.*: Spillway policy/Spillway policy/' said
}

try() {
    printf '@load hosts\n%s\n' "$2" >try.zeek
    checked=$(said -a try.zeek spillway/check)
    echo "$1: $checked"
    [ "$(said try.zeek)" = "$checked" ] || echo "but at start: $(said try.zeek)"
}

try "one block" "$add { [\"p\"] = $inspect, [\"p\"] = $bypass };"
try "a later block" "$add { [\"a\"] = $bypass }; $add { [\"b\"] = $bypass, [\"p\"] = $inspect, [\"c\"] = $bypass, [\"p\"] = $bypass };"
try "bare records" "$add { [\"p\"] = [$hosts, \$action=Spillway::INSPECT], [\"p\"] = [$hosts] };"
try "a table of its own" "const own = table([\"p\"] = $inspect, [\"p\"] = $bypass); $add own;"
try "table()" "$add table([\"p\"] = $inspect, [\"p\"] = $bypass);"
try "= with the same name" "$add { [\"p\"] = $inspect }; redef Spillway::policies = { [\"p\"] = $bypass };"
try "= with another name" "$add { [\"p\"] = $inspect }; redef Spillway::policies = { [\"q\"] = $bypass };"
try "= with nothing" "$add { [\"p\"] = $inspect }; redef Spillway::policies = table(); $add { [\"q\"] = $bypass };"
try "= with a table of its own" "$add { [\"p\"] = $inspect }; const own = table([\"p\"] = $bypass); redef Spillway::policies = own;"
try "-= and +=" "const p = $inspect; $add { [\"p\"] = p }; redef Spillway::policies -= { [\"p\"] = p }; $add { [\"p\"] = $bypass };"

try "two names" "$add { [\"p\"] = $inspect, [\"q\"] = [$hosts] }; $add table([\"r\"] = $bypass);"
try "one policy under two names" "const p = $bypass; $add { [\"p\"] = p, [\"q\"] = p };"
try "= first" "redef Spillway::policies = { [\"p\"] = $inspect }; $add { [\"q\"] = $bypass };"
