"""Adds up bytes by the minute. Times are in microseconds, as everywhere in this package."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

SECOND = 1_000_000
MINUTE = 60 * SECOND


class Load:
    """The bytes of each minute. Only the changes are kept, so a long connection costs no more."""

    def __init__(self) -> None:
        self._changes: dict[int, int] = defaultdict(int)

    def change(self, minute: int, by: int) -> None:
        self._changes[minute] += by

    def add(self, start: int, end: int, size: int) -> None:
        """Spread the bytes evenly over the span. `database.py` does the same in SQL."""
        first, last, changes = start // MINUTE, (end - 1) // MINUTE, self._changes
        if first == last:
            changes[first] += size
            changes[first + 1] -= size
            return
        head = size * ((first + 1) * MINUTE - start) // (end - start)
        whole = size * MINUTE // (end - start)
        tail = size - head - whole * (last - first - 1)
        changes[first] += head
        changes[first + 1] += whole - head
        changes[last] += tail - whole
        changes[last + 1] -= tail

    def without(self, other: "Load") -> "Load":
        rest = Load()
        rest._changes.update(self._changes)
        for minute, by in other._changes.items():
            rest.change(minute, -by)
        return rest

    def levels(self) -> Iterator[tuple[range, int]]:
        """Yield each run of minutes that have the same load, with the bytes of one of them."""
        level = 0
        for minute, following in pairwise(sorted(self._changes)):
            level += self._changes[minute]
            yield range(minute, following), max(level, 0)

    def peak(self) -> tuple[int, int]:
        """Return the start of the first minute with the most bytes, and those bytes."""
        levels = ((minutes.start * MINUTE, level) for minutes, level in self.levels())
        return max(levels, key=lambda each: each[1], default=(0, 0))

    def peaks(self, periods: range) -> list[int]:
        """Return the bytes of the busiest minute of each period. `periods` is in minutes."""
        found = [0] * len(periods)
        for minutes, level in self.levels():
            first, last = ((m - periods.start) // periods.step for m in (minutes[0], minutes[-1]))
            for index in range(max(first, 0), min(last + 1, len(found))):
                found[index] = max(found[index], level)
        return found


def bits_per_second(bytes_in_a_minute: int) -> int:
    return round(bytes_in_a_minute * 8 / 60)
