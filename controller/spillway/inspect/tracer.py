"""Tell what the controller's table holds, and what it does with a packet."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from spillway.api.inspection import EntryView, Hop, Path, TableView, Trace, TraceQuery
from spillway.api.messages import Code, Refusal, ShuntView
from spillway.app.controller import Controller
from spillway.backends.openflow.entries import Entry
from spillway.backends.openflow.switch import Switch
from spillway.backends.openflow.table import Table
from spillway.inspect.flow_text import actions_text, group_text, match_text
from spillway.inspect.matching import Packet, matches, matches_hosts
from spillway.inspect.trace import place_of, purpose_of, usual_port, walk
from spillway.model.shunt import Key
from spillway.model.topology import DomainConfig
from spillway.shunts import views

MAX_SHUNTS_SHOWN = 10
# So many entries are looked at, or written out, before other requests get a turn.
_BATCH = 500


async def trace(
    controller: Controller, domains: Mapping[str, DomainConfig], query: TraceQuery
) -> Trace:
    """Among `domains`, which are those that the caller may see."""
    if query.src.version != query.dst.version:
        raise Refusal(Code.INVALID, "src and dst must both be IPv4 or both be IPv6")
    return Trace(paths=[await _path(controller, name, query) for name in _crossed(domains, query)])


async def table_view(controller: Controller, switch: Switch) -> TableView:
    """As it is at the call. The entries of a shunt that is not yet confirmed are left out."""
    table, live = switch.table, controller.shunts.live
    claimed = [(entry, tuple(table.claims_on(entry.cookie))) for entry in entries_of(table)]
    confirmed = set(live)
    found = [
        EntryView(match=group_text(group), actions=f"output:{port}", purpose="group", shunts=[])
        for group, port in (table.groups.items() if switch.able.groups else ())
    ]
    for start in range(0, len(claimed), _BATCH):
        for entry, claims in claimed[start : start + _BATCH]:
            keys = [claim.key for claim in claims if claim.key in confirmed]
            if keys or not claims:
                found.append(_entry_view(entry, keys))
        await asyncio.sleep(0)
    return TableView(entries=found)


def entries_of(table: Table) -> list[Entry]:
    return [wanted.entry for cookie in table.cookies() if (wanted := table.wanted(cookie))]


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
    switch, standing = controller.switches[domain.switch], controller.balancers[name].standing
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
    deciding = dict.fromkeys(key for entry in taken for key in _keys(table, entry))
    others = dict.fromkeys(
        k for entry in (*entries, *near) for k in _keys(table, entry) if k not in deciding
    )

    def shown(keys: Mapping[Key, None]) -> list[ShuntView]:
        lives = (live for key in keys if (live := controller.shunts.live.get(key)))
        here = (live for live in lives if live.shunt.domain == name)
        return [views.live_view(live) for live in islice(here, MAX_SHUNTS_SHOWN)]

    return Path(
        domain=name,
        switch=switch.name,
        hops=[
            Hop(
                enters=place_of(domain, in_port),
                entry=_entry_view(entry, _keys(table, entry)) if entry else None,
                leaves=[place_of(domain, port) for port in ports],
            )
            for in_port, entry, ports in passes
        ],
        shunts=shown(deciding),
        standing_bypass=standing.name_of(taken[0].cookie) if taken else None,
        other_shunts=shown(others),
        warnings=list(_warnings(switch, [port for each in passes for port in each.ports])),
    )


async def _search(table: Table, packet: Packet) -> tuple[list[Entry], list[Entry]]:
    """The entries that would take it at some port, and some of shunts whose addresses fit."""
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


def _keys(table: Table, entry: Entry) -> list[Key]:
    return [claim.key for claim in table.claims_on(entry.cookie)]


def _entry_view(entry: Entry, keys: list[Key]) -> EntryView:
    return EntryView(
        match=match_text(entry),
        actions=actions_text(entry),
        purpose=purpose_of(entry),
        shunts=[str(key) for key in keys],
    )


def _warnings(switch: Switch, ports: list[int]) -> Iterator[str]:
    status = switch.status()
    if status.state != "ready":
        yield f"switch {switch.name} is {status.state}, and may not hold these entries"
    elif down := [str(port) for port in ports if not switch.port_is_up(port)]:
        yield f"these ports are down: {', '.join(down)}"
    if status.rival_entries:
        yield f"{status.rival_entries} foreign entries may take the packet first"
