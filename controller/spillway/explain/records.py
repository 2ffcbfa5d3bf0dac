"""Gather what Zeek's logs and the controller have recorded of a span of time."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from spillway.api.client import Client, Unreachable
from spillway.api.messages import MAX_PAGE, Refusal, ShuntView
from spillway.api.queries import HistoryQuery
from spillway.api.standby import Elsewhere, describe_gaps
from spillway.api.status import Status as ControllerStatus
from spillway.explain.coverage import Gap, find_gaps
from spillway.explain.rows import Connection, Step, parse_connection, parse_status, parse_step
from spillway.explain.transfers import Shunt, Transfer, find_shunts, find_transfers
from spillway.explain.zeek_logs import Only, ZeekLogs

MAX_ROWS = 5_000_000
# By default a shunt lasts a day at most, so its other rows are within this of the span.
MARGIN = 25 * 3600.0
# Zeek may log a verdict this many seconds before a connection opens, or after it has closed.
SLACK = 15.0
_DEFAULT_SPAN = 7 * 86400.0


class TooManyRows(Exception):
    def __init__(self) -> None:
        super().__init__(f"the span has more than {MAX_ROWS:,} rows; give a shorter one")


@dataclass
class Records:
    since: float
    until: float
    now: float
    logs: ZeekLogs
    # These two reach up to `MARGIN` beyond the span.
    shunts: list[Shunt] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    # The policies that Zeek had at some time in the span, by spillway_status.log.
    policies: set[str] = field(default_factory=set)
    gaps: list[Gap] = field(default_factory=list)
    # This is None if the controller was not read.
    controller: ControllerStatus | None = None
    notes: list[str] = field(default_factory=list)

    def all_notes(self) -> list[str]:
        return self.notes + self.logs.problems()

    def in_span(self) -> list[Transfer]:
        return [t for t in self.transfers if t.first.at < self.until and t.last_seen >= self.since]

    def connections(self, only: Only) -> Iterator[Connection]:
        """Read conn.log around the span. It has a connection only once that has closed."""
        for path in self.logs.files("conn", self.since, self.until + MARGIN):
            yield from self.logs.read(path, parse_connection, only)


def default_since(logs: ZeekLogs, until: float) -> float:
    """Return the start of the week before `until`, or of the logs' last week if they are older."""
    newest = logs.newest_start()
    stale = newest is not None and newest < until - _DEFAULT_SPAN
    return (newest if newest and stale else until) - _DEFAULT_SPAN


async def gather(logs: ZeekLogs, client: Client | None, since: float, until: float) -> Records:
    now = time.time()
    records = Records(since, until, now, logs)
    steps = _read_logs(records)
    history = await _read_history(records, client) if client else []
    records.shunts = find_shunts(steps, history)
    records.transfers = find_transfers(steps, records.shunts)
    unknown = sum(
        shunt.view is None and step.at < until and shunt.end >= since
        for shunt in records.shunts
        if (step := shunt.installed)
    )
    if records.controller and unknown:
        records.notes.append(
            f"Shunts in Zeek's log that the controller's history lacks: {unknown}. "
            "It may have pruned them, or this token may not see them."
        )
    return records


def _read_logs(records: Records) -> list[Step]:
    logs, since, until = records.logs, records.since - MARGIN, records.until + MARGIN
    rows: list[Step | float] = []
    # The rows of each file, by the first and the last of their times.
    extents: dict[tuple[float, float], list[Step | float]] = {}
    for path in logs.files("spillway", since, until):
        wanted = (row for row in logs.read(path, parse_step) if since <= _time_of(row) <= until)
        found = list(islice(wanted, MAX_ROWS - len(rows) + 1))
        if len(rows) + len(found) > MAX_ROWS:
            raise TooManyRows
        if not found:
            continue
        first, last = min(map(_time_of, found)), max(map(_time_of, found))
        # A file may be there twice, as it is while zeekctl compresses it.
        if seen := {r for (a, b), old in extents.items() if a <= last and b >= first for r in old}:
            found = [row for row in found if row not in seen]
        extents.setdefault((first, last), []).extend(found)
        rows += found
    files = logs.files("spillway_status", records.since, until)
    statuses = sorted(
        {s for path in files for s in logs.read(path, parse_status)}, key=lambda s: s.at
    )
    records.gaps = find_gaps(
        records.since,
        records.until,
        now=records.now,
        statuses=statuses,
        files=extents,
        row_times=sorted(map(_time_of, rows)),
    )
    inside = {s.policies for s in statuses if s.at >= records.since and s.since <= records.until}
    records.policies.update(*inside)
    return sorted((row for row in rows if isinstance(row, Step)), key=lambda step: step.at)


def _time_of(row: Step | float) -> float:
    return row.at if isinstance(row, Step) else row


async def _read_history(records: Records, client: Client) -> list[ShuntView]:
    since, until = records.since - MARGIN, records.until
    history: list[ShuntView] = []
    try:
        query, gaps = HistoryQuery(since=since, until=until, limit=MAX_PAGE), set[Elsewhere]()
        async for view in client.history(query, gaps):
            history.append(view)
            if len(history) > MAX_ROWS:
                raise TooManyRows
        records.notes += describe_gaps(gaps)
        records.controller = await client.status()
    except (Refusal, Unreachable) as error:
        records.notes.append(f"The controller was not read: {error}.")
    return history
