"""Read a switch's table, and send it what differs from the table that it should have.

Default paths are sent first, so that an empty switch forwards at once. Blocks come next, then the
bypasses that the blocks override, and the deletes come last.
"""

import asyncio
import logging
from collections.abc import Collection
from itertools import islice
from time import monotonic

from spillway.backends.openflow.codec import SwitchError
from spillway.backends.openflow.connection import Connection
from spillway.backends.openflow.entries import is_sample
from spillway.backends.openflow.table import Table
from spillway.backends.openflow.table_diff import (
    TableDiff,
    default_paths_among,
    highest_first,
    to_evict,
    to_make_room,
)
from spillway.backends.openflow.writer import BLOCKS_FIRST, OVERDUE, Errors, Lane, Writer

log = logging.getLogger(__name__)

_GIVES_WAY = SwitchError("its table is full, and blocks and default paths come first", True)
_EVICTED = SwitchError("its table is full", True)
_NOT_DELETED = SwitchError("it keeps entries that it was told to delete; clear its table", False)
_FRAGMENT_MODE, _NORMAL = 0b11, 0
_EVICTED_AT_ONCE = 500


class Reconciler:
    """Repairs a switch's table. There is one for each connection that the controller writes to."""

    def __init__(self, name: str, table: Table, connection: Connection) -> None:
        self.writer = Writer(connection, table, self.note_changes)
        # The results of the last pass.
        self.refused: Errors = {}
        self.problem: str | None = None
        self.counts_bytes = True
        self._name = name
        self._table = table
        self._connection = connection
        self._diff: TableDiff | None = None
        # What the last pass deleted, and which of those the pass before it had deleted too.
        self._deleted: set[int] = set()
        self._deleted_twice: set[int] = set()
        self._passes = 0

    @property
    def has_leftovers(self) -> bool:
        """Whether the switch has entries that it was told to delete."""
        return bool(self.writer.not_deleted or self._deleted_twice)

    async def run_pass(self, *, trusted: bool) -> Errors:
        """Reconcile once. Return the entries that were refused or must go to make room.

        A device that is not `trusted` gets no bypass or whitelist, and its counters are ignored.
        """
        table, writer = self._table, self.writer
        self._diff = diff = TableDiff(table, counting=trusted)
        diff.changed.update(writer.unconfirmed())
        async for rows in self._connection.read_table(len(table) + table.foreign_entries):
            diff.take(rows, monotonic())
        paths, self.counts_bytes = diff.finish(monotonic()), diff.counts_bytes
        await self._delete_misplaced(diff.misplaced)
        errors = await writer.send(paths, Lane.FORWARDING)
        refused_every_path = bool(errors) and len(errors) == len(paths) > 1

        missing, blocks, others = list[int](), list[int](), list[int]()
        for found in diff.repairs(monotonic()):
            missing += found.missing_blocks
            blocks += found.other_blocks
            others += found.others if trusted else ()
            writer.blocks_in_place &= not missing
            await asyncio.sleep(0)
        refused_blocks = await writer.send(missing, Lane.BULK)
        writer.blocks_in_place = trusted and all(e is OVERDUE for e in refused_blocks.values())
        errors |= refused_blocks
        errors |= await writer.send([*blocks, *highest_first(table, others)], Lane.BULK)
        deletions, self._diff = diff.deletions(), None
        errors |= await self._delete(deletions)

        self.refused = errors = {c: error for c, error in errors.items() if error is not OVERDUE}
        giving_way = await self._make_room(len(deletions))
        self.problem = (
            _describe(errors, self._name, refused_every_path) or await self._fix_fragment_mode()
        )
        added = len(paths) + len(missing) + len(blocks) + len(others)
        # The samples that an earlier controller has left were never part of the table.
        deleted = sum(not is_sample(cookie) for cookie in deletions)
        if not errors and (added or deleted or not self._passes):
            log.info("switch %s: added %d entries, deleted %d", self._name, added, deleted)
        self._passes += 1
        return dict.fromkeys(giving_way, _GIVES_WAY) | errors

    async def _delete(self, cookies: list[int]) -> Errors:
        """Delete entries. One that the last pass also deleted counts as refused."""
        writer, unwanted = self.writer, self._table.unwanted
        self._deleted_twice = self._deleted.intersection(cookies)
        errors = await writer.send(cookies, Lane.BULK)
        self._deleted = set(cookies) - errors.keys()
        writer.not_deleted.intersection_update(unwanted)
        return dict.fromkeys(self._deleted_twice, _NOT_DELETED) | errors

    async def _delete_misplaced(self, cookies: Collection[int]) -> None:
        """Delete every entry that has one of these cookies. The right one is then added again."""
        connection = self._connection
        for cookie in cookies if connection.codec.modern else ():
            if wanted := self._table.wanted(cookie):
                for row in await connection.read(wanted.entry):
                    connection.change({cookie: row.place})

    async def _make_room(self, freed: int) -> list[int]:
        """Make room for the blocks and default paths that a full table refused.

        Return the entries of the shunts that must end for that. If those are too few, delete
        standing bypasses and blocks as well.
        """
        table = self._table
        no_room = {cookie for cookie, error in self.refused.items() if error.table_full}
        giving_way = to_make_room(table, no_room, freed)
        table.crowded = giving_way is not None
        if giving_way is None:
            return []
        if evicted := to_evict(table, no_room, freed + len(giving_way)):
            self.writer.blocks_in_place = False
            self.refused |= dict.fromkeys(evicted, _EVICTED)
            places = ((w.entry.cookie, w.entry.place) for w in map(table.wanted, evicted) if w)
            while some := dict(islice(places, _EVICTED_AT_ONCE)):
                await self._connection.change(some).reply()
            await self.writer.send(default_paths_among(table, no_room), Lane.FORWARDING)
        return giving_way

    async def _fix_fragment_mode(self) -> str | None:
        """Set the fragment mode to normal, as the entries need. Return the problem, if any."""
        connection = self._connection
        if (config := await connection.read_config()) and config[0] & _FRAGMENT_MODE != _NORMAL:
            flags, length = config[0] & ~_FRAGMENT_MODE, config[1]
            await connection.attempt(
                [lambda x: connection.codec.set_config(x, flags, length)]
            ).reply()
            if await connection.read_config() == config:
                return "does not let its fragment mode be set to normal; set it on the switch"
            log.warning("switch %s: its fragment mode has been set back to normal", self._name)
        return None

    def note_changes(self, cookies: Collection[int]) -> None:
        """Discard what has been read of entries that are about to change."""
        table = self._table
        if self._diff is not None:
            self._diff.changed.update(cookies)
        table.rates.forget(cookies)
        if not self._connection.codec.modern:
            now = monotonic()
            for cookie in cookies:
                for claim in table.claims_on(cookie):
                    if claim.reading(cookie) is not None:
                        # The switch is about to reset this entry's counter.
                        claim.observe(cookie, None, now)


def _describe(errors: Errors, name: str, refused_every_path: bool) -> str | None:
    """Sum up a pass's errors for status."""
    if not errors:
        return None
    # An entry that only waits for the blocks is not the cause, so any other error is preferred.
    error = min(errors.values(), key=lambda each: (each is BLOCKS_FIRST, each))
    problem = f"refuses {len(errors)} entries: {error}"
    if refused_every_path and not error.table_full:
        problem += f"; if this table is read-only, set switches.{name}.table"
    return problem
