"""Follow a packet through the table that the controller wants, for `spillway trace`."""

import asyncio
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import count, islice
from typing import NamedTuple

from spillway.api.messages import Code, Refusal, ShuntView
from spillway.api.queries import Hop, Path, Place, Trace, TraceQuery
from spillway.app.controller import Controller
from spillway.backends.openflow.actions import GroupPorts, deliveries
from spillway.backends.openflow.entries import Entry
from spillway.backends.openflow.switch import Switch
from spillway.backends.openflow.table import Table
from spillway.inspect.matching import Packet, matches, matches_hosts
from spillway.inspect.switches import entry_view, keys_on, openflow
from spillway.model.links import Direction, Link, Side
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
    crossed = _crossed(domains, query)
    if not (switched := [name for name in crossed if not domains[name].sensor_only]):
        raise Refusal(
            Code.CONFLICT,
            f"domain {crossed[0]} is sensor-only, and has no switch to trace a packet through; "
            "`spillway shunts list` shows what its sensors skip",
        )
    return Trace(
        paths=[
            await _path(controller, name, switch, query, entrance)
            for name in switched
            for switch in openflow(controller).domains[name].steering.parts
            for entrance in _entrances(domains[name].on(switch.name), query)
        ]
    )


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


def _entrances(domain: DomainConfig, query: TraceQuery) -> list[tuple[int, int | None]]:
    """Return each port and VLAN where the packet may enter a switch, unless it is forged."""
    if port := query.in_port:
        sides = [side for _, _, side in domain.sides() if port in side.ports]
        sides += [Side((port,))] if domain.takes_any_port else []
    elif domain.forwards:
        sides = [link.lan_of(query.src) or link.wan for link in domain.cabling]
    else:
        sensors = {port for _, port in domain.ports()}
        sides = [Side(domain.tap_ports or (next(n for n in count(1) if n not in sensors),))]
    # A packet on a VLAN that no side has is traced to the entry that drops it.
    if query.vlan is not None:
        sides = [side for side in sides if side.vlan in (None, query.vlan)] or sides
    found = (
        (port or side.ports[0], side.vlan if query.vlan is None else query.vlan) for side in sides
    )
    return list(dict.fromkeys(found))


async def _path(
    controller: Controller,
    name: str,
    switch: Switch,
    query: TraceQuery,
    entrance: tuple[int, int | None],
) -> Path:
    steering = openflow(controller).domains[name].steering.parts[switch]
    domain = steering.domain
    packet = Packet(
        entrance[0],
        vlan=entrance[1],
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
    exits = {}
    if domain.is_routed and (outward := domain.is_local(query.src)) != domain.is_local(query.dst):
        hosts = (query.src, query.dst) if outward else (query.dst, query.src)
        crossings = controller.domains[name].shunts.next_hops.crossings(*hosts)
        exits = {each.ingress: each.egress for each in crossings}
    uplinks = [
        side for (at, _, way), side in exits.items() if (at, way) == (switch.name, Direction.OUT)
    ]
    passes = list(walk(entries, table.groups, domain, packet, uplinks))
    taken = [each.entry for each in passes if each.entry]
    deciding = dict.fromkeys(key for entry in taken for key in keys_on(table, entry))
    others = dict.fromkeys(
        k for entry in (*entries, *near) for k in keys_on(table, entry) if k not in deciding
    )

    def shown(keys: Mapping[Key, None]) -> list[ShuntView]:
        known = filter(None, map(controller.shunts.active.get, keys))
        here = (active for active in known if active.shunt.domain == name)
        return [controller.shunts.view(active) for active in islice(here, MAX_SHUNTS_SHOWN)]

    warnings = list(_warnings(switch, [port for each in passes for port, _ in each.leaves]))
    active = filter(None, map(controller.shunts.active.get, deciding))
    has_choice = domain.is_routed and len(domain.cabling) > 1 and domain.is_local(query.src)
    if any(each.shunt.rechecking for each in active):
        warnings.append("the bypass is being rechecked: only its next packets take the firewall")
    elif has_choice and not uplinks and len(passes) > 1:
        warnings.append("the firewall may choose another link")
    return Path(
        domain=name,
        switch=switch.name,
        hops=[
            Hop(
                enters=place_of(domain, *enters),
                entry=entry_view(entry, keys_on(table, entry)) if entry else None,
                leaves=[place_of(domain, *each) for each in leaves],
            )
            for enters, entry, leaves in passes
        ],
        shunts=shown(deciding),
        standing_bypass=steering.standing_with(taken[0].cookie) if taken else None,
        other_shunts=shown(others),
        warnings=warnings,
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
    """One pass of a packet through the table. It enters and leaves by a port and a VLAN."""

    enters: tuple[int, int | None]
    # The entry is None if none matches. The switch then drops the packet.
    entry: Entry | None
    leaves: tuple[tuple[int, int | None], ...]


def walk(
    entries: Collection[Entry],
    groups: Mapping[int, GroupPorts],
    domain: DomainConfig,
    packet: Packet,
    uplinks: Container[Side] = (),
) -> Iterator[Pass]:
    """Follow a packet through the table, and through firewalls that let everything pass.

    A firewall with a choice of links takes the one whose WAN is in `uplinks`, or else the first.
    """
    links = sorted(domain.firewalls, key=lambda link: link.wan not in uplinks)
    if domain.is_routed and all(
        host and domain.is_local(host) for host in (packet.src, packet.dst)
    ):
        # A router keeps local traffic on its inside.
        links = []
    read, entered = packet.as_read(), [(packet.in_port, packet.vlan)]
    for in_port, vlan in entered:
        here = replace(read, in_port=in_port, vlan=vlan)
        hits = (entry for entry in entries if matches(entry.match, here))
        entry = max(hits, key=lambda entry: entry.priority, default=None)
        leaves = tuple(deliveries(entry.outputs, in_port, vlan, groups)) if entry else ()
        yield Pass((in_port, vlan), entry, leaves)
        beyond = (_across(links, *each) for each in leaves)
        entered += [each for each in beyond if each and each not in entered]


def _across(links: Iterable[Link], port: int, vlan: int | None) -> tuple[int, int | None] | None:
    """Return where a packet comes out of a firewall, if it has been sent into one."""
    for link in links:
        for near, far in (link.inside, link.outside), (link.outside, link.inside):
            if near and far and near.has(port, vlan):
                return far.ports[0], vlan if far.vlan is None else far.vlan
    return None


def place_of(domain: DomainConfig, port: int, vlan: int | None) -> Place:
    place = partial(Place, port=port, vlan=vlan or None)
    for group, config in domain.sensor_groups.items():
        for sensor, number in config.sensors.items():
            if number == port:
                return place(kind="sensor", name=sensor, group=group)
    found = []
    for link in (*domain.cabling, *domain.firewalls):
        here = partial(place, link=link.name if domain.links else None)
        member = link.name if domain.cluster else None
        places = {side: here(kind="lan") for side in link.lans} | {link.wan: here(kind="wan")}
        for side, word in (link.inside, "inside"), (link.outside, "outside"):
            if side:
                places[side] = here(kind="firewall", name=member, side=word)
        found += [
            (side.has(port, vlan), each) for side, each in places.items() if port in side.ports
        ]
    return max(found, key=lambda each: each[0])[1] if found else place(kind="tap")
