"""Find out what a switch can do, by adding entries that no packet reaches.

The entries rank below a catch-all, and match addresses that are never routed. Each trial is sent
in one burst that adds, reads back and deletes, so that no reconciliation can come in between.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from ipaddress import ip_network
from itertools import count
from time import monotonic

from spillway.api.queries import Finding
from spillway.backends.openflow.actions import IN_PORT, Group, Outputs, Rewrite
from spillway.backends.openflow.connection import Connection, Pending
from spillway.backends.openflow.entries import (
    DATA,
    ETH_IP,
    NO_SYN,
    PROTOCOLS,
    UNREACHED,
    Entry,
    Match,
    with_cookie,
)
from spillway.backends.openflow.table import Table
from spillway.backends.openflow.table_diff import same_actions
from spillway.backends.openflow.v1_3 import OpenFlow13

# This id has Spillway's mark in its top byte. No cluster uses it, since no WAN port is 0.
_GROUP = 0x53000000
# This timeout removes a trial entry whose delete never arrives.
_CLEANUP_TIMEOUT = 30
# The seconds that a switch is given to expire an entry whose timeout is 1 s.
_EXPIRY_WAIT = 5.0
# Reconciliation would delete an entry with Spillway's own mark, which would look like a timeout.
_FOREIGN_COOKIE = 0x5351 << 48
_NOT_IN_1_0 = "OpenFlow 1.0 lacks it"


class Trials:
    """Runs trials on one connected switch. Each gives a `Finding`."""

    def __init__(self, table: Table, connection: Connection, needs_rewrites: bool) -> None:
        self._needs_rewrites = needs_rewrites
        self._table = table
        self._connection = connection
        self._dialect = connection.codec
        defaults = [w.entry for w in map(table.wanted, table.default_cookies()) if w]
        # The table has a catch-all for the port of every default entry.
        widest = max(defaults, key=lambda entry: len(_ports(entry)))
        self._in_port, self._ports = widest.match.in_port, _ports(widest)
        self._tcp = Match(self._in_port, dst=ip_network("240.0.0.1/32"), proto=PROTOCOLS["tcp"])

    async def optional_features(self) -> list[Finding]:
        """Run the trials that every new connection gets. They take a few round trips."""
        return [
            *await self._matches("tcp_flags", "port_masks"),
            await self._groups(),
            *await self._rewrites(),
        ]

    async def everything(self, counts_bytes: bool) -> list[Finding]:
        """Run every trial, for `spillway check --probe`. That takes a few seconds."""
        findings = await self._matches()
        outputs = await self._try_entries("outputs", [Entry(UNREACHED, self._tcp, self._ports)])()
        if outputs.works:
            outputs = _found("outputs", True, f"{len(self._ports)} in one entry")
        others = await self._groups(), await self._timeouts(), self._counters(counts_bytes)
        return [*findings, outputs, *others, await self._bundles(), *await self._rewrites()]

    async def _matches(self, *only: str) -> list[Finding]:
        port, tcp = self._in_port, self._tcp
        udp = replace(tcp, proto=PROTOCOLS["udp"])
        ipv6 = Match(port, dst=ip_network("100::1/128"), proto=PROTOCOLS["icmpv6"])
        # Each trial's entries differ in one field. If the switch silently ignores that field, one
        # entry replaces the other.
        differing = {
            "prefixes": [Match(port, dst=ip_network(f"240.0.0.0/{n}")) for n in (24, 32)],
            "tcp_ports": [replace(tcp, dst_port=n) for n in (0, 9)],
            "udp_ports": [replace(udp, dst_port=n) for n in (0, 9)],
            "ipv6": [
                *(Match(port, dst=ip_network(f"100::/{n}")) for n in (64, 128)),
                *(replace(ipv6, icmpv6_type=kind) for kind in (135, 136)),
            ],
            "tcp_flags": [replace(tcp, tcp_flags=flags) for flags in (DATA, NO_SYN)],
            "port_masks": [replace(tcp, dst_port=256, dst_port_mask=m) for m in (0xFF00, None)],
            "multicast": [Match(port, m, ETH_IP[4], dst=tcp.dst) for m in (True, None)],
        }
        return [
            await self._try_entries(
                name, [Entry(UNREACHED, match, ()) for match in differing[name]]
            )()
            for name in only or differing
        ]

    def _try_entries(self, name: str, entries: list[Entry]) -> Callable[[], Awaitable[Finding]]:
        """Send a whole trial now, and return a function that waits for its finding."""
        connection, burst = self._connection, None
        if all(map(self._dialect.can_hold, entries)):
            added = connection.change(
                {entry.cookie: (entry, _CLEANUP_TIMEOUT) for entry in entries}
            )
            readings = [connection.read(entry) for entry in entries]
            # Without a barrier, a switch may delete first and read afterwards.
            connection.change({})
            burst = added, readings, connection.change({e.cookie: e.place for e in entries})

        async def finding() -> Finding:
            if burst is None:
                return _found(name, False, _NOT_IN_1_0)
            added, readings, deleted = burst
            await deleted.reply()
            if refusal := await _refusal(name, added):
                return refusal
            for entry, reading in zip(entries, readings, strict=True):
                row = next(iter(await reading), None)
                if (
                    row is None
                    or row.outputs is None
                    or not same_actions(entry.outputs, row.outputs)
                ):
                    return _found(name, False, "it takes such entries, but does not keep them")
            return _found(name, True)

        return finding

    async def _groups(self) -> Finding:
        codec, connection = self._dialect, self._connection
        if not isinstance(codec, OpenFlow13):
            return _found("groups", False, _NOT_IN_1_0)
        port = next(iter(connection.ports), 1) if not self._ports else self._ports[0]
        taken = await connection.read_groups()
        group = next(number for number in count(_GROUP) if number not in taken)
        made = [connection.change_groups({group: port}, known) for known in ((), (group,))]
        used = self._try_entries("groups", [Entry(UNREACHED, self._tcp, (Group(group),))])
        await connection.attempt([partial(codec.delete_group, group=group)]).reply()
        return await _refusal("groups", *made) or await used()

    async def _rewrites(self) -> list[Finding]:
        """Try a copy before the rewrites of a routed bypass, if the config has need of them."""
        if not self._needs_rewrites:
            return []
        mac = "02:00:00:00:00:01"
        routing: Outputs = (
            *self._ports[:1],
            Rewrite("eth_src", mac),
            Rewrite("eth_dst", mac),
            Rewrite("dec_ttl"),
        )
        retags: dict[int, Outputs] = {
            0: (Rewrite("push_vlan"), Rewrite("vlan_vid", 2)),
            2: (Rewrite("pop_vlan"),),
        }
        entries = [
            Entry(
                UNREACHED, replace(self._tcp, vlan=vlan, eth_dst=mac), (*routing, *retag, IN_PORT)
            )
            for vlan, retag in retags.items()
        ]
        return [await self._try_entries("rewrites", entries)()]

    async def _timeouts(self) -> Finding:
        entry = with_cookie(Entry(UNREACHED, replace(self._tcp, src_port=9), ()), _FOREIGN_COOKIE)
        connection = self._connection
        added, first = connection.change({entry.cookie: (entry, 1)}), connection.read(entry)
        try:
            if refusal := await _refusal("timeouts", added):
                return refusal
            if not await first:
                return _found("timeouts", None, "the entry was gone before it could be read")
            deadline = monotonic() + _EXPIRY_WAIT
            while monotonic() < deadline:
                await asyncio.sleep(0.25)
                if not await connection.read(entry):
                    return _found("timeouts", True)
            return _found("timeouts", False, f"an entry of 1 s lasted over {_EXPIRY_WAIT:g} s")
        finally:
            await connection.change({entry.cookie: entry.place}).reply()

    def _counters(self, counts_bytes: bool) -> Finding:
        if not counts_bytes:
            return _found("counters", False, "it counts no bytes")
        rates = self._table.rates
        if any(map(rates.count, rates.cookies())):
            return _found("counters", True)
        return _found("counters", None, "no default entry has counted a byte; is there traffic?")

    async def _bundles(self) -> Finding:
        if not isinstance(codec := self._dialect, OpenFlow13):
            return _found("bundles", False, _NOT_IN_1_0)
        steps = [partial(s, bundle=_GROUP) for s in (codec.open_bundle, codec.discard_bundle)]
        return await _refusal("bundles", self._connection.attempt(steps)) or _found("bundles", True)


def _ports(entry: Entry) -> tuple[int, ...]:
    ports = (output for output in entry.outputs if isinstance(output, int) and output < IN_PORT)
    return tuple(dict.fromkeys(ports))


def _found(name: str, works: bool | None, detail: str = "") -> Finding:
    return Finding(capability=name, works=works, detail=detail)


async def _refusal(name: str, *changes: Pending) -> Finding | None:
    """Return the finding for the first change that the switch refused, or None."""
    for change in changes:
        for error in (await change.reply()).errors.values():
            if error.table_full:
                return _found(name, None, "the table is full")
            return _found(name, False, f"refused: {error}")
    return None
