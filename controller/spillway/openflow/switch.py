"""Keep one switch's table equal to the one it should hold."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import Protocol

from spillway.api.messages import Code, Refusal
from spillway.api.status import SwitchStatus
from spillway.config.network import SwitchConfig
from spillway.core.reconcile import Survey, hard_timeout, is_expendable, to_make_room
from spillway.core.table import Claim, Table
from spillway.openflow.connection import Connection, Disconnected, Pending
from spillway.openflow.convoy import Convoy
from spillway.openflow.dialect import Dialect, SwitchError
from spillway.openflow.wire import Garbled

log = logging.getLogger(__name__)

# Encoding this many entries holds the loop for up to 10 ms.
_BATCH = 50
# Reading a large table is hard work for a switch; it gets at most this share of the time.
_READING_SHARE = 0.2
# A switch's counters trail its traffic, so only those that have stood still this long are whole.
_COUNTER_LAG = 1.0
_GIVES_WAY = SwitchError("its table is full, and blocks and default paths come first", True)


class Follower(Protocol):
    def abilities_changed(self, switch: "Switch") -> None:
        """It has connected with another dialect. Nothing has been sent yet."""

    def ports_changed(self, switch: "Switch") -> None: ...

    def reconciled(
        self, switch: "Switch", began: float, refused: Mapping[int, SwitchError]
    ) -> None:
        """Its counters are fresh as of `began`."""


class Switch:
    def __init__(self, name: str, config: SwitchConfig, table: Table, highest_port: int) -> None:
        self.name = name
        self.config = config
        self.table = table
        self.highest_port = highest_port
        # That of its last connection.
        self.dialect: Dialect | None = None
        self.connection: Connection | None = None
        self._reconciled = False
        self._problem: str | None = "has not connected yet"
        self._survey: Survey | None = None
        self._convoy = Convoy(self._push)
        # The switch's groups as far as is known, and how often they have been changed.
        self._groups: dict[int, int | None] = {}
        self._group_changes = 0

    def status(self) -> SwitchStatus:
        if self.connection is None:
            state = "disconnected"
        elif not self._reconciled:
            state = "reconciling"
        else:
            state = "degraded" if self._problem else "ready"
        return SwitchStatus(
            name=self.name,
            dpid=f"{self.config.dpid:016x}",
            state=state,
            problem=self._problem,
            openflow=self.dialect.name if self.dialect else None,
            lost=list(self.dialect.lost) if self.dialect else [],
            entries=len(self.table.cookies()),
            foreign_entries=self.table.foreign_entries,
            rival_entries=self.table.rival_entries,
            max_entries=self.config.max_entries,
        )

    @property
    def ready(self) -> bool:
        return self.connection is not None and self._reconciled

    @property
    def ipv6(self) -> bool:
        return self.dialect is None or self.dialect.modern

    @property
    def tcp_flags(self) -> bool:
        return self.config.tcp_flags and (self.dialect is None or self.dialect.modern)

    @property
    def groups(self) -> bool:
        return self.config.groups and (self.dialect is None or self.dialect.modern)

    def port_is_up(self, number: int) -> bool:
        port = self.connection.ports.get(number) if self.connection else None
        return port is not None and port.up

    def port_is_down(self, number: int) -> bool:
        """False for a port of which the switch has said nothing."""
        known = self.connection is not None and number in self.connection.ports
        return known and not self.port_is_up(number)

    def check_ready(self) -> None:
        if not self.ready:
            raise Refusal(Code.UNAVAILABLE, f"switch {self.name} is {self.status().state}")

    async def confirm(self, claim: Claim, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Send a claim's entries; return once the switch has taken them all, or raise `Refusal`."""
        try:
            pending = await self._convoy.send(claim.entries)
            meanwhile()
            errors = (await pending.reply()).errors
        except Disconnected as error:
            raise Refusal(Code.UNAVAILABLE, f"lost switch {self.name}: {error}") from None
        for refused in (error for cookie, error in errors.items() if cookie in claim.entries):
            code = Code.TABLE_FULL if refused.table_full else Code.SWITCH_ERROR
            raise Refusal(code, f"switch {self.name} refused an entry: {refused}")

    def resend(self, claim: Claim) -> None:
        """Send a claim's entries and do not wait. Failing that, the next reconciliation does."""
        with suppress(Disconnected):
            self._push(claim.entries)

    async def withdraw(self, *claims: Claim, read: bool = True) -> bool:
        """Read the claims' counters a last time and release them; say if the switch confirmed that.

        If it did not, the next reconciliation removes what is left.
        """
        connection, readings = self.connection, {}
        entries = {cookie: entry for claim in claims for cookie, entry in claim.entries.items()}
        if connection is not None and read:
            readings = {cookie: connection.read(cookie) for cookie in entries}
            # Without a barrier, a switch may delete first and read afterwards.
            connection.change({})
        for claim in claims:
            self.table.release(claim)
        counts: dict[int, int | None] = {}
        try:
            removal = self._push(entries)
            for cookie, reading in readings.items():
                assert connection is not None
                bodies = (await reading.reply()).bodies
                rows = (row for body in bodies for row in connection.dialect.parse_rows(body))
                count = next((row.byte_count for row in rows if row.cookie == cookie), None)
                counts[cookie] = count
                if count is not None:
                    gone = not self.table.wanted(cookie)
                    self.table.traffic.observe(entries[cookie], count, gone=gone)
            now, confirmed = monotonic(), not (await removal.reply()).errors
        except (Disconnected, Garbled):
            now, confirmed, read = monotonic(), False, False
        for claim in claims:
            for cookie in claim.entries.keys() & counts.keys():
                claim.observe(cookie, counts[cookie], now)
            claim.meter.complete &= read and now - claim.active_at >= _COUNTER_LAG
        return confirmed

    async def sync(self, cookies: Sequence[int]) -> dict[int, SwitchError]:
        """Send what the table now says of these entries, and return those that were refused."""
        errors: dict[int, SwitchError] = {}
        for start in range(0, len(cookies), _BATCH):
            errors |= (await self._push(cookies[start : start + _BATCH]).reply()).errors
        return errors

    def push_groups(self) -> Pending | None:
        """Send the groups that differ. None is ever deleted: that would take entries with it."""
        changes = {g: port for g, port in self.table.groups.items() if self._groups.get(g) != port}
        if not changes or not self.groups or self.connection is None:
            return None
        pending = self.connection.change_groups(changes, self._groups)
        self._groups |= changes
        self._group_changes += 1
        return pending

    async def serve(self, connection: Connection, interval: float, follower: Follower) -> None:
        """Reconcile now, and again every `interval`, until the connection closes."""
        self.connection, self._reconciled, self._problem = connection, False, None
        could, dialect = (self.ipv6, self.tcp_flags), connection.dialect
        self.dialect = dialect
        log.info(
            "switch %s connected from %s, OpenFlow %s", self.name, connection.address, dialect.name
        )
        self.table.can_hold = None if dialect.modern else dialect.can_hold
        self.table.rates.clear()
        self.table.matches.clear()
        connection.on_silence = self._take_back
        self.table.traffic.clear()
        if (self.ipv6, self.tcp_flags) != could:
            follower.abilities_changed(self)
        try:
            await connection.list_ports()
            connection.on_port_change = lambda: follower.ports_changed(self)
            follower.ports_changed(self)
            while True:
                began = monotonic()
                follower.reconciled(self, began, await self._reconcile(connection))
                pause = max(interval, (monotonic() - began) * (1 / _READING_SHARE - 1))
                await asyncio.wait([connection.closed], timeout=min(pause, 10 * interval))
        except (Disconnected, Garbled) as error:
            self._problem = str(error)
            log.warning("lost switch %s: %s", self.name, error)
        finally:
            self.connection = self._survey = None

    async def _reconcile(self, connection: Connection) -> dict[int, SwitchError]:
        refused_groups = await self._reconcile_groups(connection) if self.groups else []
        self._survey = survey = Survey(self.table)
        async for rows in connection.read_table(len(self.table) + self.table.foreign_entries):
            survey.take(rows, monotonic())
        cookies = survey.finish(monotonic())
        self._survey = None
        if survey.misplaced and connection.dialect.modern:
            connection.change(dict.fromkeys(survey.misplaced))
            cookies = [*survey.misplaced, *(c for c in cookies if c not in survey.misplaced)]

        # Batches of their own put a barrier between the additions and the deletions.
        additions = [cookie for cookie in cookies if self.table.wanted(cookie)]
        deletions = [cookie for cookie in cookies if not self.table.wanted(cookie)]
        errors = await self.sync(additions) | await self.sync(deletions)
        no_room = {cookie for cookie, error in errors.items() if error.table_full}
        giving_way = to_make_room(self.table, no_room, len(deletions))
        self.table.crowded = giving_way is not None

        problem = f"refuses {len(errors)} entries: {min(errors.values())}" if errors else None
        if refused_groups:
            problem = f"refuses groups: {min(refused_groups)}; if it has none, set groups = false"
        if problem and problem != self._problem:
            log.error("switch %s %s", self.name, problem)
        elif not problem and (cookies or not self._reconciled):
            log.info(
                "switch %s: added %d entries, deleted %d", self.name, len(additions), len(deletions)
            )
        self._problem, self._reconciled = problem, True
        return dict.fromkeys(giving_way or (), _GIVES_WAY) | errors

    def _take_back(self, cookies: set[int]) -> None:
        """A switch that wakes would add these late, each with its whole timeout still to run."""
        late = [c for c in cookies if (wanted := self.table.wanted(c)) and is_expendable(wanted)]
        if late and self.connection is not None:
            self.connection.change(dict.fromkeys(late))

    async def _reconcile_groups(self, connection: Connection) -> list[SwitchError]:
        changes, found = self._group_changes, await connection.read_groups()
        if changes == self._group_changes:
            self._groups = found
        pending = self.push_groups()
        return list((await pending.reply()).errors.values()) if pending else []

    def _push(self, cookies: Collection[int]) -> Pending:
        """Make these entries what the table says now, whether that adds or deletes them."""
        if self.connection is None:
            raise Disconnected("it is not connected")
        if self._survey is not None:
            self._survey.changed.update(cookies)
        self.table.rates.forget(cookies)
        now = monotonic()
        if not self.connection.dialect.modern:
            for cookie in cookies:
                for claim in self.table.claims_on(cookie):
                    if cookie in claim.meter.readings:
                        # The counter is about to start again.
                        claim.observe(cookie, None, now)
        wanted = {cookie: self.table.wanted(cookie) for cookie in cookies}
        return self.connection.change(
            {cookie: (w.entry, hard_timeout(w, now)) if w else None for cookie, w in wanted.items()}
        )
