"""The controller's view of one sensor's filter, which it keeps in line with the domain's table."""

import asyncio
import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from time import monotonic

from spillway.api import sensor
from spillway.api.sensor import Counts, Report, Totals
from spillway.api.status import FilterStatus
from spillway.backends.xdp.connection import Connection
from spillway.backends.xdp.table import Table
from spillway.util.tasks import in_batches

POLL_INTERVAL = 1.0


class Filter:
    def __init__(
        self, name: str, table: Table, on_reconciled: Callable[[Mapping[str, str]], None]
    ) -> None:
        """`on_reconciled` takes the entries that the filter has refused, each with the error."""
        self.name, self._table, self._on_reconciled = name, table, on_reconciled
        self._connection: Connection | None = None
        # The entries that the filter had when it last reported, with their counts.
        self.entries: dict[str, Counts] = {}
        self._forget_readings()

    @property
    def reachable(self) -> bool:
        """Whether the filter can take a change, which needs a reading of its agent's clock."""
        return self._connection is not None and not self._connection.closed and bool(self._totals)

    @property
    def ready(self) -> bool:
        return self.reachable and self._reconciled

    async def serve(self, connection: Connection) -> None:
        """Read and reconcile the filter until its agent is lost."""
        self.disconnect("another agent has connected with the same token")
        self._connection, self.entries = connection, {}
        self._forget_readings()
        while await self._reconcile(connection):  # noqa: ASYNC110
            await asyncio.sleep(POLL_INTERVAL)

    def disconnect(self, why: str) -> None:
        if self._connection:
            self._connection.close(why)

    def send(self, entries: Collection[str]) -> "asyncio.Future[list[Report | None]]":
        """Send entries as the table now has them. A report is None if the agent was lost."""
        assert self._connection is not None
        names, reports = list(entries), []
        for start in range(0, len(names), sensor.PAGE):
            deadlines = {each: self._deadline(each) for each in names[start : start + sensor.PAGE]}
            order = sensor.Change.model_construct(deadlines=deadlines)
            reports.append(self._connection.order(order, partial(self._take, ordered=deadlines)))
        return asyncio.gather(*reports)

    def status(self) -> FilterStatus:
        hello = self._connection.hello if self._connection and self.reachable else None
        passed, dropped = self._total_rates if hello and self._total_rates else (None, None)
        return FilterStatus(
            name=self.name,
            state="ready" if self.ready else "reconciling" if hello else "disconnected",
            interfaces=dict(hello.interfaces) if hello else {},
            entries=len(self.entries) if hello else None,
            max_entries=sensor.MAX_ENTRIES,
            passed=passed,
            dropped=dropped,
        )

    def rate_of(self, entry: str) -> float | None:
        if not self.ready or self._total_rates is None or entry in self._unread:
            return None
        return self._rates.get(entry, 0.0) if entry in self.entries else None

    def _forget_readings(self) -> None:
        self.read_at, self._reconciled = -math.inf, False
        self._totals: Totals | None = None
        # The agent's clock is at least this far ahead. A report's delay can only understate that,
        # so an entry never outlasts its shunt, however long an order takes to arrive.
        self._clock_ahead = -math.inf
        self._total_rates: tuple[float, float] | None = None
        # Each entry's bytes since the last reading, and its rate before that.
        self._carried = Counter[str]()
        self._rates: dict[str, float] = {}
        # The entries that have been added since the last reading.
        self._unread: set[str] = set()

    def _deadline(self, entry: str) -> float | None:
        deadline = self._table.deadline_of(entry)
        return None if deadline is None else deadline + self._clock_ahead

    async def _reconcile(self, connection: Connection) -> bool:
        """Read the filter, and send what differs. Return False if the agent is lost."""
        began, refused = monotonic(), dict[str, str]()
        await connection.order(sensor.Read(), self._take)
        if connection.closed or not self._totals:
            connection.close("its reading has no totals")
            return False
        wanted = self._table.entries()
        # The deadlines may have moved while the agent was away.
        added = wanted - self.entries.keys() if self._reconciled else set(wanted)
        async for page in in_batches([*added, *(self.entries.keys() - wanted)], sensor.PAGE):
            if connection.closed or (report := (await self.send(page))[0]) is None:
                return False
            refused |= refusals(self.name, report)
        if connection.closed:
            return False
        self.read_at, self._reconciled = began, True
        self._on_reconciled(refused)
        return True

    def _take(self, report: Report, ordered: Collection[str] = ()) -> None:
        """Take in a report. `ordered` are the entries of the change that it answers."""
        for entry, counts in report.counts.items():
            if before := self.entries.get(entry):
                self._carried[entry] += max(0, sum(counts) - sum(before))
            elif ordered:
                self._unread.add(entry)
            self.entries[entry] = counts
            for claim in self._table.claims_on(entry):
                claim.observe(self.name, counts)
        for entry in report.gone:
            self.entries.pop(entry, None)
            # A new shunt may have claimed the entry while it was being deleted.
            for claim in self._table.claims_on(entry) if entry in report.counts else ():
                claim.start_from(self.name, (0, 0))
        self._lose(entry for entry in report.gone if entry not in ordered)
        if len(self.entries) > sensor.MAX_ENTRIES:
            self.disconnect("it reports more entries than a filter can have")
        if report.totals:
            self._end_reading(report.totals)

    def _end_reading(self, totals: Totals) -> None:
        before, self._totals = self._totals, totals
        self._clock_ahead = max(self._clock_ahead, totals.clock - monotonic())
        if before is None:
            self._lose(self._table.entries() - self.entries.keys())
        elif (seconds := totals.clock - before.clock) > 0:
            self._rates = {entry: 8 * count / seconds for entry, count in self._carried.items()}
            passed, dropped = totals.passed - before.passed, totals.dropped - before.dropped
            self._total_rates = 8 * passed / seconds, 8 * dropped / seconds
        self._carried, self._unread = Counter(), set()

    def _lose(self, entries: Iterable[str]) -> None:
        for entry in entries:
            for claim in self._table.claims_on(entry):
                claim.lose(self.name)


def refusals(name: str, report: Report) -> dict[str, str]:
    return {
        entry: f"the filter of {name} has no room (error {number}: {os.strerror(number)})"
        for entry, number in report.refused.items()
    }
