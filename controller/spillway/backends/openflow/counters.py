"""Turn the byte counters of entries into rates, in bits a second.

A switch's counters move in steps of up to half a second, so every rate is taken over a longer span.
"""

from collections import Counter, deque
from collections.abc import Iterable, KeysView, Set
from dataclasses import dataclass
from typing import NamedTuple

from spillway.backends.openflow.actions import Outputs
from spillway.backends.openflow.entries import Band, Entry

# A shunt's rate is measured over at least this many seconds.
_SHORTEST_SPAN = 1.9
# A switch credits packets late, so an entry younger than this may count some that preceded it.
_SETTLED = 1.0
# The rates of a domain's paths are averaged over this many seconds.
WINDOW = 4.0


@dataclass(slots=True)
class RateEstimator:
    """The present rate of one entry of a shunt, timed by the switch's own clock."""

    age: float
    octets: int
    # The rate is None until two readings of the same counter lie far enough apart.
    rate: float | None = None

    def observe(self, age: float, octets: int) -> None:
        if octets < self.octets:
            self.rate = None
        elif age - self.age >= _SHORTEST_SPAN:
            self.rate = 8 * (octets - self.octets) / (age - self.age)
        elif age >= self.age:
            return
        # An entry that is younger than before has been renewed, and its last rate stands.
        self.age, self.octets = age, octets


class _Sample(NamedTuple):
    age: float
    octets: int


class Rates:
    """The rates of entries by cookie, each measured from when it was last taken."""

    def __init__(self) -> None:
        self._since: dict[int, _Sample] = {}
        self._latest: dict[int, _Sample] = {}

    def cookies(self) -> KeysView[int]:
        return self._since.keys()

    def observe(self, cookie: int, age: float, count: int) -> None:
        latest = self._latest.get(cookie)
        if latest and (age < latest.age or count < latest.octets):
            # The entry is new, its counter has wrapped, or this reading is older than the last.
            self.forget([cookie])
        self._latest[cookie] = sample = _Sample(age, count)
        if age >= _SETTLED:
            self._since.setdefault(cookie, sample)

    def forget(self, cookies: Iterable[int]) -> None:
        for cookie in cookies:
            self._since.pop(cookie, None)
            self._latest.pop(cookie, None)

    def clear(self) -> None:
        self.forget(list(self._latest))

    def count(self, cookie: int) -> int:
        return self._latest[cookie].octets if cookie in self._latest else 0

    def take(self, cookies: list[int], shortest: float) -> float | None:
        """Return the entries' total rate since it was last taken, and start a new span.

        Return None, and start nothing, unless every entry's span is at least `shortest` seconds.
        """
        rate = 0.0
        for cookie in cookies:
            if (since := self._since.get(cookie)) is None:
                return None
            age, octets = self._latest[cookie]
            if age - since.age < shortest:
                return None
            rate += 8 * (octets - since.octets) / (age - since.age)
        for cookie in cookies:
            self._since[cookie] = self._latest[cookie]
        return rate


class Way(NamedTuple):
    """What entries have in common if their traffic takes the same path."""

    in_port: int | None
    band: Band
    outputs: Outputs
    # Whether the bytes count for a shunt. The fragments that a wide shunt turns away do not.
    shunted: bool
    vlan: int | None = None


class _Span(NamedTuple):
    began: float
    ended: float
    octets: Counter[Way]


class Traffic:
    """The bytes that all of a switch's entries carried in the last `WINDOW` seconds, by path."""

    def __init__(self) -> None:
        # Each entry's counter at the last reading of the table, and in the present reading. A value
        # is None if the entry has not been read yet.
        self._counts: dict[int, int | None] = {}
        self._fresh: dict[int, int | None] = {}
        self._octets: Counter[Way] = Counter()
        self._spans: deque[_Span] = deque()
        self._read_at: float | None = None

    def clear(self) -> None:
        """Start again after a gap in the readings, since it is unknown when its bytes passed."""
        self._counts, self._fresh = {}, {}
        self._octets, self._spans, self._read_at = Counter(), deque(), None

    def observe(self, entry: Entry, count: int, *, gone: bool = False) -> None:
        """Take in an entry's counter. `gone` says that this is its last reading."""
        before = self._counts.pop(entry.cookie, None if self._read_at is None else 0)
        before = self._fresh.pop(entry.cookie, before)
        if not gone:
            self._fresh[entry.cookie] = count
        if before is not None and count != before:
            match, shunted = entry.match, entry.counts_as is not None
            way = Way(match.in_port, entry.band, entry.outputs, shunted, match.vlan)
            # A counter that has fallen has started again.
            self._octets[way] += count - before if count > before else count

    def end_reading(self, now: float, skipped: Set[int]) -> None:
        """End a reading of the whole table, which `skipped` the entries that changed meanwhile."""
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
        """Return each path's rate, or None until the table has been read twice."""
        if not self._spans or (seconds := self._spans[-1].ended - self._spans[0].began) <= 0:
            return None
        octets: Counter[Way] = Counter()
        for span in self._spans:
            octets.update(span.octets)
        return {way: 8 * count / seconds for way, count in octets.items()}
