# @TEST-DOC: A spelling that would not follow its option or file fails the check, which names the one that does.
# @TEST-EXEC: sh %INPUT >output
# @TEST-EXEC: btest-diff output

echo 198.51.100.0/24 >nets
try() {
    printf '@load hosts\n%s\nredef Spillway::policies += { ["p"] = Spillway::Policy($local_nets=campus, %s) };\n' "$1" "$2" >try.zeek
    zeek -b -a try.zeek spillway/check >said 2>&1 && echo "passes: $2" || sed 's/.*: Spillway/Spillway/' said
}

peers='option peers = set(203.0.113.0/24);'
try "$peers" '$remote_nets=peers'
try "$peers" '$remote_nets=partner'
try "$peers" '$remote_nets=peers | partner'
try "$peers" '$remote_nets=copy(peers)'
try 'option peer = 203.0.113.0/24;' '$remote_nets=set(peer)'
try 'option folder = "/data";' '$remote_nets=partner, $paths=set(folder)'
try 'option last_day = "2031-01-01";' '$remote_nets=partner, $expires=last_day'
try 'option peers = partner;' '$remote_nets=peers'
try 'option peers = copy(partner);' '$remote_nets=peers'
try 'global peers: set[subnet];' '$remote_nets=peers'
try 'redef Site::local_nets += { 192.0.2.0/24 };' '$remote_nets=partner'
try '' '$remote_nets=Spillway::nets_from("nets")'
try '' '$remote_nets=Spillway::nets_from("nets") | partner'
try '' '$remote_nets=partner, $paths=Spillway::users_from("nets")'
try '' '$remote_nets=Spillway::nets_from("/no/such/list")'
