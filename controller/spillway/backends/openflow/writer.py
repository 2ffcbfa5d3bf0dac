"""Send a table's changes to its switch, in rounds that each end with a barrier.

One round is under way at a time, and every lane has a part in each. So changes that are made
together share a barrier, and a failover waits for one round however much else is queued.

An entry's timeout starts when the switch gets it, which after a stall may be much later than it
was sent. So a bypass or a whitelist is sent beneath a guard, which keeps its packets on the default
path. The guard is deleted only if the switch has confirmed the entry promptly.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain
from time import monotonic

from spillway.backends.openflow.codec import SwitchError
from spillway.backends.openflow.connection import Connection, Disconnected
from spillway.backends.openflow.entries import Entry, Place, is_bypass
from spillway.backends.openflow.table import Table
from spillway.backends.openflow.table_diff import MAX_TIMEOUT, SLACK, hard_timeout
from spillway.util.tasks import Tasks

Errors = dict[int, SwitchError]

OVERDUE = SwitchError("its deadline has passed", False)
BLOCKS_FIRST = SwitchError("the switch does not have all of its blocks yet", False)
_TOO_SLOW = SwitchError(f"the switch takes over {SLACK} s, so the timeout would start late", False)
_TRIES = 3


class Lane(Enum):
    """In the order in which they are sent within a round."""

    FORWARDING = auto()
    ENDS = auto()
    REQUESTS = auto()
    BULK = auto()


# The entries that each has in a round. Encoding a hundred holds the loop for about 2 ms.
_QUOTA = {Lane.FORWARDING: 512, Lane.ENDS: 512, Lane.REQUESTS: 128, Lane.BULK: 128}
_LARGEST = max(_QUOTA.values())


@dataclass(eq=False)
class _Job:
    lane: Lane
    unsent: deque[int]
    done: asyncio.Future[Disconnected | None]
    errors: Errors = field(default_factory=dict)
    # How often even the smallest round was late, and whether the table was full even for that.
    late_rounds: int = 0
    found_full: bool = False

    def __await__(self) -> Generator[object, None, Errors]:
        if lost := (yield from self.done.__await__()):
            raise lost
        return self.errors


@dataclass
class _Round:
    jobs: dict[_Job, list[int]] = field(default_factory=dict)
    changes: dict[int, tuple[Entry, int] | Place] = field(default_factory=dict)
    # By the cookie of the entry that each covers.
    guards: dict[int, Entry] = field(default_factory=dict)
    errors: Errors = field(default_factory=dict)


class Writer:
    """One for each connection. What it sends for a cookie is what the table says at that moment."""

    def __init__(
        self, connection: Connection, table: Table, on_change: Callable[[Collection[int]], None]
    ) -> None:
        """`on_change` hears of cookies when they are queued, and again when they are sent."""
        # While this is false, no bypass is added.
        self.blocks_in_place = False
        # The cookies of the entries whose last deletion the switch refused.
        self.not_deleted: set[int] = set()
        self._connection = connection
        self._table = table
        self._on_change = on_change
        self._lanes: dict[Lane, deque[_Job]] = {lane: deque() for lane in Lane}
        self._round = _Round()
        # The most entries of one lane in a round. It shrinks if the switch is slow or nearly full.
        self._limit = _LARGEST
        self._work = asyncio.Event()
        self._running = Tasks().start(self._run())
        self._running.add_done_callback(self._abandon)

    def send(self, cookies: Collection[int], lane: Lane) -> Awaitable[Errors]:
        """Queue them now. Awaiting gives what the switch refused, or raises `Disconnected`."""
        job = _Job(lane, deque(cookies), asyncio.get_running_loop().create_future())
        self._on_change(cookies)
        if self._running.done():
            job.done.set_result(Disconnected("it is not connected"))
        elif job.unsent:
            self._lanes[lane].append(job)
            self._work.set()
        else:
            job.done.set_result(None)
        return job

    def unconfirmed(self) -> Iterator[int]:
        """The cookies that are queued or under way."""
        queued = (job.unsent for jobs in self._lanes.values() for job in jobs)
        guards = (guard.cookie for guard in self._round.guards.values())
        return chain(self._round.changes, guards, *queued)

    def stop(self) -> None:
        self._running.cancel()

    async def _run(self) -> None:
        try:
            while True:
                await self._work.wait()
                await self._send_round()
        except Disconnected:
            pass
        except Exception:
            self._connection.close("the controller has met a fault of its own")
            raise

    def _abandon(self, _: object) -> None:
        closed = self._connection.closed
        for job in chain(self._round.jobs, *self._lanes.values()):
            if not job.done.done():
                job.done.set_result(Disconnected(closed.result() if closed.done() else "a reload"))

    async def _send_round(self) -> None:
        began = monotonic()
        self._round = this = self._take()
        for cookie in chain.from_iterable(this.jobs.values()):
            self._plan(this, cookie, began)
        guards = {guard.cookie: guard for guard in this.guards.values()}
        for cookie in guards:
            this.changes.pop(cookie, None)
        # A guard has the longest timeout, since a stall may come between it and its entries.
        changes = {cookie: (guard, MAX_TIMEOUT) for cookie, guard in guards.items()} | this.changes
        self._on_change(changes)
        self._note(this, (await self._connection.change(changes).reply()).errors)
        late = list(this.guards) if monotonic() - began > SLACK else []
        if guards:
            await self._lift(this, guards.values(), late)
        # Last first, so that those which go back to the front of their lane keep their order.
        jobs = reversed(this.jobs.items())
        again = [self._requeue(job, cookies, this, set(late)) for job, cookies in jobs]
        for job in this.jobs:
            if not job.unsent and not job.done.done():
                job.done.set_result(None)
        sent = max(map(len, this.jobs.values()), default=0)
        self._limit = max(1, sent // 4) if any(again) else min(_LARGEST, 2 * self._limit)
        self._round = _Round()
        if not any(self._lanes.values()):
            self._work.clear()

    def _take(self) -> _Round:
        """Bulk jobs take turns. In the other lanes each job is finished before the next."""
        taken = _Round()
        for lane, jobs in self._lanes.items():
            room = _QUOTA[lane] if lane is Lane.FORWARDING else min(_QUOTA[lane], self._limit)
            while jobs and room:
                job = jobs.popleft()
                taken.jobs[job] = [job.unsent.popleft() for _ in range(min(room, len(job.unsent)))]
                room -= len(taken.jobs[job])
                if job.unsent:
                    jobs.insert(len(jobs) if lane is Lane.BULK else 0, job)
        return taken

    def _plan(self, this: _Round, cookie: int, now: float) -> None:
        if (wanted := self._table.wanted(cookie)) is None:
            if place := self._table.unwanted.get(cookie):
                this.changes[cookie] = place
        elif wanted.is_overdue(now):
            this.changes[cookie], this.errors[cookie] = wanted.entry.place, OVERDUE
        elif is_bypass(wanted.entry) and not self.blocks_in_place:
            this.errors[cookie] = BLOCKS_FIRST
        else:
            this.changes[cookie] = wanted.entry, hard_timeout(wanted, now)
            if guard := self._table.guard_of(wanted.entry):
                this.guards[cookie] = guard

    def _note(self, this: _Round, refused: Errors) -> None:
        """A guard that a full table refuses is no error: the entry is right if it came in time."""
        for cookie, change in this.changes.items():
            self.not_deleted.discard(cookie)
            if error := refused.get(cookie):
                this.errors[cookie] = error
                if isinstance(change, Place):
                    self.not_deleted.add(cookie)
            elif self._table.unwanted.get(cookie) is change:
                del self._table.unwanted[cookie]

    async def _lift(self, this: _Round, guards: Iterable[Entry], late: list[int]) -> None:
        """Delete the guards, and before them the entries whose timeouts have started late."""
        added = (this.changes[cookie] for cookie in late)
        entries = chain((each[0] for each in added if not isinstance(each, Place)), guards)
        changes = {entry.cookie: entry.place for entry in entries}
        self._on_change(changes)
        refused = (await self._connection.change(changes).reply()).errors
        for cookie, guard in this.guards.items():
            if error := refused.get(guard.cookie):
                this.errors[cookie] = error

    def _requeue(self, job: _Job, sent: list[int], this: _Round, late: set[int]) -> bool:
        """Queue again what a smaller round may get through, and say if there was any.

        That is what came late, and what a table refused whose last room the guards may have taken.
        """
        errors = {cookie: this.errors[cookie] for cookie in sent if cookie in this.errors}
        again = [cookie for cookie in sent if cookie in late and cookie not in errors]
        full = [cookie for cookie, error in errors.items() if error.table_full]
        if self._limit == 1:
            job.late_rounds += bool(again)
            job.found_full |= bool(full)
        if job.late_rounds >= _TRIES:
            errors, again = errors | dict.fromkeys(again, _TOO_SLOW), []
        if this.guards and not job.found_full:
            again += full
        retried = set(again)
        job.errors |= {cookie: error for cookie, error in errors.items() if cookie not in retried}
        if again and not job.unsent:
            self._lanes[job.lane].appendleft(job)
        job.unsent.extendleft(reversed(again))
        return bool(again)
