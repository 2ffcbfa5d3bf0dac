"""A domain's traffic, by piece and by sensor group, from the rates of its switch's entries."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import chain

from spillway.api.status import PathRates
from spillway.backends.openflow.counters import Way
from spillway.backends.openflow.default_paths import ingress_paths, piece_entries
from spillway.backends.openflow.entries import Band, Group, Output
from spillway.backends.openflow.table import Table
from spillway.model.assignment import Assignment
from spillway.model.topology import DomainConfig

# Counters that were read closer together than this share of the interval are too coarse.
_SHORTEST_SHARE = 0.4


class SensorRates:
    """Reads the rates that the balancer needs. Each reading starts a new span."""

    def __init__(self, domain: DomainConfig, table: Table, assignment: Assignment) -> None:
        self._domain = domain
        self._table = table
        self._shortest = _SHORTEST_SHARE * domain.balancer.interval
        # Each sensor of a group gets the same copies, so the first stands for it.
        self._groups: dict[Output, str] = {
            domain.sensor_ports(name)[0]: name for name in domain.sensor_groups
        }
        # Each piece's cookies, by the identity of its prefix, since hashing a prefix is slow.
        self._cookies: dict[int, list[int]] = {}
        self._fixed: dict[int, float] = {}
        self._follow(assignment)

    def piece_rates(self, assignment: Assignment) -> list[float | None]:
        """Return the pieces' rates in order, or [] if the switch has not been read again."""
        if assignment is not self._assignment:
            self._follow(assignment)
        table, pieces = self._table, self._cookies.values()
        rates = [table.rates.take(cookies, self._shortest) for cookies in pieces]
        if rates.count(None) == len(rates):
            return []
        # What the switch cannot hold has no traffic of its own.
        return [
            0.0 if rate is None and not table.wanted(cookies[0]) else rate
            for rate, cookies in zip(rates, pieces, strict=True)
        ]

    def fixed_rates(self, groups: Iterable[str]) -> dict[str, float]:
        """Return the copies of local traffic, outside traffic and mirrored bypasses, by group."""
        rates, known, self._fixed = dict.fromkeys(groups, 0.0), self._fixed, {}
        others = {*self._table.rates.cookies(), *known}.difference(chain(*self._cookies.values()))
        for cookie in others:
            wanted = self._table.wanted(cookie)
            if wanted is None or Band.ASSIGNMENT <= wanted.entry.priority < Band.LOCAL:
                continue
            for port in wanted.entry.outputs:
                if (group := self._groups.get(port, "")) in rates:
                    # An entry that was just renewed has no rate, but its traffic has not stopped.
                    rate = self._table.rates.take([cookie], self._shortest)
                    self._fixed[cookie] = known.get(cookie, 0.0) if rate is None else rate
                    rates[group] += self._fixed[cookie]
        return rates

    def _follow(self, assignment: Assignment) -> None:
        self._cookies = {
            id(piece.prefix): self._cookies.get(id(piece.prefix))
            or [entry.cookie for entry in piece_entries(self._domain, piece)]
            for piece in assignment.pieces
        }
        self._assignment = assignment


_SHUNTED = {
    Band.STANDING: "bypass",
    Band.BYPASS: "bypass",
    Band.MIRRORED_BYPASS: "bypass",
    Band.WHITELIST: "whitelist",
    Band.BLOCK: "blocked",
}


def path_rates(
    domain: DomainConfig, ways: Mapping[Way, float], groups: Mapping[int, int]
) -> PathRates:
    """Sum a switch's traffic into a domain's paths. `groups` has each OpenFlow group's port."""
    firewalls = {port for each in domain.firewalls for port in (each.lan_port, each.wan_port)}
    ways_in = {path.port for path in ingress_paths(domain)}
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
            for path in _paths_taken(domain, way, outputs, firewalls):
                paths[path] += rate
        for port in outputs & sensors.keys():
            copies[sensors[port]] += rate
    return PathRates(**paths, groups=copies)


def _links(domain: DomainConfig, way: Way, outputs: Set[Output]) -> Iterator[str]:
    if not domain.forwards:
        yield "tap"
        return
    if way.in_port in domain.lan_ports or not outputs.isdisjoint(domain.lan_ports):
        yield "lan"
    if way.in_port == domain.wan_port or domain.wan_port in outputs:
        yield "wan"


def _paths_taken(
    domain: DomainConfig, way: Way, outputs: Set[Output], firewalls: Set[int]
) -> Iterator[str]:
    """Yield what becomes of traffic where it enters the domain."""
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
