"""The rate on each of a domain's paths, from what its switch carries."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Set

from spillway.api.status import PathRates
from spillway.config.network import Domain
from spillway.core.entries import Band, Group, Output
from spillway.core.inlets import inlets
from spillway.core.traffic import Way

_SHUNTED = {
    Band.STANDING: "bypass",
    Band.BYPASS: "bypass",
    Band.MIRRORED_BYPASS: "bypass",
    Band.WHITELIST: "whitelist",
    Band.BLOCK: "blocked",
}


def path_rates(domain: Domain, ways: Mapping[Way, float], groups: Mapping[int, int]) -> PathRates:
    """`groups` has the port of each OpenFlow group."""
    firewalls = {port for each in domain.firewalls for port in (each.lan_port, each.wan_port)}
    ways_in = {inlet.port for inlet in inlets(domain)}
    # Each sensor of a group gets the same copies, so the first stands for it.
    sensors: dict[Output, str] = {domain.sensor_ports(g)[0]: g for g in domain.sensor_groups}
    paths: dict[str, float] = defaultdict(float)
    copies = dict.fromkeys(domain.sensor_groups, 0.0)
    for way, rate in ways.items():
        if way.in_port not in ways_in and way.in_port not in firewalls:
            continue
        outputs = {groups.get(o.id, o) if isinstance(o, Group) else o for o in way.outputs}
        for path in _links(domain, way, outputs):
            paths[path] += rate
        if way.in_port in ways_in:
            for path in _fates(domain, way, outputs, firewalls):
                paths[path] += rate
        for port in outputs & sensors.keys():
            copies[sensors[port]] += rate
    return PathRates(**paths, groups=copies)


def _links(domain: Domain, way: Way, outputs: Set[Output]) -> Iterator[str]:
    if not domain.forwards:
        yield "tap"
        return
    if way.in_port in domain.lan_ports or not outputs.isdisjoint(domain.lan_ports):
        yield "lan"
    if way.in_port == domain.wan_port or domain.wan_port in outputs:
        yield "wan"


def _fates(domain: Domain, way: Way, outputs: Set[Output], firewalls: Set[int]) -> Iterator[str]:
    """What becomes of traffic where it enters the domain."""
    shunted = _SHUNTED.get(way.band) if way.shunted else None
    if shunted:
        yield shunted
    inward = way.in_port == domain.wan_port and not outputs.isdisjoint(domain.lan_ports)
    if not outputs.isdisjoint(firewalls):
        yield "firewall"
    elif (inward or domain.wan_port in outputs) and not shunted:
        yield "direct"
    elif way.band is Band.LOCAL:
        yield "local"
