"""Random sites, shunts and packets, drawn from few enough values that they often meet."""

from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address, ip_network

from hypothesis import strategies as st

from spillway.api.messages import Refusal
from spillway.backends.openflow.entries import ACK, FIN, RST, SYN
from spillway.config.schema import Config
from spillway.shunts.limits import admit
from support import sites
from support.model import ICMPV6, TCP, UDP, Packet, lan_port_of, lan_ports

PREFIXES = [
    "10.1.0.0/16",
    "10.2.0.0/23",
    "10.3.0.8/29",
    "10.4.0.1/32",
    "2001:db8:1::/48",
    "2001:db8:3::/64",
]
REMOTE = [ip_address(a) for a in ("198.51.100.20", "198.51.100.21", "2001:db8:2::20")]
PORTS = st.sampled_from([40000, 50000])
WAN = 20
TAPS = [1, 2]
FORWARDING = ("science-dmz", "inline")
MODES = (*FORWARDING, "passive")


@dataclass(frozen=True)
class Site:
    config: Config
    local: list
    requests: list

    @property
    def domain(self):
        return self.config.domains["campus"]


@st.composite
def configs(draw, modes=("science-dmz",)):
    lans = {}
    for prefix in draw(st.lists(st.sampled_from(PREFIXES), min_size=1, unique=True)):
        lans.setdefault(draw(st.integers(1, 3)), []).append(prefix)
    groups = {
        f"g{n}": {"sensors": {f"s{n}.{k}": 30 + 2 * n + k for k in range(draw(st.integers(1, 2)))}}
        for n in range(draw(st.integers(1, 5)))
    }
    flags = draw(st.sampled_from([True, True, False]))
    campus = {
        "switch": "border",
        "mode": (mode := draw(st.sampled_from(modes))),
        "sensor_groups": groups,
        "early_bypass": flags,
    }
    if mode == "passive":
        campus["tap_ports"] = draw(st.sampled_from([TAPS, "any"]))
        campus["local_prefixes"] = [prefix for prefixes in lans.values() for prefix in prefixes]
    else:
        campus["lan"] = [{"port": port, "prefixes": prefixes} for port, prefixes in lans.items()]
        campus["wan_port"] = WAN
    if mode == "science-dmz":
        campus["firewall"] = {"lan_port": 21, "wan_port": 22}
    return Config.model_validate(
        {
            "switches": {"border": {"dpid": 1, "tcp_flags": flags}},
            "domains": {"campus": campus},
            "clients": {"admin": {"role": "operator", "token_file": "admin.token"}},
        }
    )


@st.composite
def host_pairs(draw, local, anywhere=False):
    near = draw(st.sampled_from(local))
    others = [a for a in REMOTE + local * anywhere if a.version == near.version and a != near]
    return near, draw(st.sampled_from(others))


@st.composite
def requests(draw, local):
    near, far = draw(st.permutations(draw(host_pairs(local, anywhere=True))))
    ports = st.none() | PORTS
    flow = sites.flow(
        draw(ports), draw(ports), near, far, draw(st.sampled_from(["tcp", "tcp", "udp"]))
    )
    wide = ip_network((near, near.max_prefixlen - draw(st.sampled_from([0, 8]))), strict=False)
    choices = [sites.bypass(flow), sites.bypass(flow, mirror=True), sites.whitelist(flow)] * 3
    choices += [
        sites.block(flow),
        sites.block(str(wide)),
        sites.block(sites.flow(None, None, near, far, None)),
    ]
    return draw(st.sampled_from(choices))


@st.composite
def whole_sites(draw, shunts=6, modes=("science-dmz",)):
    config = draw(configs(modes))
    prefixes = config.domains["campus"].prefixes
    hosts = st.sampled_from(prefixes).flatmap(
        lambda p: st.integers(0, p.num_addresses - 1).map(p.__getitem__)
    )
    local = draw(st.lists(hosts, min_size=1, max_size=3, unique=True))
    admitted = []
    for request in draw(st.lists(requests(local), min_size=shunts // 2, max_size=shunts)):
        with suppress(Refusal):
            admit(config, config.clients["admin"], request)
            admitted.append(request)
    return Site(config, local, admitted)


@st.composite
def ip_packets(draw, site, anywhere=False):
    """Draw a packet from or to a local host, which arrives on the right port."""
    src, dst = draw(st.permutations(draw(host_pairs(site.local, anywhere))))
    icmp = 1 if src.version == 4 else ICMPV6
    return Packet(
        in_port=(lan_port_of(site.domain, src) or WAN)
        if site.domain.forwards
        else draw(st.sampled_from(TAPS)),
        src=src,
        dst=dst,
        proto=draw(st.sampled_from([TCP, TCP, TCP, UDP, icmp, 47])),
        src_port=draw(PORTS),
        dst_port=draw(PORTS),
        flags=draw(st.sampled_from([ACK, ACK | 8, SYN, SYN | ACK, FIN | ACK, RST, 0, SYN | FIN])),
        icmp_type=draw(st.sampled_from([1, 2, 3, 128])),
        fragment=draw(st.sampled_from([None, None, None, "first", "later"])),
        vlan=draw(st.sampled_from([None, 100])),
    )


@st.composite
def any_packets(draw, site):
    """Draw an IP packet, another frame, neighbour discovery, or a packet on the wrong port."""
    in_port = draw(
        st.sampled_from([*lan_ports(site.domain), WAN] if site.domain.forwards else TAPS)
    )
    packet = draw(ip_packets(site, anywhere=True))
    discovery = {"src": ip_address("fe80::1"), "dst": ip_address("ff02::1:ff00:1"), "proto": ICMPV6}
    others = [
        Packet(in_port, eth_type=draw(st.sampled_from([0x0806, 0x8809, 0x88CC])), multicast=True),
        Packet(in_port, **discovery, icmp_type=135, multicast=True),
        Packet(in_port, src=packet.src, dst=packet.dst, multicast=draw(st.booleans())),
    ]
    return draw(st.sampled_from([packet] * 4 + others))
