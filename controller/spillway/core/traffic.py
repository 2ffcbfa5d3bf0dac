"""What one switch carries, by where it enters and where it leaves.

Entries that act alike share one count, so the work beyond reading the counters does not grow with
the number of shunts, and the bytes of an entry that has gone still count.
"""

from bisect import bisect
from collections import Counter, deque
from collections.abc import Set
from typing import NamedTuple

from spillway.core.entries import Band, Entry, Output

# A switch's counters move in steps of up to half a second, which this many seconds even out.
WINDOW = 4.0
_BANDS = sorted(Band)


class Way(NamedTuple):
    in_port: int | None
    band: Band
    outputs: tuple[Output, ...]
    # Whether its bytes are a shunt's. The fragments that a wide shunt turns away are not.
    shunted: bool


class _Span(NamedTuple):
    began: float
    ended: float
    octets: Counter[Way]


class Traffic:
    def __init__(self) -> None:
        # Each counter at the last reading of the table, and since. None if its past is unknown.
        self._counts: dict[int, int | None] = {}
        self._fresh: dict[int, int | None] = {}
        self._octets: Counter[Way] = Counter()
        self._spans: deque[_Span] = deque()
        self._read_at: float | None = None

    def clear(self) -> None:
        """After a gap in the readings, nobody knows when the bytes passed."""
        self._counts, self._fresh = {}, {}
        self._octets, self._spans, self._read_at = Counter(), deque(), None

    def observe(self, entry: Entry, count: int, *, gone: bool = False) -> None:
        before = self._counts.pop(entry.cookie, None if self._read_at is None else 0)
        before = self._fresh.pop(entry.cookie, before)
        if not gone:
            self._fresh[entry.cookie] = count
        if before is not None and count != before:
            band = _BANDS[bisect(_BANDS, entry.priority) - 1]
            way = Way(entry.match.in_port, band, entry.outputs, entry.counts_as is not None)
            # A counter that has fallen has started again.
            self._octets[way] += count - before if count > before else count

    def end_reading(self, now: float, skipped: Set[int]) -> None:
        """The whole table has been read, but for the entries that changed meanwhile."""
        for cookie in skipped:
            if self._read_at is None or cookie in self._counts:
                self._fresh.setdefault(cookie, self._counts.get(cookie))
        self._counts, self._fresh = self._fresh, {}
        if self._read_at is not None:
            self._spans.append(_Span(self._read_at, now, self._octets))
            while len(self._spans) > 1 and now - self._spans[1].began >= WINDOW:
                self._spans.popleft()
        self._read_at, self._octets = now, Counter()

    def rates(self) -> dict[Way, float] | None:
        """Bits a second, once the table has been read twice."""
        if not self._spans or (seconds := self._spans[-1].ended - self._spans[0].began) <= 0:
            return None
        octets: Counter[Way] = Counter()
        for span in self._spans:
            octets.update(span.octets)
        return {way: 8 * count / seconds for way, count in octets.items()}
