"""Small asyncio tools."""

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine, Hashable, Iterable
from contextlib import ExitStack, asynccontextmanager
from typing import Any, TypeVar
from weakref import WeakValueDictionary

log = logging.getLogger(__name__)

T = TypeVar("T")


class Tasks:
    """Background tasks. Unlike in a `TaskGroup`, one that fails is logged and the rest go on."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[object]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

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
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)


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
