"""Follow a packet through the table that the controller wants, for `spillway trace`."""

import asyncio
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import count, islice
from typing import NamedTuple

from spillway.api.messages import Code, Refusal, ShuntView
from spillway.api.queries import Hop, Path, Place, Trace, TraceQuery
from spillway.api.values import IPAddress
from spillway.app.controller import Controller
from spillway.backends.openflow.entries import Entry
from spillway.backends.openflow.switch import Switch
from spillway.backends.openflow.table import Table
from spillway.inspect.matching import Packet, matches, matches_hosts
from spillway.inspect.switches import entry_view, keys_on, openflow, ports_of
from spillway.model.shunt import Key
from spillway.model.topology import DomainConfig

MAX_SHUNTS_SHOWN = 10
# This many entries are searched before other requests get a turn.
_BATCH = 500


async def trace(
    controller: Controller, domains: Mapping[str, DomainConfig], query: TraceQuery
) -> Trace:
    """Trace a packet through those of `domains` that it crosses."""
    if query.src.version != query.dst.version:
        raise Refusal(Code.INVALID, "src and dst must both be IPv4 or both be IPv6")
    return Trace(paths=[await _path(controller, name, query) for name in _crossed(domains, query)])


def _crossed(domains: Mapping[str, DomainConfig], query: TraceQuery) -> list[str]:
    known = ", ".join(domains) or "none"
    if query.domain not in (None, *domains):
        raise Refusal(Code.NOT_FOUND, f"no domain {query.domain}; this client has: {known}")
    names = [query.domain] if query.domain else list(domains)
    if query.in_port is not None:
        names = [name for name in names if _has_port(domains[name], query.in_port)]
        if not names:
            raise Refusal(Code.NOT_FOUND, f"{query.domain or known}: no port {query.in_port}")
    crossed = [n for host in (query.src, query.dst) for n in names if domains[n].is_local(host)]
    if not crossed and len(names) != 1:
        raise Refusal(Code.INVALID, f"neither address is local; name a domain: {known}")
    return list(dict.fromkeys(crossed or names))


def _has_port(domain: DomainConfig, port: int) -> bool:
    return domain.takes_any_port or any(port == number for _, number in domain.ports())


async def _path(controller: Controller, name: str, query: TraceQuery) -> Path:
    domain = controller.config.domains[name]
    attached = openflow(controller).domains[name]
    switch = attached.switch
    packet = Packet(
        query.in_port or usual_port(domain, query.src),
        src=query.src,
        dst=query.dst,
        proto=query.proto,
        src_port=query.src_port,
        dst_port=query.dst_port,
        flags=query.flags,
        fragment=query.fragment,
        multicast=query.dst.is_multicast,
    )
    table = switch.table
    entries, near = await _search(table, packet)
    passes = list(walk(entries, table.groups, domain, packet))
    taken = [each.entry for each in passes if each.entry]
    deciding = dict.fromkeys(key for entry in taken for key in keys_on(table, entry))
    others = dict.fromkeys(
        k for entry in (*entries, *near) for k in keys_on(table, entry) if k not in deciding
    )

    def shown(keys: Mapping[Key, None]) -> list[ShuntView]:
        known = filter(None, map(controller.shunts.active.get, keys))
        here = (active for active in known if active.shunt.domain == name)
        return [controller.shunts.view(active) for active in islice(here, MAX_SHUNTS_SHOWN)]

    return Path(
        domain=name,
        switch=switch.name,
        hops=[
            Hop(
                enters=place_of(domain, in_port),
                entry=entry_view(entry, keys_on(table, entry)) if entry else None,
                leaves=[place_of(domain, port) for port in ports],
            )
            for in_port, entry, ports in passes
        ],
        shunts=shown(deciding),
        standing_bypass=attached.steering.standing_with(taken[0].cookie) if taken else None,
        other_shunts=shown(others),
        warnings=list(_warnings(switch, [port for each in passes for port in each.ports])),
    )


async def _search(table: Table, packet: Packet) -> tuple[list[Entry], list[Entry]]:
    """Find the entries that would take a packet at some port, and shunts' entries near it."""
    read, near = packet.as_read(), list[Entry]()

    def taking(cookies: Iterable[int]) -> Iterator[Entry]:
        for cookie in cookies:
            if (wanted := table.wanted(cookie)) and matches_hosts(wanted.entry.match, read):
                if len(near) < _BATCH and table.claims_on(cookie):
                    near.append(wanted.entry)
                if matches(wanted.entry.match, read, any_port=True):
                    yield wanted.entry

    cookies, found = list(table.cookies()), []
    for start in range(0, len(cookies), _BATCH):
        found += [entry.cookie for entry in taking(cookies[start : start + _BATCH])]
        await asyncio.sleep(0)
    # The table has gone on changing meanwhile.
    return list(taking([*found, *table.cookies() - set(cookies)])), near


def _warnings(switch: Switch, ports: list[int]) -> Iterator[str]:
    status = switch.status()
    if status.state != "ready":
        yield f"switch {switch.name} is {status.state}, and may not hold these entries"
    elif down := [str(port) for port in ports if not switch.port_is_up(port)]:
        yield f"these ports are down: {', '.join(down)}"
    if status.rival_entries:
        yield f"{status.rival_entries} foreign entries may take the packet first"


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
