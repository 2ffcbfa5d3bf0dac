"""Supervised background tasks, and locks by key."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Iterable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from spillway.faults import faults_of_loop

T = TypeVar("T")

FIRST_BACK_OFF = 0.1
LONGEST_BACK_OFF = 10.0
# A job works again once it has run for two of its rounds and this long.
SETTLE_TIME = 2.0


@dataclass(frozen=True)
class Job:
    """Work that must not be left undone. It has to be safe to run again after it has failed."""

    name: str
    run: Callable[[], Awaitable[object]]
    # For an endless job, the seconds in which it does each of its duties once.
    period: float | None = None
    domain: str | None = None


def report(name: str, error: BaseException, domain: str | None = None) -> None:
    """Show in status an unforeseen error that its caller goes on from."""
    faults_of_loop().add(name, error, domain)


class Tasks:
    """Background tasks. Unlike in a `TaskGroup`, one that fails is reported and the rest go on."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[object]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run it once. A failure shows in status until another task of its function succeeds."""
        task = asyncio.create_task(work, name=getattr(work, "__qualname__", "a task"))
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def keep(self, job: Job) -> asyncio.Task[None]:
        """Run it until it returns. After a failure it shows in status, and starts again."""
        return self.start(_supervise(job))

    async def wait(self) -> None:
        """Wait for those that are running now."""
        if self._running:
            await asyncio.wait(self._running)

    async def drain(self) -> None:
        """Wait until none is running."""
        while self._running:
            await self.wait()

    def abandon(self) -> None:
        """Cancel them all, without waiting. None takes another step but to clean up."""
        for task in self._running:
            task.cancel()

    async def cancel(self) -> None:
        self.abandon()
        await self.wait()

    def _finished(self, task: asyncio.Task[object]) -> None:
        self._running.discard(task)
        if task.cancelled():
            return
        if error := task.exception():
            report(task.get_name(), error)
        else:
            faults_of_loop().clear(task.get_name())


async def _supervise(job: Job) -> None:
    faults, loop, this = faults_of_loop(), asyncio.get_running_loop(), asyncio.current_task()
    assert this is not None
    back_off = 0.0

    def recovered() -> None:
        nonlocal back_off
        back_off = 0.0
        faults.clear(job.name, job.domain)

    try:
        while True:
            settled = job.period and loop.call_later(2 * job.period + SETTLE_TIME, recovered)
            try:
                await job.run()
                break
            except (Exception, asyncio.CancelledError) as error:
                # Awaiting a future that another has cancelled must not end the job unnoticed.
                if this.cancelling():
                    raise
                faults.add(job.name, error, job.domain, retried=True)
            finally:
                if settled:
                    settled.cancel()
            back_off = min(2 * back_off or FIRST_BACK_OFF, LONGEST_BACK_OFF)
            await asyncio.sleep(back_off)
    except asyncio.CancelledError:
        # A reload proves nothing. The job that takes this one's place has yet to work.
        faults.let_lapse(job.name, job.domain)
        raise
    if back_off:
        recovered()


class Turns:
    """A lock for each key, granted in order of arrival. Only locks in use take up memory."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def take(self, key: Hashable) -> AsyncIterator[None]:
        lock = self._locks.setdefault(key, asyncio.Lock())
        async with lock:
            yield

    @asynccontextmanager
    async def take_all(self, keys: Iterable[Hashable]) -> AsyncIterator[None]:
        with ExitStack() as taken:
            for key in keys:
                lock = self._locks.setdefault(key, asyncio.Lock())
                await lock.acquire()
                taken.callback(lock.release)
            yield
