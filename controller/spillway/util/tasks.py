"""Runs background tasks, restarts those that must not stop, and records their failures."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Any, TypeVar

from spillway.util import metrics

log = logging.getLogger(__name__)

T = TypeVar("T")

# A task that is not restarted shows as failed for this long, or until one of its name succeeds.
SHOWN_FOR = 600.0
MAX_FAULTS = 256
_MAX_ERROR = 300

FIRST_BACK_OFF = 0.1
LONGEST_BACK_OFF = 10.0
# A restarted job counts as recovered once it has run for two of its periods plus this long.
SETTLE_TIME = 2.0


@dataclass(frozen=True)
class Fault:
    """Background work that has failed, and has not worked since."""

    name: str
    # None if the work belongs to no single domain.
    domain: str | None
    error: str
    since: float
    failures: int
    # Whether the work is started again after each failure.
    retried: bool


class Faults:
    """The current faults. As the loop's exception handler, it also records failed callbacks."""

    def __init__(self) -> None:
        # Each fault by its name and domain, with the monotonic time at which it expires.
        self._faults: dict[tuple[str, str | None], tuple[Fault, float]] = {}

    def __call__(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        # A peer that closes its connection is not a fault of the controller.
        if error is None or isinstance(error, ConnectionError):
            loop.default_exception_handler(context)
        else:
            self.add(_first_function(error), error)

    @contextmanager
    def watching(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        before = loop.get_exception_handler()
        loop.set_exception_handler(self)
        try:
            yield
        finally:
            loop.set_exception_handler(before)

    def add(
        self, name: str, error: BaseException, domain: str | None = None, *, retried: bool = False
    ) -> None:
        """Log and record a failure. A fault that is `retried` stays until it is cleared."""
        where = f" of domain {domain}" if domain else ""
        log.error("background work failed: %s%s", name, where, exc_info=error)
        metrics.TASK_FAILURES.inc()
        old = next((f for f in self.current() if (f.name, f.domain) == (name, domain)), None)
        if old is None and len(self._faults) >= MAX_FAULTS:
            return
        fault = Fault(
            name=name,
            domain=domain,
            error=repr(error)[:_MAX_ERROR],
            since=old.since if old else time.time(),
            failures=old.failures + 1 if old else 1,
            retried=retried,
        )
        self._faults[name, domain] = fault, float("inf") if retried else monotonic() + SHOWN_FOR

    def clear(self, name: str, domain: str | None = None) -> None:
        self._faults.pop((name, domain), None)

    def let_expire(self, name: str, domain: str | None) -> None:
        """Have a fault expire like that of a task that is not restarted."""
        if found := self._faults.get((name, domain)):
            self._faults[name, domain] = found[0], monotonic() + SHOWN_FOR

    def current(self) -> list[Fault]:
        now = monotonic()
        self._faults = {key: each for key, each in self._faults.items() if each[1] > now}
        return [fault for fault, _ in self._faults.values()]


def faults_of_loop() -> Faults:
    """Return the faults of this loop's controller. Without one, a fault is only logged."""
    handler = asyncio.get_running_loop().get_exception_handler()
    return handler if isinstance(handler, Faults) else Faults()


def _first_function(error: BaseException) -> str:
    """Return the name of the callback or the task that raised an error."""
    trace = error.__traceback__
    while trace is not None:
        if not trace.tb_frame.f_globals.get("__name__", "").startswith("asyncio."):
            return trace.tb_frame.f_code.co_qualname
        trace = trace.tb_next
    return "a callback"


@dataclass(frozen=True)
class Job:
    """Work that is restarted after a failure, and so must be safe to run again."""

    name: str
    run: Callable[[], Awaitable[object]]
    # For an endless job, the seconds that one round of its work takes.
    period: float | None = None
    domain: str | None = None


def report(name: str, error: BaseException, domain: str | None = None) -> None:
    """Record an unexpected error as a fault, for a caller that carries on."""
    faults_of_loop().add(name, error, domain)


async def in_batches(items: Sequence[T], size: int = 100) -> AsyncIterator[Sequence[T]]:
    """Yield a long sequence in parts, and let other work run between them."""
    for start in range(0, len(items), size):
        yield items[start : start + size]
        await asyncio.sleep(0)


class Tasks:
    """Background tasks. Unlike in a `TaskGroup`, one that fails is reported and the rest go on."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[object]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run a task once. A failure is a fault until a task of the same function succeeds."""
        task = asyncio.create_task(work, name=getattr(work, "__qualname__", "a task"))
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def keep(self, job: Job) -> asyncio.Task[None]:
        """Run a job until it returns. A failure is recorded as a fault, and the job restarts."""
        return self.start(_supervise(job))

    async def wait(self) -> None:
        """Wait for the tasks that are running now."""
        if self._running:
            await asyncio.wait(self._running)

    async def drain(self) -> None:
        """Wait until no task is running, even one that starts meanwhile."""
        while self._running:
            await self.wait()

    def abandon(self) -> None:
        """Cancel every task, without waiting for it to clean up."""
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
                # A job that awaited a future which something else cancelled has failed.
                if this.cancelling():
                    raise
                faults.add(job.name, error, job.domain, retried=True)
            finally:
                if settled:
                    settled.cancel()
            back_off = min(2 * back_off or FIRST_BACK_OFF, LONGEST_BACK_OFF)
            await asyncio.sleep(back_off)
    except asyncio.CancelledError:
        # A reload cancels jobs. Their faults stay, since the new jobs have yet to succeed.
        faults.let_expire(job.name, job.domain)
        raise
    if back_off:
        recovered()
