"""Read a switch's table, and send it what differs from the table that it should hold.

Default paths go first, so that an empty switch forwards at once. Then come the blocks, then the
bypasses that they beat, and last the deletions.
"""

import asyncio
import logging
from collections.abc import Collection
from itertools import islice
from time import monotonic

from spillway.backends.openflow.codec import SwitchError
from spillway.backends.openflow.connection import Connection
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


class Reconciler:
    """One for each connection on which the controller may write."""

    def __init__(self, name: str, table: Table, connection: Connection) -> None:
        self.writer = Writer(connection, table, self._note_changes)
        # What the last pass found.
        self.refused: Errors = {}
        self.problem: str | None = None
        self.counts_bytes = True
        self._name = name
        self._table = table
        self._connection = connection
        self._survey: TableDiff | None = None
        # What the last pass deleted, and which of those the pass before it had deleted too.
        self._deleted: set[int] = set()
        self._lasting: set[int] = set()
        self._passes = 0

    @property
    def has_leftovers(self) -> bool:
        """Whether the switch has entries that it was told to delete."""
        return bool(self.writer.not_deleted or self._lasting)

    async def run_pass(self, *, trusted: bool) -> Errors:
        """Return the entries that were refused, and those that must give way to make room.

        A device that is not `trusted` gets no bypass or whitelist, and its counters are ignored.
        """
        table, writer = self._table, self.writer
        self._survey = survey = TableDiff(table, counting=trusted)
        survey.changed.update(writer.unconfirmed())
        async for rows in self._connection.read_table(len(table) + table.foreign_entries):
            survey.take(rows, monotonic())
        paths, self.counts_bytes = survey.finish(monotonic()), survey.counts_bytes
        await self._delete_misplaced(survey.misplaced)
        errors = await writer.send(paths, Lane.FORWARDING)
        no_path_taken = bool(errors) and len(errors) == len(paths) > 1

        missing, blocks, others = list[int](), list[int](), list[int]()
        for found in survey.repairs(monotonic()):
            missing += found.missing_blocks
            blocks += found.other_blocks
            others += found.others if trusted else ()
            writer.blocks_in_place &= not missing
            await asyncio.sleep(0)
        refused_blocks = await writer.send(missing, Lane.BULK)
        writer.blocks_in_place = trusted and all(e is OVERDUE for e in refused_blocks.values())
        errors |= refused_blocks
        errors |= await writer.send([*blocks, *highest_first(table, others)], Lane.BULK)
        deletions, self._survey = survey.deletions(), None
        errors |= await self._delete(deletions)

        self.refused = errors = {c: error for c, error in errors.items() if error is not OVERDUE}
        giving_way = await self._make_room(len(deletions))
        self.problem = _describe(errors, self._name, no_path_taken) or await self._keep_fragments()
        added = len(paths) + len(missing) + len(blocks) + len(others)
        if not errors and (added or deletions or not self._passes):
            log.info("switch %s: added %d entries, deleted %d", self._name, added, len(deletions))
        self._passes += 1
        return dict.fromkeys(giving_way, _GIVES_WAY) | errors

    async def _delete(self, cookies: list[int]) -> Errors:
        """An entry that the last pass deleted too counts as refused, whatever the switch says."""
        writer, unwanted = self.writer, self._table.unwanted
        self._lasting = self._deleted.intersection(cookies)
        errors = await writer.send(cookies, Lane.BULK)
        self._deleted = set(cookies) - errors.keys()
        writer.not_deleted.intersection_update(unwanted)
        return dict.fromkeys(self._lasting, _NOT_DELETED) | errors

    async def _delete_misplaced(self, cookies: Collection[int]) -> None:
        """Delete every entry that has one of these cookies. The right one is then added again."""
        connection = self._connection
        for cookie in cookies if connection.dialect.modern else ():
            if wanted := self._table.wanted(cookie):
                for row in await connection.read(wanted.entry):
                    connection.change({cookie: row.place})

    async def _make_room(self, freed: int) -> list[int]:
        """Return the entries of shunts that must end. If those are too few, evict more."""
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
            while some := dict(islice(places, 500)):
                await self._connection.change(some).reply()
            await self.writer.send(default_paths_among(table, no_room), Lane.FORWARDING)
        return giving_way

    async def _keep_fragments(self) -> str | None:
        """Keep the switch's handling of IP fragments normal, which the entries count on."""
        connection = self._connection
        if (config := await connection.read_config()) and config[0] & _FRAGMENT_MODE != _NORMAL:
            flags, length = config[0] & ~_FRAGMENT_MODE, config[1]
            await connection.attempt(
                [lambda x: connection.dialect.set_config(x, flags, length)]
            ).reply()
            if await connection.read_config() == config:
                return "does not let its fragment mode be set to normal; set it on the switch"
            log.warning("switch %s: its fragment mode has been set back to normal", self._name)
        return None

    def _note_changes(self, cookies: Collection[int]) -> None:
        table = self._table
        if self._survey is not None:
            self._survey.changed.update(cookies)
        table.rates.forget(cookies)
        if not self._connection.dialect.modern:
            now = monotonic()
            for cookie in cookies:
                for claim in table.claims_on(cookie):
                    if cookie in claim.meter.readings:
                        # The counter is about to start again.
                        claim.observe(cookie, None, now)


def _describe(errors: Errors, name: str, no_path_taken: bool) -> str | None:
    if not errors:
        return None
    # What only waits for the blocks is not the cause.
    error = min(errors.values(), key=lambda each: (each is BLOCKS_FIRST, each))
    hint = f"; if this table is read-only, set switches.{name}.table"
    return f"refuses {len(errors)} entries: {error}" + hint * (
        no_path_taken and not error.table_full
    )
