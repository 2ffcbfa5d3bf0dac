"""Send a table's changes to its switch, in batches that each end with a barrier.

One batch is under way at a time, and every lane has its own quota in each. So changes that are made
together share a barrier, and a failover waits for one batch however much else is queued.

An entry's timeout starts when the switch receives it, which after a stall may be much later than
it was sent. So a bypass or a whitelist is sent beneath a *guard*: a higher entry that keeps its
packets on the default path. The guard is deleted only if the switch confirms the entry promptly.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain
from time import monotonic

from spillway.backends.openflow.codec import SwitchError
from spillway.backends.openflow.connection import Connection
from spillway.backends.openflow.entries import Entry, Place, is_bypass
from spillway.backends.openflow.table import Table
from spillway.backends.openflow.table_diff import MAX_TIMEOUT, SLACK, hard_timeout
from spillway.interfaces.steering import DeviceLost
from spillway.util.tasks import Tasks

Errors = dict[int, SwitchError]

OVERDUE = SwitchError("its deadline has passed", False)
BLOCKS_FIRST = SwitchError("the switch does not have all of its blocks yet", False)
_TOO_SLOW = SwitchError(f"the switch takes over {SLACK} s, so the timeout would start late", False)
# An entry is refused after it has been confirmed late this often in a batch of its own.
_MAX_LATE_BATCHES = 3


class Lane(Enum):
    """The queues of changes, in the order in which they are sent within a batch."""

    FORWARDING = auto()
    ENDS = auto()
    REQUESTS = auto()
    BULK = auto()


# The most entries that each lane has in a batch. Encoding a hundred takes about 2 ms.
_QUOTA = {Lane.FORWARDING: 512, Lane.ENDS: 512, Lane.REQUESTS: 128, Lane.BULK: 128}
_LARGEST_QUOTA = max(_QUOTA.values())


@dataclass(eq=False)
class _Job:
    """The cookies of one call to `send`. They may take several batches."""

    lane: Lane
    unsent: deque[int]
    done: asyncio.Future[DeviceLost | None]
    errors: Errors = field(default_factory=dict)
    # How often a batch of one entry was late, and whether the table was too full even for that.
    late_batches: int = 0
    found_full: bool = False

    def __await__(self) -> Generator[object, None, Errors]:
        if lost := (yield from self.done.__await__()):
            raise lost
        return self.errors


@dataclass
class _Batch:
    jobs: dict[_Job, list[int]] = field(default_factory=dict)
    changes: dict[int, tuple[Entry, int] | Place] = field(default_factory=dict)
    # Each guard, by the cookie of the entry that it covers.
    guards: dict[int, Entry] = field(default_factory=dict)
    errors: Errors = field(default_factory=dict)


class Writer:
    """Batches one connection's flow-mods.

    Only cookies are queued. What is sent for each is what the table wants when its batch begins.
    """

    def __init__(
        self, connection: Connection, table: Table, on_change: Callable[[Collection[int]], None]
    ) -> None:
        """`on_change` is called with cookies when they are queued, and again when they are sent."""
        # While this is false, no bypass is added.
        self.blocks_in_place = False
        # The cookies of the entries whose last deletion the switch refused.
        self.not_deleted: set[int] = set()
        self._connection = connection
        self._table = table
        self._on_change = on_change
        self._lanes: dict[Lane, deque[_Job]] = {lane: deque() for lane in Lane}
        self._batch = _Batch()
        # A further limit on each lane's quota. It shrinks while the switch is slow or nearly full.
        self._limit = _LARGEST_QUOTA
        self._work = asyncio.Event()
        self._running = Tasks().start(self._run())
        self._running.add_done_callback(self._fail_jobs)

    def send(self, cookies: Collection[int], lane: Lane) -> Awaitable[Errors]:
        """Queue these cookies now. Awaiting gives the errors, or raises `DeviceLost`."""
        job = _Job(lane, deque(cookies), asyncio.get_running_loop().create_future())
        self._on_change(cookies)
        if self._running.done():
            job.done.set_result(DeviceLost("it is not connected"))
        elif job.unsent:
            self._lanes[lane].append(job)
            self._work.set()
        else:
            job.done.set_result(None)
        return job

    def unconfirmed(self) -> Iterator[int]:
        """Yield the cookies that are queued or under way."""
        queued = (job.unsent for jobs in self._lanes.values() for job in jobs)
        guards = (guard.cookie for guard in self._batch.guards.values())
        return chain(self._batch.changes, guards, *queued)

    def stop(self) -> None:
        self._running.cancel()

    async def _run(self) -> None:
        try:
            while True:
                await self._work.wait()
                await self._send_batch()
        except DeviceLost:
            pass
        except Exception:
            self._connection.close("the controller has met a fault of its own")
            raise

    def _fail_jobs(self, _: object) -> None:
        closed = self._connection.closed
        for job in chain(self._batch.jobs, *self._lanes.values()):
            if not job.done.done():
                job.done.set_result(DeviceLost(closed.result() if closed.done() else "a reload"))

    async def _send_batch(self) -> None:
        began = monotonic()
        self._batch = batch = self._fill_batch()
        for cookie in chain.from_iterable(batch.jobs.values()):
            self._plan(batch, cookie, began)
        guards = {guard.cookie: guard for guard in batch.guards.values()}
        for cookie in guards:
            batch.changes.pop(cookie, None)
        # A guard has the longest timeout, since a stall may come between it and its entries.
        changes = {cookie: (guard, MAX_TIMEOUT) for cookie, guard in guards.items()} | batch.changes
        self._on_change(changes)
        self._record_errors(batch, (await self._connection.change(changes).reply()).errors)
        late = list(batch.guards) if monotonic() - began > SLACK else []
        if guards:
            await self._delete_guards(batch, guards.values(), late)
        # Jobs go back to the front of their lane, so reversing them here keeps their order.
        jobs = reversed(batch.jobs.items())
        again = [self._requeue(job, cookies, batch, set(late)) for job, cookies in jobs]
        for job in batch.jobs:
            if not job.unsent and not job.done.done():
                job.done.set_result(None)
        sent = max(map(len, batch.jobs.values()), default=0)
        self._limit = max(1, sent // 4) if any(again) else min(_LARGEST_QUOTA, 2 * self._limit)
        self._batch = _Batch()
        if not any(self._lanes.values()):
            self._work.clear()

    def _fill_batch(self) -> _Batch:
        """Fill a batch. Bulk jobs take turns; in other lanes each job finishes before the next."""
        taken = _Batch()
        for lane, jobs in self._lanes.items():
            room = _QUOTA[lane] if lane is Lane.FORWARDING else min(_QUOTA[lane], self._limit)
            while jobs and room:
                job = jobs.popleft()
                taken.jobs[job] = [job.unsent.popleft() for _ in range(min(room, len(job.unsent)))]
                room -= len(taken.jobs[job])
                if job.unsent:
                    jobs.insert(len(jobs) if lane is Lane.BULK else 0, job)
        return taken

    def _plan(self, batch: _Batch, cookie: int, now: float) -> None:
        """Decide whether this cookie's entry is added, deleted or refused."""
        if (wanted := self._table.wanted(cookie)) is None:
            if place := self._table.unwanted.get(cookie):
                batch.changes[cookie] = place
        elif wanted.is_overdue(now):
            batch.changes[cookie], batch.errors[cookie] = wanted.entry.place, OVERDUE
        elif is_bypass(wanted.entry) and not self.blocks_in_place:
            batch.errors[cookie] = BLOCKS_FIRST
        else:
            batch.changes[cookie] = wanted.entry, hard_timeout(wanted, now)
            if guard := self._table.guard_of(wanted.entry):
                batch.guards[cookie] = guard

    def _record_errors(self, batch: _Batch, refused: Errors) -> None:
        """Record which changes the switch refused.

        A refused guard is not an error, since the entry beneath it is right if it came in time.
        """
        for cookie, change in batch.changes.items():
            self.not_deleted.discard(cookie)
            if error := refused.get(cookie):
                batch.errors[cookie] = error
                if isinstance(change, Place):
                    self.not_deleted.add(cookie)
            elif self._table.unwanted.get(cookie) is change:
                del self._table.unwanted[cookie]

    async def _delete_guards(self, batch: _Batch, guards: Iterable[Entry], late: list[int]) -> None:
        """Delete the entries whose timeouts started late, and then the guards."""
        added = (batch.changes[cookie] for cookie in late)
        entries = chain((each[0] for each in added if not isinstance(each, Place)), guards)
        changes = {entry.cookie: entry.place for entry in entries}
        self._on_change(changes)
        refused = (await self._connection.change(changes).reply()).errors
        for cookie, guard in batch.guards.items():
            if error := refused.get(guard.cookie):
                batch.errors[cookie] = error

    def _requeue(self, job: _Job, sent: list[int], batch: _Batch, late: set[int]) -> bool:
        """Queue again what may succeed in a smaller batch, and return whether there was any.

        Those are the entries that were confirmed late, and those that a full table refused while
        the batch's guards may have taken its last room.
        """
        errors = {cookie: batch.errors[cookie] for cookie in sent if cookie in batch.errors}
        again = [cookie for cookie in sent if cookie in late and cookie not in errors]
        full = [cookie for cookie, error in errors.items() if error.table_full]
        if self._limit == 1:
            job.late_batches += bool(again)
            job.found_full |= bool(full)
        if job.late_batches >= _MAX_LATE_BATCHES:
            errors, again = errors | dict.fromkeys(again, _TOO_SLOW), []
        if batch.guards and not job.found_full:
            again += full
        retried = set(again)
        job.errors |= {cookie: error for cookie, error in errors.items() if cookie not in retried}
        if again and not job.unsent:
            self._lanes[job.lane].appendleft(job)
        job.unsent.extendleft(reversed(again))
        return bool(again)
