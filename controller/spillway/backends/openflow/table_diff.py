"""Compare the table that a switch holds with the one it should hold."""

import heapq
import math
from collections import Counter, deque
from collections.abc import Collection, Container, Iterable, Iterator
from typing import NamedTuple

from spillway.backends.openflow.entries import (
    Band,
    Output,
    Place,
    is_bypass,
    is_our_priority,
    is_ours,
)
from spillway.backends.openflow.markers import is_marker
from spillway.backends.openflow.table import Table, Wanted

MAX_TIMEOUT = 0xFFFF
# A switch counts whole seconds, and its answer takes a moment to arrive.
SLACK = 2
_SORTED_AT_ONCE = 1000


class Row(NamedTuple):
    """An entry as a switch reports it."""

    cookie: int
    # None if the entry does anything that none of ours would.
    outputs: tuple[Output, ...] | None
    # Seconds until the switch removes it; None if it never will.
    time_left: int | None
    # None if the switch has no such counter.
    byte_count: int | None
    priority: int = 0
    # Seconds since it was added.
    age: float = 0.0
    # In the switch's own encoding.
    match: bytes = b""
    packet_count: int | None = None

    @property
    def place(self) -> Place:
        return Place(self.priority, self.match)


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
    return abs(row.time_left - timeout) <= SLACK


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


def to_evict(table: Table, refused: Collection[int], freed: int) -> list[int]:
    """What must go too, if `freed` entries are too few for what a full table refused.

    All standing bypasses give way to a block. Blocks give way only to default paths.
    """
    paths = len(default_paths_among(table, refused))
    blocks = sum(_is_block(table, cookie) for cookie in refused)
    if paths + blocks <= freed:
        return []
    standing = [c for c in table.default_cookies() if table.wanted(c) and not _is_path(table, c)]
    held = (c for c in table.cookies() if c not in refused and _is_block(table, c))
    return [*standing, *deque(held, maxlen=max(0, paths - freed))]


def default_paths_among(table: Table, cookies: Container[int]) -> list[int]:
    """Highest first."""
    paths = (c for c in table.default_cookies() if c in cookies and _is_path(table, c))
    return highest_first(table, paths)


def highest_first(table: Table, cookies: Iterable[int]) -> list[int]:
    priorities = {c: wanted.entry.priority for c in cookies if (wanted := table.wanted(c))}
    return sorted(priorities, key=priorities.__getitem__, reverse=True)


def _is_block(table: Table, cookie: int) -> bool:
    return (wanted := table.wanted(cookie)) is not None and wanted.entry.priority >= Band.BLOCK


def _is_path(table: Table, cookie: int) -> bool:
    return (wanted := table.wanted(cookie)) is not None and not is_bypass(wanted.entry)


class Repairs(NamedTuple):
    """Entries of shunts and standing bypasses that must be sent, in this order."""

    missing_blocks: list[int]
    # Those that the switch has, but with another timeout or other actions.
    other_blocks: list[int]
    others: list[int]


class TableDiff:
    """One reading of a switch's table, taken in part by part.

    The table goes on changing meanwhile. Cookies put into `changed` are left alone, since
    what the reading says of them is out of date.
    """

    def __init__(self, table: Table, *, counting: bool = True) -> None:
        """Without `counting`, the switch's counters are not taken for the shunts'."""
        self.changed: set[int] = set()
        # Cookies of ours on an entry with another match or priority, which no addition replaces.
        self.misplaced: set[int] = set()
        self.counts_bytes = True
        self._counting = counting
        self._matches: dict[int, int] = {}
        self._table = table
        # Entries that are not known to be right, and whether the switch has each at all.
        # Not a set, which the garbage collector would walk while requests wait.
        self._suspects = dict.fromkeys(table.cookies(), False)
        self._strays: dict[int, Place] = {}
        self._gone = dict(table.unwanted)
        self._foreign = 0
        self._rivals = 0

    def take(self, rows: Iterable[Row], now: float) -> None:
        for row in rows:
            if row.cookie in self.changed:
                continue
            if wanted := self._table.wanted(row.cookie):
                self._take_wanted(row, wanted, now)
            elif is_ours(row.cookie) and is_our_priority(row.priority):
                self._strays[row.cookie] = row.place
            elif not is_marker(row.cookie):
                self._foreign += 1
                self._rivals += row.priority >= Band.CATCH_ALL

    def finish(self, now: float) -> list[int]:
        """End the reading, and return the entries of default paths that must be sent."""
        table = self._table
        table.foreign_entries, table.rival_entries = self._foreign, self._rivals
        for cookie in self.misplaced:
            del self._matches[cookie]
        table.matches = self._matches
        self.misplaced -= self.changed
        self._suspects |= dict.fromkeys(self.misplaced, True)
        for cookie, place in self._gone.items():
            if cookie not in self.changed and table.unwanted.get(cookie) is place:
                del table.unwanted[cookie]
        table.unwanted |= {c: place for c, place in self._strays.items() if c not in self.changed}
        if self._counting and self.counts_bytes:
            table.traffic.end_reading(now, self.changed)
        paths = default_paths_among(table, self._suspects)
        for cookie in paths:
            del self._suspects[cookie]
        return [cookie for cookie in paths if cookie not in self.changed]

    def repairs(self, now: float) -> Iterator[Repairs]:
        """What else must be sent, a few entries at a time. An overdue entry is not added back."""
        suspects = list(self._suspects)
        for start in range(0, len(suspects), _SORTED_AT_ONCE):
            found = Repairs([], [], [])
            for cookie in suspects[start : start + _SORTED_AT_ONCE]:
                if cookie in self.changed or (wanted := self._table.wanted(cookie)) is None:
                    continue
                if not self._suspects[cookie]:
                    if wanted.is_overdue(now):
                        continue
                    for claim in self._table.claims_on(cookie) if self._counting else ():
                        claim.observe(cookie, None, now)
                if wanted.entry.priority < Band.BLOCK:
                    found.others.append(cookie)
                elif self._suspects[cookie]:
                    found.other_blocks.append(cookie)
                else:
                    found.missing_blocks.append(cookie)
            yield found

    def deletions(self) -> list[int]:
        """Lowest first, or a bypass would for a moment outlast the exceptions above it."""
        strays = (cookie for cookie in self._strays if cookie not in self.changed)
        return sorted(strays, key=lambda cookie: self._strays[cookie].priority)

    def _take_wanted(self, row: Row, wanted: Wanted, now: float) -> None:
        self._check_place(row, wanted)
        if current := is_current(row, wanted, now):
            self._suspects.pop(row.cookie, None)
        else:
            self._suspects[row.cookie] = True
        if not self._counting:
            return
        claims = self._table.claims_on(row.cookie)
        if row.byte_count is None:
            self.counts_bytes = False
            for claim in claims:
                claim.observe_packets(row.cookie, row.packet_count, now)
            return
        if current and _is_copied(row.priority):
            self._table.rates.observe(row.cookie, row.age, row.byte_count)
        self._table.traffic.observe(wanted.entry, row.byte_count)
        for claim in claims:
            claim.observe(row.cookie, row.byte_count, now)
            claim.gauge(row.cookie, row.age, row.byte_count)

    def _check_place(self, row: Row, wanted: Wanted) -> None:
        """Switches word a match as they like, so it is compared with their own last word."""
        match = hash(row.match)
        # Moved one by one: freeing a whole table's at the end would hold up requests.
        known = self._matches.setdefault(row.cookie, self._table.matches.pop(row.cookie, match))
        if match != known or row.priority != wanted.entry.priority:
            self.misplaced.add(row.cookie)
