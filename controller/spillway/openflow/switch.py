"""Keep one switch's table equal to the one it should hold."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from time import monotonic

from spillway.api.messages import Code, Refusal, SwitchStatus
from spillway.config.network import SwitchConfig
from spillway.core.entries import Entry
from spillway.core.reconcile import Survey, hard_timeout
from spillway.core.table import Claim, Table
from spillway.openflow import codec
from spillway.openflow.codec import Garbled, SwitchError
from spillway.openflow.connection import Connection, Disconnected, Pending

log = logging.getLogger(__name__)

# Encoding this many entries holds the loop for about 10 ms.
_BATCH = 50
# Reading a large table is hard work for a switch; it gets at most this share of the time.
_READING_SHARE = 0.2
# A switch's counters trail its traffic, so only those that have stood still this long are whole.
_COUNTER_LAG = 1.0

# Called after each reconciliation with when it began, and the entries that the switch refused.
Reconciled = Callable[["Switch", float, Mapping[int, SwitchError]], None]


class Switch:
    def __init__(self, name: str, config: SwitchConfig, defaults: Iterable[Entry]) -> None:
        self.name = name
        self.config = config
        self.table = Table(config, defaults)
        self.connection: Connection | None = None
        self._reconciled = False
        self._problem: str | None = "has not connected yet"
        self._survey: Survey | None = None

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
            entries=len(self.table),
            foreign_entries=self.table.foreign_entries,
            rival_entries=self.table.rival_entries,
            max_entries=self.config.max_entries,
        )

    @property
    def ready(self) -> bool:
        return self.connection is not None and self._reconciled

    def check_ready(self) -> None:
        if not self.ready:
            raise Refusal(Code.UNAVAILABLE, f"switch {self.name} is {self.status().state}")

    async def confirm(self, claim: Claim) -> None:
        """Send a claim's entries; return once the switch has taken them all, or raise `Refusal`."""
        try:
            errors = (await self._push(claim.entries).reply()).errors
        except Disconnected as error:
            raise Refusal(Code.UNAVAILABLE, f"lost switch {self.name}: {error}") from None
        for refused in errors.values():
            code = Code.TABLE_FULL if refused.table_full else Code.SWITCH_ERROR
            raise Refusal(code, f"switch {self.name} refused an entry: {refused}")

    async def withdraw(self, claim: Claim) -> bool:
        """Read a claim's counters a last time and release it; say if the switch confirmed that.

        If it did not, the next reconciliation removes what is left.
        """
        connection, readings = self.connection, {}
        if connection is not None:
            readings = {cookie: connection.read(cookie) for cookie in claim.entries}
            # Without a barrier, a switch may delete first and read afterwards.
            connection.change({})
        self.table.release(claim)
        try:
            removal = self._push(claim.entries)
            for cookie, reading in readings.items():
                rows = [
                    r for body in (await reading.reply()).bodies for r in codec.parse_rows(body)
                ]
                claim.observe(cookie, rows[0].byte_count if rows else None, monotonic())
            if monotonic() - claim.active_at < _COUNTER_LAG:
                claim.meter.complete = False
            return not (await removal.reply()).errors
        except (Disconnected, Garbled):
            claim.meter.complete = False
            return False

    async def serve(self, connection: Connection, interval: float, done: Reconciled) -> None:
        """Reconcile now, and again every `interval`, until the connection closes."""
        self.connection, self._reconciled, self._problem = connection, False, None
        log.info("switch %s connected from %s", self.name, connection.address)
        try:
            while True:
                began = monotonic()
                done(self, began, await self._reconcile(connection))
                pause = max(interval, (monotonic() - began) * (1 / _READING_SHARE - 1))
                await asyncio.wait([connection.closed], timeout=min(pause, 10 * interval))
        except (Disconnected, Garbled) as error:
            self._problem = str(error)
            log.warning("lost switch %s: %s", self.name, error)
        finally:
            self.connection = self._survey = None

    async def _reconcile(self, connection: Connection) -> dict[int, SwitchError]:
        self._survey = survey = Survey(self.table)
        for body in (await connection.read().reply()).bodies:
            survey.take(codec.parse_rows(body), monotonic())
            await asyncio.sleep(0)
        cookies = survey.finish(monotonic())
        self._survey = None

        errors: dict[int, SwitchError] = {}
        # Batches of their own put a barrier between the additions and the deletions.
        additions = [cookie for cookie in cookies if self.table.wanted(cookie)]
        for phase in (additions, cookies[len(additions) :]):
            for start in range(0, len(phase), _BATCH):
                errors |= (await self._push(phase[start : start + _BATCH]).reply()).errors

        problem = f"refuses {len(errors)} entries: {min(errors.values())}" if errors else None
        if problem and problem != self._problem:
            log.error("switch %s %s", self.name, problem)
        elif not problem and (cookies or not self._reconciled):
            deletions = len(cookies) - len(additions)
            log.info(
                "switch %s: added %d entries, deleted %d", self.name, len(additions), deletions
            )
        self._problem, self._reconciled = problem, True
        return errors

    def _push(self, cookies: Collection[int]) -> Pending:
        """Make these entries what the table says now, whether that adds or deletes them."""
        if self.connection is None:
            raise Disconnected("it is not connected")
        if self._survey is not None:
            self._survey.changed.update(cookies)
        now = monotonic()
        wanted = {cookie: self.table.wanted(cookie) for cookie in cookies}
        return self.connection.change(
            {cookie: (w.entry, hard_timeout(w, now)) if w else None for cookie, w in wanted.items()}
        )
