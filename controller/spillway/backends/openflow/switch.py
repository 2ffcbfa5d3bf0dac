"""One switch of the config: its connection, what it can do, and the changes that it confirms."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from time import monotonic
from typing import Protocol

from spillway.api.messages import Code, Refusal
from spillway.api.status import SwitchStatus
from spillway.backends.openflow.codec import Codec, SwitchError
from spillway.backends.openflow.connection import Connection, Disconnected, Pending
from spillway.backends.openflow.entries import Entry
from spillway.backends.openflow.groups import group_conflict
from spillway.backends.openflow.identity import Identity
from spillway.backends.openflow.ownership import Ownership
from spillway.backends.openflow.reconciler import Reconciler
from spillway.backends.openflow.table import Claim, Table
from spillway.backends.openflow.trials import Trials
from spillway.backends.openflow.wire import ProtocolError
from spillway.backends.openflow.writer import BLOCKS_FIRST, OVERDUE, Errors, Lane
from spillway.config.schema import Config
from spillway.model.capabilities import Capabilities

log = logging.getLogger(__name__)

# Reading a large table is hard work for a switch; it gets at most this share of the time.
_READING_SHARE = 0.2
# A switch's counters trail its traffic, so only those that have stood still this long are whole.
_COUNTER_LAG = 1.0


class Follower(Protocol):
    def abilities_changed(self, switch: "Switch") -> None:
        """It can do more or less than was thought. Nothing has been sent yet."""

    def ports_changed(self, switch: "Switch") -> None: ...

    def reconciled(
        self, switch: "Switch", began: float, refused: Mapping[int, SwitchError]
    ) -> None:
        """Its counters are fresh as of `began`."""


class Switch:
    def __init__(self, name: str, config: Config, table: Table, identity: Identity) -> None:
        self.name = name
        self.config = config.switches[name]
        self.table = table
        self._domains = config.domains_on(name).values()
        self._ports = {port for domain in self._domains for _, port in domain.ports()}
        self.highest_port = max(self._ports, default=0)
        self.ownership = Ownership(name, self.config.dpid, self._ports, identity)
        self.connection: Connection | None = None
        # As of its last connection: its version, what it can do, and which of that is used.
        self.dialect: Codec | None = None
        self.found = Capabilities()
        self.able = self.found.allowed_by(self.config)
        self._group_conflict: str | None = None
        # None unless the controller may write to it.
        self._reconciler: Reconciler | None = None
        self._reconciled = False
        self._problem: str | None = "has not connected yet"
        # The switch's groups as far as is known, and how often they have been changed.
        self._groups: dict[int, int | None] = {}
        self._group_changes = 0
        self._pass_lock = asyncio.Lock()

    def assume(self, dialect: Codec | None, found: Capabilities) -> None:
        self.dialect, self.found, self.able = dialect, found, found.allowed_by(self.config)
        self.table.can_hold = dialect.can_hold if dialect and not dialect.modern else None

    def status(self) -> SwitchStatus:
        problem = self._problem
        if self.connection is None:
            state = "disconnected"
        elif dispute := self.ownership.dispute:
            state, problem = "disputed", dispute
        elif not self._reconciled:
            state = "reconciling"
        else:
            problem = problem or self.ownership.warning
            state = "degraded" if problem else "ready"
        return SwitchStatus(
            name=self.name,
            dpid=f"{self.config.dpid:016x}",
            state=state,
            problem=problem,
            openflow=self.dialect.name if self.dialect else None,
            lacks=[name for name, has in asdict(self.found).items() if not has],
            lost=list(self._losses()),
            # With the one that names the controller.
            entries=len(self.table.cookies()) + 1,
            foreign_entries=self.table.foreign_entries,
            rival_entries=self.table.rival_entries,
            max_entries=self.config.max_entries,
        )

    @property
    def steerable(self) -> bool:
        """Whether default paths can be changed, as for a failover. It comes before `ready`."""
        return self._reconciler is not None and not self.ownership.dispute

    @property
    def ready(self) -> bool:
        return self.steerable and self._reconciled

    @property
    def settled(self) -> bool:
        """Whether it is ready, and has deleted all that it was told to."""
        return self.ready and self._reconciler is not None and not self._reconciler.has_leftovers

    @property
    def counts_bytes(self) -> bool:
        return self._reconciler is None or self._reconciler.counts_bytes

    def holds(self, claim: Claim) -> bool:
        """Whether it has all of a claim's entries, as far as is known."""
        if not self.ready or self._reconciler is None:
            return False
        now, refused = monotonic(), self._reconciler.refused
        wanted = ((c, self.table.wanted(c)) for c in claim.entries)
        return all(w and not w.is_overdue(now) and cookie not in refused for cookie, w in wanted)

    def port_is_up(self, number: int) -> bool:
        port = self.connection.ports.get(number) if self.connection else None
        return port is not None and port.up

    def port_is_down(self, number: int) -> bool:
        """False for a port of which the switch has said nothing."""
        known = self.connection is not None and number in self.connection.ports
        return known and not self.port_is_up(number)

    def check_ready(self) -> None:
        if not self.ready:
            status = self.status()
            why = f": {status.problem}" if status.state == "disputed" else ""
            raise Refusal(Code.UNAVAILABLE, f"switch {self.name} is {status.state}{why}")

    async def confirm(self, claim: Claim, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Send a claim's entries; return once the switch has taken them all, or raise `Refusal`."""
        try:
            sent = self._send(claim.entries, Lane.REQUESTS)
            meanwhile()
            errors = await sent
        except Disconnected as error:
            raise Refusal(Code.UNAVAILABLE, f"lost switch {self.name}: {error}") from None
        for refused in errors.values():
            if refused is BLOCKS_FIRST:
                raise Refusal(Code.UNAVAILABLE, f"switch {self.name} is still getting its blocks")
            if refused is OVERDUE:
                raise Refusal(Code.CONFLICT, "its lifetime was over before it could be sent")
            code = Code.TABLE_FULL if refused.table_full else Code.SWITCH_ERROR
            raise Refusal(code, f"switch {self.name} refused an entry: {refused}")

    def resend(self, claim: Claim) -> None:
        """Send a claim's entries and do not wait. Failing that, the next reconciliation does."""
        with suppress(Disconnected):
            self._send(claim.entries, Lane.REQUESTS)

    async def withdraw(self, *claims: Claim, read: bool = True) -> bool:
        """Read the claims' counters a last time and release them; say if the switch confirmed that.

        If it did not, the next reconciliation removes what is left.
        """
        table, connection = self.table, self.connection
        entries = {cookie: entry for claim in claims for cookie, entry in claim.entries.items()}
        readings, counts = {}, dict[int, int | None]()
        if read := read and connection is not None and self.steerable:
            assert connection is not None
            readings = {cookie: connection.read(entry) for cookie, entry in entries.items()}
            # Without a barrier, a switch may delete first and read afterwards.
            connection.change({})
        before = list(map(table.wanted, entries))
        for claim in claims:
            table.release(claim)
        # An entry that another shunt needs just as it is stays untouched.
        changed = [c for c, was in zip(entries, before, strict=True) if table.wanted(c) != was]
        try:
            removal = self._send(changed, Lane.ENDS)
            for cookie, reading in readings.items():
                counts[cookie] = count = next((row.byte_count for row in await reading), None)
                self._count_traffic(entries[cookie], count)
            now = monotonic()
            confirmed = all(error is OVERDUE for error in (await removal).values()) and self.ready
        except (Disconnected, ProtocolError):
            now, confirmed, read = monotonic(), False, False
        for claim in claims:
            for cookie in claim.entries.keys() & counts.keys():
                claim.observe(cookie, counts[cookie], now)
            claim.meter.complete &= read and now - claim.active_at >= _COUNTER_LAG
        return confirmed

    async def sync(self, cookies: Collection[int], *, failover: bool = False) -> Errors:
        """Send what the table now says of these entries, and return those that were refused.

        In a failover the default paths among them overtake all other work.
        """
        paths = self.table.default_cookies() if failover else ()
        urgent = self._send([cookie for cookie in cookies if cookie in paths], Lane.FORWARDING)
        rest = self._send([cookie for cookie in cookies if cookie not in paths], Lane.BULK)
        errors = await urgent | await rest
        return {cookie: error for cookie, error in errors.items() if error is not OVERDUE}

    def push_groups(self) -> Pending | None:
        """Send the groups that differ. None is ever deleted: that would take entries with it."""
        changes = {g: port for g, port in self.table.groups.items() if self._groups.get(g) != port}
        if not changes or not self.able.groups or not self._reconciler or not self.connection:
            return None
        pending = self.connection.change_groups(changes, self._groups)
        self._groups |= changes
        self._group_changes += 1
        return pending

    async def adopt(self) -> None:
        """Settle a dispute in favour of the connected device and of this controller."""
        if (connection := self.connection) is None:
            raise Refusal(Code.UNAVAILABLE, f"switch {self.name} is not connected")
        try:
            async with self._pass_lock:
                disputed = self.ownership.dispute
                await self.ownership.adopt(connection)
                if disputed:
                    self._stop_writing()
        except Disconnected as error:
            raise Refusal(Code.UNAVAILABLE, f"lost switch {self.name}: {error}") from None

    async def serve(self, connection: Connection, interval: float, follower: Follower) -> None:
        """Reconcile now, and again every `interval`, until the connection closes."""
        connection.dialect.table, version = self.config.table, connection.dialect.name
        log.info("switch %s connected from %s, OpenFlow %s", self.name, connection.address, version)
        self.connection, self._problem = connection, None
        try:
            await connection.list_ports()
            self.ownership.meet(connection)
            connection.on_port_change = lambda: self._tell_of_ports(follower)
            while True:
                began, before = monotonic(), self.status().problem
                async with self._pass_lock:
                    await self._run_pass(connection, follower, began)
                if (problem := self.status().problem) not in (None, before):
                    log.error("switch %s: %s", self.name, problem)
                pause = max(interval, (monotonic() - began) * (1 / _READING_SHARE - 1))
                await asyncio.wait([connection.closed], timeout=min(pause, 10 * interval))
        except (Disconnected, ProtocolError) as error:
            self._problem = str(error)
            log.warning("lost switch %s: %s", self.name, error)
        finally:
            self.detach()

    def detach(self) -> None:
        self.connection, self.ownership.stranger = None, False
        self._stop_writing()

    async def _run_pass(self, connection: Connection, follower: Follower, began: float) -> None:
        if self.ownership.stranger and self.ownership.recognises(connection):
            # It connected before its ports were there.
            self.ownership.meet(connection)
            self._stop_writing()
        if not await self.ownership.claim(connection):
            self._stop_writing()
            return
        reconciler = self._reconciler or await self._start_writing(connection, follower)
        refused_groups = await self._reconcile_groups(connection) if self.able.groups else []
        refused = await reconciler.run_pass(trusted=self.steerable)
        self._problem, self._reconciled = reconciler.problem, True
        if refused_groups:
            self._problem = f"refuses groups: {min(refused_groups)}; set groups = false"
        if self.steerable:
            follower.reconciled(self, began, refused)

    async def _start_writing(self, connection: Connection, follower: Follower) -> Reconciler:
        """Ask what the switch can do. What a full table leaves open stays as it was thought."""
        modern, before = connection.dialect.modern, self.able
        findings = await Trials(self.table, connection).optional_features()
        answers = {each.capability: each.works for each in findings if each.works is not None}
        found = replace(self.found, ipv6=modern, **answers)
        self._groups = await connection.read_groups() if found.groups else {}
        others = self.ownership.others_among(self._groups)
        self._group_conflict = group_conflict(self._domains, others, self._ports)
        self.assume(
            connection.dialect, replace(found, groups=False) if self._group_conflict else found
        )
        self.table.rates.clear()
        self.table.matches.clear()
        self.table.traffic.clear()
        if self.able != before:
            follower.abilities_changed(self)
        self._reconciler = Reconciler(self.name, self.table, connection)
        self._tell_of_ports(follower)
        return self._reconciler

    def _stop_writing(self) -> None:
        if self._reconciler is not None:
            self._reconciler.writer.stop()
        self._reconciler, self._reconciled = None, False

    def _tell_of_ports(self, follower: Follower) -> None:
        """A spare's ports say nothing of the firewalls and sensors."""
        if self.steerable:
            follower.ports_changed(self)

    async def _reconcile_groups(self, connection: Connection) -> list[SwitchError]:
        self.ownership.note_groups(self.table.groups)
        changes, found = self._group_changes, await connection.read_groups()
        if changes == self._group_changes:
            self._groups = found
        pending = self.push_groups()
        return list((await pending.reply()).errors.values()) if pending else []

    def _send(self, cookies: Collection[int], lane: Lane) -> Awaitable[Errors]:
        if self._reconciler is None:
            raise Disconnected("it is not connected")
        return self._reconciler.writer.send(cookies, lane)

    def _count_traffic(self, entry: Entry, count: int | None) -> None:
        if count is not None:
            self.table.traffic.observe(entry, count, gone=not self.table.wanted(entry.cookie))

    def _losses(self) -> Iterator[str]:
        yield from self.dialect.lost if self.dialect else ()
        if not self.able.tcp_flags:
            which = "early bypasses" if self.config.allow_syn else "TCP bypasses"
            yield f"TCP flags: no {which}, and sensors do not see a shunted connection close"
        if self._group_conflict and self.config.groups is not False:
            yield f"groups, and so the fastest failover: {self._group_conflict}"
        if not self.counts_bytes:
            yield "byte counts and rates, and balancing by traffic"
