"""Changes pass a gate, which a reload shuts while it replaces the controller's parts."""

import asyncio
from collections.abc import (
    AsyncIterator,
    Hashable,
    Iterable,
)
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from weakref import WeakValueDictionary


class ReloadLock:
    """`async with gate:` passes it. None overtakes another, so a revoke follows its request."""

    def __init__(self) -> None:
        self._latch = asyncio.Lock()
        self._inside = 0
        self._empty = asyncio.Event()
        self._empty.set()

    async def __aenter__(self) -> None:
        async with self._latch:
            self._inside += 1
            self._empty.clear()

    async def __aexit__(self, *_: object) -> None:
        self._inside -= 1
        if not self._inside:
            self._empty.set()

    def shut(self) -> AbstractAsyncContextManager[None]:
        return self._latch

    async def emptied(self) -> None:
        await self._empty.wait()


class KeyedLock:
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
