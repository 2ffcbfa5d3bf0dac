"""Follow a packet through a table, and through firewalls that let everything pass."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from spillway.api.inspection import Place
from spillway.api.values import IPAddress
from spillway.backends.openflow.entries import Band, Entry, Group
from spillway.inspect.matching import Packet, matches
from spillway.model.topology import DomainConfig


class Pass(NamedTuple):
    """One pass of a packet through the table."""

    in_port: int
    # The entry is None if none matches. The switch then drops the packet.
    entry: Entry | None
    ports: tuple[int, ...]


def walk(
    entries: Collection[Entry], groups: Mapping[int, int], domain: DomainConfig, packet: Packet
) -> Iterator[Pass]:
    """Follow a packet through the table, and through firewalls that let everything pass."""
    across = {firewall.lan_port: firewall.wan_port for firewall in domain.firewalls}
    across |= {outside: inside for inside, outside in across.items()}
    read, entered = packet.as_read(), [packet.in_port]
    for in_port in entered:
        here = replace(read, in_port=in_port)
        hits = (entry for entry in entries if matches(entry.match, here))
        entry = max(hits, key=lambda entry: entry.priority, default=None)
        ports = tuple(port for port in ports_of(entry, groups) if port != in_port) if entry else ()
        yield Pass(in_port, entry, ports)
        entered += [across[p] for p in ports if p in across and across[p] not in entered]


def ports_of(entry: Entry, groups: Mapping[int, int]) -> list[int]:
    outputs = (groups.get(to.id) if isinstance(to, Group) else to for to in entry.outputs)
    return [port for port in outputs if isinstance(port, int)]


def usual_port(domain: DomainConfig, src: IPAddress) -> int:
    """Return the port where a packet from this address enters, unless the address is forged."""
    if domain.wan_port is not None:
        return domain.lan_port_of(src) or domain.wan_port
    sensors = {port for _, port in domain.ports()}
    return (
        domain.tap_ports[0] if domain.tap_ports else next(n for n in count(1) if n not in sensors)
    )


def place_of(domain: DomainConfig, port: int) -> Place:
    for group, config in domain.sensor_groups.items():
        for sensor, number in config.sensors.items():
            if number == port:
                return Place(port=port, kind="sensor", name=sensor, group=group)
    members = domain.cluster.members if domain.cluster else {}
    for firewall in domain.firewalls:
        if port in (firewall.lan_port, firewall.wan_port):
            name = next((name for name, member in members.items() if member is firewall), None)
            side = "inside" if port == firewall.lan_port else "outside"
            return Place(port=port, kind="firewall", name=name, side=side)
    kind = "lan" if port in domain.lan_ports else "wan" if port == domain.wan_port else "tap"
    return Place(port=port, kind=kind)


def purpose_of(entry: Entry) -> str:
    band = entry.band
    if band is Band.STANDING:
        return "standing bypass" if entry.counts_as else "exception to a standing bypass"
    if band is Band.CATCH_ALL or band is Band.ASSIGNMENT:
        return "default path"
    if band is Band.LOCAL:
        return "local traffic"
    name = band.name.lower().replace("_", " ")
    return name if entry.counts_as else f"fragments beside a {name}"
