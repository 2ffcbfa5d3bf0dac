"""The entries that the manual says a shunt has, on each border that the benchmark runs on."""

import re
from collections.abc import Collection, Iterator, Mapping, Set
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from spillway_lab.bench.faults.table import Entry, on_switch
from spillway_lab.topologies import BRIDGE, CORE, FIREWALL, TOPOLOGIES, WAN_ROUTER, Link

# These are the switches' ports in the lab.
NODE, CAMPUS, WAN, _INSIDE, _OUTSIDE, _SENSOR = 1, 2, 3, 4, 5, 6

_UNTAGGED = ",vlan_tci=0x0000/0x1fff"
_DATA, _NO_SYN = ",tcp_flags=-fin-syn-rst+ack", ",tcp_flags=-syn"
_COPY = "CONTROLLER:128"
_MAC = re.compile(r"(?:[0-9a-f]{2}:){5}[0-9a-f]{2}")

End = tuple[str, int | None]


class Flow(NamedTuple):
    proto: str
    local: End
    remote: End
    # Zeek names the VLAN, and the benchmark's own client does not.
    untagged: bool = False

    def hosts(self, *, outward: bool) -> str:
        src, dst = (self.local, self.remote) if outward else (self.remote, self.local)
        ports = "".join(f",{k}={p}" for k, p in (("tp_src", src[1]), ("tp_dst", dst[1])) if p)
        return f",nw_src={src[0]},nw_dst={dst[0]}{ports}"


def skips_the_firewall(entry: Entry) -> bool:
    way = {str(NODE): f"output:{WAN}", str(WAN): f"output:{NODE}"}.get(entry.field("in_port") or "")
    return way in entry.actions.split(",")


def deciding(entries: Collection[Entry]) -> list[Entry]:
    """Return the highest of a bypass's entries for each port of each switch."""
    ranked = sorted(entries, key=lambda entry: entry.priority)
    return list({(entry.switch, entry.field("in_port")): entry for entry in ranked}.values())


class Bridge:
    """One switch, around a firewall that bridges."""

    bypass_bands: Collection[int] = range(4000, 5000)

    def rule(self, entry: Entry) -> str:
        return entry.rule

    def block_rules(self, remote: str) -> Set[str]:
        return _drops(remote, (BRIDGE,), (NODE, CAMPUS, WAN), "")

    def bypass_rules(self, flow: Flow, found: Collection[str]) -> Set[str]:
        """Return the right entries. Where several forms are right, `found` chooses among them."""
        rules, vlan = set(), _UNTAGGED * flow.untagged
        for into, out in (NODE, WAN), (WAN, NODE):
            match = f"{flow.proto},in_port={into}{vlan}{flow.hosts(outward=into == NODE)}"
            if _has_flags(found):
                rules.add(f"{match}{_DATA} actions=output:{out}")
                rules.add(f"{match}{_NO_SYN} actions=output:{out},output:{_SENSOR}")
            else:
                rules.add(f"{match} actions=output:{out}")
        return rules

    def in_force(self, flow: Flow, entries: Collection[Entry]) -> list[Entry]:
        """Return the entries that carry the flow, or none unless they carry both directions."""
        del flow
        found = [entry for entry in deciding(entries) if skips_the_firewall(entry)]
        return found if len(found) == 2 else []


class _Way(NamedTuple):
    """One direction over one link."""

    link: Link
    outward: bool

    @property
    def ports(self) -> tuple[int, int, int, int]:
        """The ports by which a packet comes in, enters the firewall, leaves that, and goes on."""
        return (NODE, _INSIDE, _OUTSIDE, WAN) if self.outward else (WAN, _OUTSIDE, _INSIDE, NODE)

    @property
    def interfaces(self) -> tuple[str, str, str]:
        """The firewall's interface that a packet goes to, the one it leaves, and the next hop."""
        link = self.link
        inside, outside = f"{FIREWALL}/{link.inside}", f"{FIREWALL}/{link.outside}"
        if self.outward:
            return inside, outside, f"{WAN_ROUTER}/{link.name}"
        return outside, inside, f"{CORE}/{link.name}"


class TwoSwitches:
    """Two switches, around a firewall that routes.

    Its rules name each interface in place of its MAC address. Any address that the interface has
    had is right, since a bypass with no real connection cannot learn of a new one.
    """

    bypass_bands: Collection[int] = {*range(1400, 1404), *range(3900, 3904), *range(4000, 5000)}
    links = TOPOLOGIES["two-switches"].links

    def __init__(self, interfaces: Mapping[str, str]) -> None:
        """`interfaces` has `HOST/INTERFACE` for each MAC address, and may grow."""
        self._interfaces = interfaces

    def rule(self, entry: Entry) -> str:
        return _MAC.sub(lambda mac: self._interfaces.get(mac[0], mac[0]), entry.rule)

    def block_rules(self, remote: str) -> Set[str]:
        return _drops(remote, tuple(link.switch for link in self.links), (NODE, WAN), _UNTAGGED)

    def bypass_rules(self, flow: Flow, found: Collection[str]) -> Set[str]:
        rules, flags = set(), _has_flags(found)
        for outward in (True, False):
            ways = [_Way(link, outward) for link in self.links]
            # A direction needs its entries on each switch that it has been seen to take.
            taken = [
                way
                for way in ways
                if any(r in found for each in _around(flow, way, flags=flags) for r in each)
            ]
            for way in ways:
                choices = [*_beside(flow, way, flags=flags)]
                choices += _around(flow, way, flags=flags) if way in (taken or ways) else ()
                rules |= {next((r for r in each if r in found), each[0]) for each in choices}
        return rules

    def in_force(self, flow: Flow, entries: Collection[Entry]) -> list[Entry]:
        """A recheck may put a guard above the entries at any moment, so guards are ignored."""
        found = {self.rule(entry): entry for entry in entries}
        rules = self.bypass_rules(flow, found)
        return [found[rule] for rule in rules] if rules <= found.keys() else []


Border = Bridge | TwoSwitches


def _around(flow: Flow, way: _Way, *, flags: bool) -> Iterator[tuple[str, str]]:
    """Yield each entry that carries the flow: as it usually is, and during a recheck."""
    (into, firewall, _, out), (addressed, source, next_hop) = way.ports, way.interfaces
    match = f"{flow.proto},in_port={into}{_UNTAGGED},dl_dst={addressed}"
    match += flow.hosts(outward=way.outward)
    hop = f"set_field:{source}->eth_src,set_field:{next_hop}->eth_dst,dec_ttl,output:{out}"
    recheck = f"{_COPY},output:{firewall},output:{_SENSOR}"
    forms = {_DATA: hop, _NO_SYN: f"output:{_SENSOR},{hop}"} if flags else {"": hop}
    for narrowed, actions in forms.items():
        head, where = f"{match}{narrowed} actions=", on_switch(way.link.switch)
        yield f"{head}{actions}{where}", f"{head}{recheck}{where}"


def _beside(flow: Flow, way: _Way, *, flags: bool) -> Iterator[tuple[str, ...]]:
    """Yield the entries that watch the firewall's two sides, each in all its forms."""
    (into, firewall, back, out), where = way.ports, on_switch(way.link.switch)
    hosts = _UNTAGGED + flow.hosts(outward=way.outward)
    usual = f"output:{firewall},output:{_SENSOR}"
    yield (f"{flow.proto},in_port={into}{hosts} actions={_COPY},{usual}{where}",)
    head = f"{flow.proto},in_port={back}{hosts}{_NO_SYN * flags} actions="
    yield f"{head}output:{out}{where}", f"{head}{_COPY},output:{out}{where}"


@lru_cache(1 << 12)
def _drops(remote: str, switches: tuple[str, ...], ports: tuple[int, ...], vlan: str) -> Set[str]:
    return frozenset(
        f"ip,in_port={port}{vlan},{side}={remote} actions=drop{on_switch(switch)}"
        for switch, port, side in product(switches, ports, ("nw_src", "nw_dst"))
    )


def _has_flags(rules: Collection[str]) -> bool:
    """Return whether a bypass matches on TCP flags.

    Both forms are valid, and the SYN probes show whether a bypass is safe.
    """
    return any("tcp_flags" in rule for rule in rules)
