"""Configs of borders, and the packets that a routing firewall would pass on them."""

from dataclasses import replace
from ipaddress import ip_address

from spillway.backends.openflow.entries import ACK, SYN
from support import sites
from support.model import Packet

_CABLING = sites.TOML[sites.TOML.index("lan = [") : sites.TOML.index("sensor_groups.a")]
_PREFIXES = 'prefixes = ["192.0.2.0/24", "2001:db8:1::/48"]'
LAN = f"lan = [{{ port = 1, {_PREFIXES} }}]"
NODES = 'transfer_nodes = ["192.0.2.8/29", "2001:db8:1::10"]'
# These are the MAC addresses of the local host, the firewall's two sides and the WAN's router.
HOST, INSIDE, OUTSIDE, ROUTER = (f"02:00:00:00:00:0{n}" for n in range(1, 5))


def border(*lines):
    """Return the usual config with these keys in place of its cabling."""
    return sites.TOML.replace(_CABLING, "".join(f"{line}\n" for line in lines))


def link(name, *lines):
    return "".join(f"links.{name}.{line}\n" for line in lines).strip()


def firewall(lan=4, wan=5, more="routed = true"):
    return f"firewall = {{ lan_port = {lan}, wan_port = {wan}{', ' * bool(more)}{more} }}"


ROUTED = border(LAN, "wan_port = 3", firewall(), NODES)
CONFIGURED = ROUTED.replace(
    "routed = true",
    f'routed = true, lan_mac = "{INSIDE}", wan_mac = "{OUTSIDE}", '
    f'next_hops = {{ "0.0.0.0/0" = "{ROUTER}", "192.0.2.10" = "{HOST}" }}',
)
# The LAN, the WAN and the firewall's outside have a VLAN each, and the WAN shares the LAN's port.
TRUNKS = border(
    f"lan = [{{ port = 1, vlan = 10, {_PREFIXES} }}]",
    "wan_port = 1",
    "wan_vlan = 20",
    firewall(4, 4, "lan_vlan = 0, wan_vlan = 30"),
)
AGGREGATE = border(LAN, "wan_port = [3, 9]", firewall(more=""))
TWO_UPLINKS = border(
    NODES,
    link("research", LAN, "wan_port = 3", firewall()),
    link("commodity", LAN, "wan_port = 9", firewall(4, 2)),
)
SECOND_SWITCH = '[switches.west]\ndpid = "02"\n'


def two_switches(*keys, more="routed = true"):
    each = LAN, "wan_port = 3", firewall(more=more)
    links = link("east", *each), link("west", 'switch = "west"', *each)
    return SECOND_SWITCH + border(*keys, *links)


def handshake(port=40000, local="192.0.2.10", remote="198.51.100.20", router=ROUTER, seq=1):
    """Return a SYN and its SYN-ACK on `ROUTED`, each going into the firewall and coming out."""
    hosts = {"src": ip_address(local), "dst": ip_address(remote), "src_port": port}
    syn = Packet(1, **hosts, flags=SYN, dst_mac=INSIDE, src_mac=HOST)
    answer = replace(syn.answer(3), flags=SYN | ACK, dst_mac=OUTSIDE, src_mac=router)
    return [
        syn,
        replace(syn, in_port=5, dst_mac=router, src_mac=OUTSIDE, seq=seq),
        answer,
        replace(answer, in_port=4, dst_mac=HOST, src_mac=INSIDE),
    ]


def data(**options):
    """Return the same four packets as `handshake`, from later in the connection."""
    return [replace(packet, flags=ACK) for packet in handshake(**options)]
