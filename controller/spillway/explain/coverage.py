"""Find the parts of a span for which Zeek's logs have no data."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence

from spillway.api.values import Outbound
from spillway.explain.rows import Status

# The manager writes a status row every minute, so the newest one speaks for this long after it.
_FRESH = 90.0
_SHORTEST = 1.0


class Gap(Outbound):
    """A time of which the logs say nothing, or not everything."""

    since: float
    until: float
    missing_rows: int | None = None
    """How many rows of spillway.log are missing. Null if Zeek may not have run at all."""


def find_gaps(
    since: float,
    until: float,
    *,
    now: float,
    statuses: Sequence[Status],
    files: Iterable[tuple[float, float]],
    row_times: Sequence[float],
) -> list[Gap]:
    """Return the gaps in order. `files` has the first and the last time of each spillway.log.

    `statuses` and `row_times` are sorted.
    """
    covered = [*files, *((status.since, status.at) for status in statuses)]
    if statuses and now - statuses[-1].at < _FRESH:
        covered.append((statuses[-1].at, now))
    inside = (status for status in statuses if status.at >= since and status.since <= until)
    gaps = [*_uncovered(since, min(until, now), covered), *_incomplete(inside, row_times)]
    return sorted(gaps, key=lambda gap: gap.since)


def _uncovered(since: float, until: float, covered: list[tuple[float, float]]) -> Iterator[Gap]:
    for start, end in [*sorted(covered), (until, until)]:
        if min(start, until) - since >= _SHORTEST:
            yield Gap(since=since, until=min(start, until))
        since = max(since, end)


def _incomplete(statuses: Iterable[Status], row_times: Sequence[float]) -> list[Gap]:
    gaps: list[Gap] = []
    joins = False
    for status in statuses:
        found = bisect_right(row_times, status.at) - bisect_left(row_times, status.since)
        if (missing := status.rows - found) > 0:
            start = status.since
            if joins:
                last = gaps.pop()
                start, missing = last.since, missing + (last.missing_rows or 0)
            gaps.append(Gap(since=start, until=status.at, missing_rows=missing))
        # A lost file has quiet minutes too, and they do not divide its gap.
        joins = missing > 0 or (joins and found == 0)
    return gaps
