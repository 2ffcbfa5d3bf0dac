# @TEST-DOC: A list reads the same however it was saved, or gets a message that names the cause.
# @TEST-EXEC: sh %INPUT >output 2>&1
# @TEST-EXEC: btest-diff output

show() {
    zeek -b show.zeek "kind=$1" 2>&1 | sed 's/.*cannot use the list list: //; s/\. Until it is mended.*//' | grep -v 'termination signal'
}

same() {
    kind=$1
    printf "$2" >list
    show $kind | tee clean
    shift 2

    for text; do
        printf "$text" >list
        show $kind | cmp -s - clean || { echo "differs: $text"; show $kind; }
    done
}

same nets '198.51.100.0/24\n203.0.113.5\n2001:db8:2::/48\n' \
    '\357\273\277198.51.100.0/24\r\n203.0.113.5\r\n2001:DB8:2::/48' \
    '198.51.100.0/24\r203.0.113.5/32\r[2001:db8:2::]/48\r' \
    'IPv4 or IPv6 prefix,Owner\r\n198.51.100.0/24,"Smith, J"\r\n,\r\n203.0.113.5,\r\n2001:db8:2::/48,Universit\351\r\n' \
    '"Network";"Owner"\n"198.51.100.0/24";"a"\n"203.0.113.5";"b"\n"2001:db8:2::/48";"c"\n;\n' \
    '#fields\tnet\n\n  198.51.100.0/24\t# a\n203.0.113.5  # b, 10.0.0.1\n203.0.113.5\n2001:db8:2::/48 \n\n'
printf '198.51.100.0/24\r\n203.0.113.5\r\n2001:db8:2::/48\r\n' | iconv -t UTF-16 >list
show nets | cmp - clean
same users 'alice\nBob\n' '\357\273\277User name,Team\r\nalice,x\r\n"Bob",y' '# people\n alice \nBob # since May\n'
same paths '/data/a b\n"/data/c,d"\n/data/e#f\n' 'Directory\tOwner\r\n/data/a b\tx\r\n"/data/c,d"\ty\r\n/data/e#f\r\n'
same nets '# none\n' 'Network\r\n'

for text in '' '\r\n' '10.0.0.0/8\n203.0.113.0/2' '10.0.0.0/8\nhost.example.org\n' '10.0.0.0/33\n' '10.0.0.0/8x\n' \
    '10.0.0.0/8, 10.1.0.0/16\n' 'a,10.0.0.0/8\n' '10.0.0.0/8\n,10.1.0.0/16\n' 'PK\003\004\000\000\n' '10.0.0.0/8\nnone\n'; do
    printf "$text" >list
    show nets
done

for text in '/data\ndata/x\n' '/data/*\n' '/donn\303\251es\n' '"/data/a\n' '/data/a;/data/b\n'; do
    printf "$text" >list
    show paths
done

rm list
show nets

# @TEST-START-FILE show.zeek
@load spillway

redef exit_only_after_terminate = T;
redef Spillway::Bridge::expected = F;
const kind = "" &redef;
global members: any;

event zeek_init() &priority=200
	{
	if ( kind == "nets" )
		members = Spillway::nets_from("list");
	else
		members = kind == "users" ? Spillway::users_from("list") : Spillway::paths_from("list");
	}

event Spillway::policy_ready()
	{
	local entries: vector of string;

	if ( kind == "nets" )
		for ( net in members as set[subnet] )
			entries += cat(net);
	else
		for ( name in members as set[string] )
			entries += name;

	sort(entries, strcmp);
	print entries;
	terminate();
	}
# @TEST-END-FILE
