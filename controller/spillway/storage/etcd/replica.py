"""`EtcdReplica`: writes the leader's live records to etcd, behind its store."""

import asyncio
import secrets
from contextlib import suppress
from itertools import islice

from spillway.storage.etcd import keys
from spillway.storage.etcd.gateway import (
    LONG_TIMEOUT,
    MAX_OPERATIONS,
    EtcdError,
    Gateway,
    Listing,
)
from spillway.storage.etcd.keys import POSITION_NOTE, LocalPosition, Position
from spillway.storage.rows import Change, Subject
from spillway.storage.sqlite import SqliteStore

# A confirmation waits this long for etcd.
FLUSH_TIMEOUT = 3.0
# Changes that nobody waits for are collected for this long, and so stay off a bypass's path.
COLLECT_FOR = 0.05
_RETRY_INTERVAL = 0.5
# etcd takes 1.5 MiB in one request, unless it is told otherwise.
_BATCH_BYTES = 512 * 1024


class _Overtaken(Exception):
    """The lead or the position in etcd is not what this controller last wrote."""


class EtcdReplica:
    """A `Replica`. After any failure it reads what etcd has, and writes the difference.

    It queues only keys, so an outage of any length takes no more memory than the records do.
    """

    def __init__(
        self, store: SqliteStore, etcd: Gateway, values: dict[str, bytes], start: LocalPosition
    ) -> None:
        # The election keeps these two up to date. Every write depends on the value of `LEADER`.
        self.leader: bytes | None = None
        self.generation = 0
        # Why etcd has refused the last write, if it has.
        self.problem: str | None = None
        self.position = start.position or Position(
            site=secrets.token_hex(8), generation=0, serial=0
        )
        self._kept = start.kept
        self._store, self._etcd, self._values = store, etcd, values
        # The keys that etcd may lack the last change of, oldest first, each with a number.
        self._unsent: dict[str, int] = {}
        # The keys that etcd may have.
        self._sent: set[str] = set(values)
        self._changes = 0
        # The value of `POSITION` in etcd. It is known only while `_is_compared`.
        self._head: bytes | None = None
        self._is_compared = False
        self._is_whole = False
        self._waiters: list[asyncio.Future[bool]] = []
        self._has_work, self._is_awaited = asyncio.Event(), asyncio.Event()

    def take(self, changes: list[Change]) -> None:
        for key, value in (keys.encode(each.value) for each in changes if each.value):
            if self._values.get(key) == value:
                continue
            if value is None:
                del self._values[key]
            else:
                self._values[key] = value
            if value is None and key not in self._sent:
                del self._unsent[key]
            elif key not in self._unsent:
                self._queue(key)

    def has(self, subject: Subject) -> bool:
        return self._is_whole and keys.key_of(subject) not in self._unsent

    async def flush(self) -> bool:
        if self.leader is None or self.problem:
            return False
        self._waiters.append(arrived := asyncio.Future[bool]())
        self._has_work.set()
        self._is_awaited.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(FLUSH_TIMEOUT):
                return await arrived
        return False

    def check(self) -> None:
        """Have the position in etcd checked, which a restore may have set back."""
        self._has_work.set()

    async def run(self) -> None:
        while True:
            self._has_work.clear()
            self._is_awaited.clear()
            waiters = [each for each in self._waiters if not each.done()]
            try:
                await self._catch_up()
            except (EtcdError, _Overtaken) as error:
                self._is_compared = False
                self.problem = str(error) or None
            else:
                self.problem = None
                _answer(waiters, arrived=True)
            if self.problem:
                _answer(self._waiters, arrived=False)
            self._waiters = [each for each in self._waiters if not each.done()]
            if not self._is_compared:
                await asyncio.sleep(_RETRY_INTERVAL if self.problem else COLLECT_FOR)
                continue
            await self._has_work.wait()
            with suppress(TimeoutError):
                async with asyncio.timeout(COLLECT_FOR):
                    await self._is_awaited.wait()

    def _queue(self, key: str) -> None:
        self._changes += 1
        self._unsent[key] = self._changes
        self._has_work.set()

    async def _catch_up(self) -> None:
        """Write the changes so far. Even with none, this proves that the term goes on."""
        if not self._is_compared:
            await self._compare()
        goal = self._changes
        while True:
            batch = self._next_batch()
            left = islice(self._unsent.values(), len(batch), None)
            is_last = next(left, goal + 1) > goal
            # The position moves only when etcd has all before it, as standbys then trust it.
            await self._write(batch, advance=is_last)
            if is_last:
                self._is_whole = True
                return

    async def _compare(self) -> None:
        if self.leader is None:
            raise _Overtaken
        listings = Listing(keys.POSITION), Listing(keys.RECORDS)
        # A short read finds a member that answers, so that the long one does not wait in vain.
        await self._etcd.read(listings[0])
        _, (head, found) = await self._etcd.read(*listings, timeout=LONG_TIMEOUT)
        self._head = head[keys.POSITION].value if head else None
        differing = [
            key
            for key in found.keys() | self._values.keys()
            if (found[key].value if key in found else None) != self._values.get(key)
        ]
        # A write that seemed to fail may still arrive, so what was unsent stays so.
        self._unsent = dict.fromkeys([*self._unsent, *differing], self._changes)
        self._sent.update(found, self._unsent)
        self._is_compared = True

    def _next_batch(self) -> dict[str, bytes | None]:
        batch: dict[str, bytes | None] = {}
        size = 0
        for key in islice(self._unsent, MAX_OPERATIONS - 1):
            size += len(self._values.get(key, b""))
            if batch and size > _BATCH_BYTES:
                break
            batch[key] = self._values.get(key)
        return batch

    async def _write(self, batch: dict[str, bytes | None], *, advance: bool) -> None:
        changes = dict(batch)
        is_news = batch or self._head != self.position.encoded() or not self._is_whole
        if advance and is_news:
            # The number is used up even if the write seems to fail.
            ahead = {"generation": self.generation, "serial": self.position.serial + 1}
            self.position = self.position.model_copy(update=ahead)
            changes[keys.POSITION] = self.position.encoded()
            kept = frozenset() if self._is_whole else self._kept
            local = LocalPosition(position=self.position, led=True, kept=kept)
            self._store.save_note(POSITION_NOTE, local.model_dump_json())
        self._sent.update(batch)
        expected = {keys.LEADER: self.leader, keys.POSITION: self._head}
        if self.leader is None or not await self._etcd.write(expected, changes):
            raise _Overtaken
        self._head = changes.get(keys.POSITION, self._head)
        for key, value in batch.items():
            del self._unsent[key]
            if self._values.get(key) != value:
                self._queue(key)
            elif value is None:
                self._sent.discard(key)


def _answer(waiters: list[asyncio.Future[bool]], *, arrived: bool) -> None:
    for each in waiters:
        if not each.done():
            each.set_result(arrived)
