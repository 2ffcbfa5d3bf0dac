"""Compare the table that a switch holds with the one it should hold."""

import heapq
import math
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from spillway.core.entries import Band, Output, is_ours
from spillway.core.table import Table, Wanted

MAX_TIMEOUT = 0xFFFF
# A switch counts whole seconds, and its answer takes a moment to arrive.
_SLACK = 2


class Row(NamedTuple):
    """An entry as a switch reports it."""

    cookie: int
    # None if the entry does anything that none of ours would.
    outputs: tuple[Output, ...] | None
    # Seconds until the switch removes it; None if it never will.
    time_left: int | None
    byte_count: int
    priority: int = 0
    # Seconds since it was added.
    age: float = 0.0
    # In the switch's own encoding.
    match: bytes = b""


def hard_timeout(wanted: Wanted, now: float) -> int:
    """The timeout that ends an entry even if the controller is dead; 0 is OpenFlow's "never"."""
    if wanted.deadline is None:
        return 0
    seconds = max(1, math.ceil(wanted.deadline - now))
    if seconds <= MAX_TIMEOUT:
        return seconds
    # Beyond 16 bits the entry must be added again later. Should no controller be there to
    # do so, a bypass had better end too soon, and a block too late.
    return 0 if wanted.entry.priority >= Band.BLOCK else MAX_TIMEOUT


def is_current(row: Row, wanted: Wanted, now: float) -> bool:
    if row.outputs is None or not _same_outputs(row.outputs, wanted.entry.outputs):
        return False
    timeout = hard_timeout(wanted, now)
    if timeout == 0 or row.time_left is None:
        return timeout == 0 and row.time_left is None
    if timeout == MAX_TIMEOUT:
        return row.time_left > MAX_TIMEOUT // 2
    return abs(row.time_left - timeout) <= _SLACK


def _same_outputs(these: tuple[Output, ...], those: tuple[Output, ...]) -> bool:
    return these == those or Counter(these) == Counter(those)


def _is_copied(priority: int) -> bool:
    """Whether much of an entry's traffic may reach a sensor."""
    return priority < Band.BYPASS or Band.MIRRORED_BYPASS <= priority < Band.WHITELIST


def is_expendable(wanted: Wanted) -> bool:
    """Whether it is a bypass's or a whitelist's: without it, traffic takes the default path."""
    return wanted.deadline is not None and wanted.entry.priority < Band.BLOCK


def to_make_room(table: Table, refused: Collection[int], freed: int) -> list[int] | None:
    """The entries that must give way to the blocks and default paths that a full table refused.

    Those nearest their deadlines go first. None if no such entry was refused.
    """
    needed = sum(not is_expendable(w) for cookie in refused if (w := table.wanted(cookie)))
    if not needed:
        return None
    held = ((table.wanted(cookie), cookie) for cookie in table.cookies() if cookie not in refused)
    expendable = ((w.deadline, cookie) for w, cookie in held if w and is_expendable(w))
    return [cookie for _, cookie in heapq.nsmallest(needed - freed, expendable)]


class Survey:
    """One reading of a switch's table, taken in part by part.

    The table goes on changing meanwhile. Cookies put into `changed` are left alone, since
    what the reading says of them is out of date.
    """

    def __init__(self, table: Table) -> None:
        self.changed: set[int] = set()
        # Cookies of ours on an entry with another match or priority, which no addition replaces.
        self.misplaced: set[int] = set()
        self._matches: dict[int, int] = {}
        self._table = table
        # Not a set, which the garbage collector would walk while requests wait.
        self._unseen = dict.fromkeys(table.cookies())
        # With the priority that each has in the switch.
        self._wrong: dict[int, int] = {}
        self._foreign = 0
        self._rivals = 0

    def take(self, rows: Iterable[Row], now: float) -> None:
        for row in rows:
            if not is_ours(row.cookie):
                self._foreign += 1
                self._rivals += row.priority >= Band.CATCH_ALL
            elif row.cookie not in self.changed:
                wanted = self._table.wanted(row.cookie)
                if wanted is not None:
                    self._check_place(row, wanted)
                self._unseen.pop(row.cookie, None)
                if wanted is None or not is_current(row, wanted, now):
                    self._wrong[row.cookie] = row.priority
                elif _is_copied(row.priority):
                    self._table.rates.observe(row.cookie, row.age, row.byte_count)
                if wanted is not None:
                    self._table.traffic.observe(wanted.entry, row.byte_count)
                for claim in self._table.claims_on(row.cookie):
                    claim.observe(row.cookie, row.byte_count, now)
                    claim.gauge(row.cookie, row.age, row.byte_count)

    def finish(self, now: float) -> list[int]:
        """The cookies to add or delete, in a safe order."""
        self._table.foreign_entries = self._foreign
        self._table.rival_entries = self._rivals
        for cookie in self.misplaced:
            del self._matches[cookie]
        self._table.matches = self._matches
        self.misplaced -= self.changed
        self._table.traffic.end_reading(now, self.changed)
        missing = {c for c in self._unseen if c not in self.changed and self._table.wanted(c)}
        for cookie in missing:
            for claim in self._table.claims_on(cookie):
                claim.observe(cookie, None, now)
        return sorted((missing | self._wrong.keys()) - self.changed, key=self._urgency)

    def _check_place(self, row: Row, wanted: Wanted) -> None:
        """Switches word a match as they like, so it is compared with their own last word."""
        match = hash(row.match)
        # Moved one by one: freeing a whole table's at the end would hold up requests.
        known = self._matches.setdefault(row.cookie, self._table.matches.pop(row.cookie, match))
        if match != known or row.priority != wanted.entry.priority:
            self.misplaced.add(row.cookie)

    def _urgency(self, cookie: int) -> tuple[int, int]:
        """Blocks before anything forwards, then the default paths, other shunts, and deletions."""
        wanted = self._table.wanted(cookie)
        if wanted is None:
            # Lowest first, or a bypass would for a moment outlast the exceptions above it.
            return 3, self._wrong.get(cookie, 0)
        priority = wanted.entry.priority
        return 0 if priority >= Band.BLOCK else 1 if priority < Band.BYPASS else 2, -priority
