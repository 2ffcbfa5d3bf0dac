"""The rules that make the firewall check a new connection which reuses an old one's ports.

The firewall does not see a bypassed connection close, so its entry stays. Conntrack calls a SYN on
those ports established, and the usual first rule would accept it unchecked. These rules drop that
SYN, and look up its retransmission in a separate zone, where it is new. If the site's rules accept
it, the connection continues in the old entry, which has recorded the first SYN. If they refuse it,
the entry is unchanged, because the old connection may only be idle.

The kernel does all of this, so it also works for replicas, and while the agent or the controller is
down.
"""

TABLE = "spillway_reopening"
ZONE = 0x5357
RULE_COUNT = 7

_SYN = "tcp flags & (syn | ack) == syn"
_IPV4 = "ip saddr . tcp sport . ip daddr . tcp dport"
_IPV6 = "ip6 saddr . tcp sport . ip6 daddr . tcp dport"
# While a set is full, every such SYN is dropped.
_SET = "flags dynamic, timeout; timeout 70s; size 65536;"

RULES = f"""
add table inet {TABLE}
delete table inet {TABLE}
table inet {TABLE} {{
    set ipv4 {{ type ipv4_addr . inet_service . ipv4_addr . inet_service; {_SET} }}
    set ipv6 {{ type ipv6_addr . inet_service . ipv6_addr . inet_service; {_SET} }}
    chain first_syn {{
        type filter hook forward priority filter - 10;
        {_SYN} ct state established ct direction original ct status & (snat | dnat) == 0 goto note
    }}
    chain note {{
        update @ipv4 {{ {_IPV4} }}
        update @ipv6 {{ {_IPV6} }}
        counter drop
    }}
    chain second_syn {{
        type filter hook prerouting priority raw - 10;
        {_SYN} {_IPV4} @ipv4 delete @ipv4 {{ {_IPV4} }} ct zone set {ZONE}
        {_SYN} {_IPV6} @ipv6 delete @ipv6 {{ {_IPV6} }} ct zone set {ZONE}
    }}
    # conntrackd would take the events of the zone's entry for those of the real one.
    chain no_events {{
        type filter hook prerouting priority mangle - 10;
        {_SYN} ct zone {ZONE} ct event set label
    }}
}}
"""
