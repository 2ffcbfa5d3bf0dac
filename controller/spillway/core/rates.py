"""Bits a second, from one switch's byte counters.

Time is each entry's age by the switch's own clock, so a reply that comes late changes nothing.
Where a reading cannot be trusted there is no rate, rather than a wrong one.
"""

from collections.abc import Iterable, KeysView
from typing import NamedTuple

# A switch credits packets late, and some that preceded an entry go to the new one.
_SETTLED = 1.0


class _Sample(NamedTuple):
    age: float
    octets: int


class Rates:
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
        """The entries' rate since it was last taken, if all were read `shortest` seconds apart."""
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
