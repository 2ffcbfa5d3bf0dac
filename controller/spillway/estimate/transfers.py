"""Find the large transfers among connections, as Spillway's threshold would have found them.

conn.log gives only a connection's start, duration and bytes. So each is taken to run at an even
rate.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import NamedTuple

from spillway.estimate.load import MINUTE

# A service that stays busy is passed on in parts of this many connections, which bounds memory.
MAX_PART = 50_000


@dataclass(frozen=True)
class Thresholds:
    """The settings of the Zeek package that have these names, with its defaults."""

    threshold_bytes: int = 10_000_000
    threshold_time: int = MINUTE
    idle_timeout: int = 5 * MINUTE

    @property
    def least_bytes(self) -> int:
        """A smaller connection is taken to have too few packets for Zeek to measure it."""
        return min(10_000, self.threshold_bytes // 10)


class Service(NamedTuple):
    client: str
    server: str
    port: int
    proto: str


class Connection(NamedTuple):
    start: int
    end: int
    # The bytes of both directions, and those of the larger one.
    bytes: int
    size: int
    client_sends: bool
    orig_p: int | None
    # This is conn.log's column `service`.
    protocols: str
    local_orig: bool | None
    local_resp: bool | None

    def bytes_before(self, at: int) -> int:
        start, end = self.start, self.end
        return self.bytes * (min(max(at, start), end) - start) // (end - start)

    def passes_at(self, limits: Thresholds) -> int | None:
        """Return the time at which the connection passes the threshold by itself, if it does."""
        if self.size < limits.threshold_bytes:
            return None
        needs = _divide_up((self.end - self.start) * limits.threshold_bytes, self.size)
        return self.start + needs if needs <= limits.threshold_time else None


class Transfer(NamedTuple):
    """The connections that one shunt would cover, or one that is large but too slow for any."""

    service: Service
    connections: list[Connection]
    # The time at which it passes the threshold, if it does.
    passes_at: int | None
    end: int
    # The bytes that count for `min_size`, with those of earlier parts.
    size: int
    # This is a further part of the previous transfer.
    continues: bool = False


def find_transfers(
    service: Service, connections: Iterable[Connection], limits: Thresholds
) -> Iterator[Transfer]:
    """Yield the large transfers of one service, whose connections are in order of their start."""
    if service.proto != "tcp":
        # Only TCP connections are added up.
        for each in connections:
            yield from _by_itself(service, each, limits)
        return
    stream = iter(connections)
    upcoming = next(stream, None)
    while upcoming:
        window = _Window(limits)
        recent = deque[Connection]()
        passes_at = None
        while upcoming and passes_at is None:
            window.add(upcoming)
            recent.append(upcoming)
            upcoming = next(stream, None)
            passes_at = window.advance(upcoming.start if upcoming else math.inf)
            if passes_at is None and len(recent) >= 2 * window.connections() + 1:
                # Those that have left the window can no longer be part of a service's transfer.
                for _ in range(len(recent)):
                    if (each := recent.popleft()).end + limits.threshold_time > window.now:
                        recent.append(each)
                    else:
                        yield from _by_itself(service, each, limits)
        if passes_at is None:
            return
        part = []
        for each in recent:
            if each.end + limits.threshold_time > passes_at:
                part.append(each)
            else:
                yield from _by_itself(service, each, limits)
        end, size, continues = max(c.end for c in part), sum(c.size for c in part), False
        while upcoming and upcoming.start < end + limits.idle_timeout:
            if len(part) >= MAX_PART:
                yield Transfer(service, part, passes_at, end, size, continues)
                part, continues = [], True
            part.append(upcoming)
            end, size = max(end, upcoming.end), size + upcoming.size
            upcoming = next(stream, None)
        yield Transfer(service, part, passes_at, end, size, continues)


def _by_itself(service: Service, each: Connection, limits: Thresholds) -> Iterator[Transfer]:
    if each.size >= limits.threshold_bytes:
        yield Transfer(service, [each], each.passes_at(limits), each.end, each.size)


def _divide_up(number: int, by: int) -> int:
    return -(-number // by)


class _Window:
    """Follows the bytes that some connections carried in the latest `threshold_time`.

    That sum changes at a constant slope, except where a connection's start or end enters or leaves
    the window. The sums are whole numbers of a tiny unit, so no rounding error builds up.
    """

    _UNITS_PER_BYTE = 2**60

    def __init__(self, limits: Thresholds) -> None:
        self._length = limits.threshold_time
        self._goal = limits.threshold_bytes * self._UNITS_PER_BYTE
        self._slope_changes: list[tuple[int, int]] = []
        self._sum = self._slope = 0
        self.now = 0

    def connections(self) -> int:
        """Return a number that is at least that of the connections in the window."""
        return len(self._slope_changes)

    def add(self, connection: Connection) -> None:
        """Add a connection that starts at the time to which the window has advanced."""
        start, end, changes = connection.start, connection.end, self._slope_changes
        rate = _divide_up(connection.size * self._UNITS_PER_BYTE, end - start)
        self.now = start
        self._slope += rate
        heappush(changes, (end, -rate))
        heappush(changes, (start + self._length, -rate))
        heappush(changes, (end + self._length, rate))

    def advance(self, to: float) -> int | None:
        """Move the window on. Stop if the sum reaches the threshold, and return that time."""
        changes = self._slope_changes
        while changes:
            due = changes[0][0] <= to
            at, change = heappop(changes) if due else (int(to), 0)
            reached = self._sum + self._slope * (at - self.now)
            if reached >= self._goal:
                return self.now + _divide_up(self._goal - self._sum, self._slope)
            self.now, self._sum = at, reached
            self._slope += change
            if not due:
                break
        return None
