"""The lab's five borders, as plain values: switches, cables and routed links.

The guide has a picture of each, and `borders/` has their configs.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

BRIDGE, SECOND_BRIDGE = "border", "border-2"
# These are the names of the routers' hosts.
FIREWALL, WAN_ROUTER, CORE = "firewall", "wan-router", "core"


class Cable(NamedTuple):
    # This is the interface at the switch's end.
    name: str
    port: int
    # The far end is `interface` on `host`, or beside the switch if that is None.
    host: str | None
    interface: str


class Switch(NamedTuple):
    name: str
    dpid: int
    cables: Sequence[Cable]
    # Each link aggregate has a name, and the names of its cables.
    bonds: Mapping[str, Sequence[str]] = {}

    @property
    def ports(self) -> dict[str, int]:
        return {cable.name: cable.port for cable in self.cables}


class Adapter(NamedTuple):
    """An Open vSwitch bridge that tags or bonds for a host, since many kernels can do neither."""

    name: str
    # These are far ends of a switch's cables. One is a trunk, and several are a bond.
    uplinks: Sequence[str]
    host: str
    # Each of the host's interfaces has a VLAN, or None if it is untagged.
    vlans: Mapping[str, int | None]

    @property
    def cables(self) -> dict[str, str]:
        """Return the bridge's port for each of the host's interfaces."""
        return {interface: f"{self.name}-{n}" for n, interface in enumerate(self.vlans, 1)}


class Link(NamedTuple):
    """A routed way to the outside. The core's and the WAN router's interfaces have its name."""

    name: str
    switch: str
    # These are the firewall's interfaces.
    inside: str
    outside: str


class Topology(NamedTuple):
    switches: Sequence[Switch]
    # A bridging firewall has no links.
    links: Sequence[Link] = ()
    adapters: Sequence[Adapter] = ()
    # If this is true, the local hosts are behind a core router.
    has_core: bool = False


SENSORS = "sensor-a", "sensor-b"
_HOSTS = Cable("lan-dtn", 1, "dtn", "eth0"), Cable("lan-campus", 2, "campus", "eth0")
_TAPS = Cable("tap-a", 6, None, "sensor-a"), Cable("tap-b", 7, None, "sensor-b")
_FIREWALL = Cable("fw-lan", 4, FIREWALL, "inside"), Cable("fw-wan", 5, FIREWALL, "outside")
_UPLINK = Link("uplink", BRIDGE, "inside", "outside")
_EAST = Link("east", BRIDGE, "inside", "outside")
_WEST = Link("west", SECOND_BRIDGE, "inside-2", "outside-2")


def bridged(firewall_cables: Sequence[Cable] = _FIREWALL) -> Topology:
    cables = *_HOSTS, Cable("wan", 3, "remote", "eth0"), *_TAPS, *firewall_cables
    return Topology([Switch(BRIDGE, 1, cables)])


def _routed() -> Topology:
    cables = *_HOSTS, Cable("wan", 3, WAN_ROUTER, _UPLINK.name), *_FIREWALL, *_TAPS
    return Topology([Switch(BRIDGE, 1, cables)], [_UPLINK])


def _one_armed() -> Topology:
    trunks = Cable("wan", 3, None, "wan-far"), Cable("fw-trunk", 4, None, "fw-trunk-far")
    adapters = (
        Adapter("wan-vlans", ["wan-far"], WAN_ROUTER, {_UPLINK.name: 20}),
        Adapter("fw-vlans", ["fw-trunk-far"], FIREWALL, {"inside": 10, "outside": 20}),
    )
    return Topology([Switch(BRIDGE, 1, (*_HOSTS, *trunks, *_TAPS))], [_UPLINK], adapters)


def _two_uplinks() -> Topology:
    members = Cable("wan-a", 3, None, "wan-a-far"), Cable("wan-b", 13, None, "wan-b-far")
    commodity = (
        Cable("wan-2", 9, WAN_ROUTER, "commodity"),
        Cable("fw-wan-2", 8, FIREWALL, "outside-2"),
    )
    cables = *_HOSTS, *members, *_FIREWALL, *_TAPS, *commodity
    return Topology(
        [Switch(BRIDGE, 1, cables, {"research": [each.name for each in members]})],
        [
            Link("research", BRIDGE, "inside", "outside"),
            Link("commodity", BRIDGE, "inside", "outside-2"),
        ],
        [Adapter("wan-bond", [each.interface for each in members], WAN_ROUTER, {"research": None})],
    )


def _two_switches() -> Topology:
    def switch(link: Link, dpid: int, suffix: str) -> Switch:
        cables = (
            Cable(f"lan{suffix}", 1, CORE, link.name),
            Cable(f"wan{suffix}", 3, WAN_ROUTER, link.name),
            Cable(f"fw-lan{suffix}", 4, FIREWALL, link.inside),
            Cable(f"fw-wan{suffix}", 5, FIREWALL, link.outside),
            # Each sensor's two cables are joined into one interface, which has the sensor's name.
            *(Cable(t.name + suffix, t.port, None, f"{t.interface}-{dpid}") for t in _TAPS),
        )
        return Switch(link.switch, dpid, cables)

    return Topology([switch(_EAST, 1, ""), switch(_WEST, 2, "-2")], [_EAST, _WEST], has_core=True)


TOPOLOGIES = {
    "bridge": bridged(),
    "routed": _routed(),
    "one-armed": _one_armed(),
    "two-uplinks": _two_uplinks(),
    "two-switches": _two_switches(),
}
