"""Try what a switch can do, with entries that no packet reaches.

They lie under a catch-all of ours, and name addresses that are never routed. Each trial is one
burst that adds, reads back and deletes, so that no reconciliation can come between.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from ipaddress import ip_network
from time import monotonic
from typing import Any

from os_ken.ofproto import ofproto_protocol
from os_ken.ofproto import ofproto_v1_3 as ofp
from os_ken.ofproto import ofproto_v1_3_parser as parser

from spillway.api.inspection import Finding, Probe
from spillway.api.messages import Code, Refusal
from spillway.core.entries import ETH_IP, PROTOCOLS, Band, Entry, Group, Match, Output
from spillway.core.reconcile import Row
from spillway.core.shunts import DATA, NO_SYN
from spillway.openflow.connection import Connection, Disconnected, Pending
from spillway.openflow.switch import Switch
from spillway.openflow.v1_3 import OpenFlow13
from spillway.openflow.wire import Garbled

PRIORITY = 1
# Ours by its top byte. No cluster has it, since no WAN port is 0.
GROUP = 0x53000000
# Ends an entry whose deletion never arrives.
_BACKSTOP = 30
_EXPIRY_PATIENCE = 5.0
# Reconciliation would delete an entry with our own mark, and so feign a timeout.
_FOREIGN_COOKIE = 0x5351 << 48
_NOT_IN_1_0 = "OpenFlow 1.0 lacks it"

_under_way: set[Connection] = set()


async def probe(switch: Switch) -> Probe:
    switch.check_ready()
    connection = switch.connection
    assert connection is not None
    if connection in _under_way:
        raise Refusal(Code.CONFLICT, f"switch {switch.name} is being probed; try again")
    _under_way.add(connection)
    try:
        findings = await _Trials(switch, connection).run()
    except (Disconnected, Garbled) as error:
        raise Refusal(Code.UNAVAILABLE, f"lost switch {switch.name}: {error}") from None
    finally:
        _under_way.remove(connection)
    ports = sorted(port for port in connection.ports.values() if port)
    return Probe(
        switch=switch.name,
        openflow=connection.dialect.name,
        findings=findings,
        ports_up=[port.number for port in ports if port.up],
        ports_down=[port.number for port in ports if not port.up],
    )


class _Trials:
    def __init__(self, switch: Switch, connection: Connection) -> None:
        self._table = table = switch.table
        self._connection = connection
        self._dialect = connection.dialect
        wanted = (table.wanted(cookie) for cookie in table.cookies())
        defaults = [w.entry for w in wanted if w and w.entry.priority < Band.BYPASS]
        # The table has a catch-all for the port of every default entry.
        widest = max(defaults, key=lambda entry: len(_ports(entry)))
        self._in_port, self._ports = widest.match.in_port, _ports(widest)
        self._tcp = Match(self._in_port, dst=ip_network("240.0.0.1/32"), proto=PROTOCOLS["tcp"])

    async def run(self) -> list[Finding]:
        port, tcp = self._in_port, self._tcp
        udp = replace(tcp, proto=PROTOCOLS["udp"])
        ipv6 = Match(port, dst=ip_network("100::1/128"), proto=PROTOCOLS["icmpv6"])
        # A switch that ignores a field, and does not say so, lets one entry replace the other.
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
        findings = [
            await self._hold(name, [Entry(PRIORITY, match, ()) for match in matches])()
            for name, matches in differing.items()
        ]
        outputs = await self._hold("outputs", [Entry(PRIORITY, tcp, self._ports)])()
        if outputs.works:
            outputs = _found("outputs", True, f"{len(self._ports)} in one entry")
        others = await self._groups(), await self._timeouts(), self._counters()
        return [*findings, outputs, *others, await self._bundles()]

    def _hold(self, name: str, entries: list[Entry]) -> Callable[[], Awaitable[Finding]]:
        """Send the whole trial now, and return what awaits its finding."""
        connection, burst = self._connection, None
        if all(map(self._dialect.can_hold, entries)):
            added = connection.change({entry.cookie: (entry, _BACKSTOP) for entry in entries})
            readings = [connection.read(entry.cookie) for entry in entries]
            # Without a barrier, a switch may delete first and read afterwards.
            connection.change({})
            burst = added, readings, connection.change(dict.fromkeys(e.cookie for e in entries))

        async def finding() -> Finding:
            if burst is None:
                return _found(name, False, _NOT_IN_1_0)
            added, readings, deleted = burst
            await deleted.reply()
            if refusal := await _refusal(name, added):
                return refusal
            for entry, reading in zip(entries, readings, strict=True):
                row = await self._row(entry, reading)
                if row is None or row.outputs is None or {*row.outputs} != {*entry.outputs}:
                    return _found(name, False, "it takes such entries, but does not keep them")
            return _found(name, True)

        return finding

    async def _groups(self) -> Finding:
        dialect, connection = self._dialect, self._connection
        if not isinstance(dialect, OpenFlow13):
            return _found("groups", False, _NOT_IN_1_0)
        port = next(iter(connection.ports), 1) if not self._ports else self._ports[0]
        assert isinstance(port, int)
        delete = partial(_encode, parser.OFPGroupMod, ofp.OFPGC_DELETE, ofp.OFPGT_INDIRECT, GROUP)
        connection.attempt([delete])
        made = [connection.change_groups({GROUP: port}, known) for known in ((), (GROUP,))]
        used = self._hold("groups", [Entry(PRIORITY, self._tcp, (Group(GROUP),))])
        await connection.attempt([delete]).reply()
        return await _refusal("groups", *made) or await used()

    async def _timeouts(self) -> Finding:
        connection, entry = self._connection, Entry(PRIORITY, replace(self._tcp, src_port=9), ())
        object.__setattr__(entry, "cookie", _FOREIGN_COOKIE)
        add, cookie = {entry.cookie: (entry, 1)}, entry.cookie
        added, first = connection.change(add), connection.read(cookie)
        try:
            if refusal := await _refusal("timeouts", added):
                return refusal
            if await self._row(entry, first) is None:
                return _found("timeouts", None, "the entry was gone before it could be read")
            deadline = monotonic() + _EXPIRY_PATIENCE
            while monotonic() < deadline:
                await asyncio.sleep(0.25)
                if await self._row(entry, connection.read(cookie)) is None:
                    return _found("timeouts", True)
            return _found("timeouts", False, f"an entry of 1 s lasted over {_EXPIRY_PATIENCE:g} s")
        finally:
            # The dialect for 1.0 can delete only what it has added lately.
            connection.change(add)
            await connection.change({cookie: None}).reply()

    def _counters(self) -> Finding:
        rates = self._table.rates
        if any(map(rates.count, rates.cookies())):
            return _found("counters", True)
        return _found("counters", None, "no default entry has counted a byte; is there traffic?")

    async def _bundles(self) -> Finding:
        if not isinstance(self._dialect, OpenFlow13):
            return _found("bundles", False, _NOT_IN_1_0)
        steps = [
            partial(_encode, parser.ONFBundleCtrlMsg, GROUP, step, ofp.ONF_BF_ATOMIC, [])
            for step in (ofp.ONF_BCT_OPEN_REQUEST, ofp.ONF_BCT_DISCARD_REQUEST)
        ]
        return await _refusal("bundles", self._connection.attempt(steps)) or _found("bundles", True)

    async def _row(self, entry: Entry, reading: Pending) -> Row | None:
        bodies = (await reading.reply()).bodies
        rows = (row for body in bodies for row in self._dialect.parse_rows(body))
        return next((row for row in rows if row.cookie == entry.cookie), None)


def _ports(entry: Entry) -> tuple[Output, ...]:
    return tuple(output for output in entry.outputs if isinstance(output, int))


def _found(name: str, works: bool | None, detail: str = "") -> Finding:
    return Finding(capability=name, works=works, detail=detail)


async def _refusal(name: str, *changes: Pending) -> Finding | None:
    for change in changes:
        for error in (await change.reply()).errors.values():
            if error.table_full:
                return _found(name, None, "the table is full")
            return _found(name, False, f"refused: {error}")
    return None


def _encode(kind: Any, *fields_and_xid: Any) -> bytes:
    *fields, xid = fields_and_xid
    message = kind(ofproto_protocol.ProtocolDesc(ofp.OFP_VERSION), *fields)
    message.set_xid(xid)
    message.serialize()
    return bytes(message.buf)
