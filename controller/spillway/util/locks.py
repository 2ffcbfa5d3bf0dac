"""A lock that keeps changes out during a reload, and a lock for each key."""

import asyncio
from collections.abc import AsyncIterator, Hashable, Iterable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from weakref import WeakValueDictionary


class ReloadLock:
    """Many changes may be inside `async with lock:` at once, unless a reload has shut it.

    Changes enter in their order of arrival, so a revoke cannot overtake its request.
    """

    def __init__(self) -> None:
        self._entrance = asyncio.Lock()
        self._inside = 0
        self._empty = asyncio.Event()
        self._empty.set()

    async def __aenter__(self) -> None:
        async with self._entrance:
            self._inside += 1
            self._empty.clear()

    async def __aexit__(self, *_: object) -> None:
        self._inside -= 1
        if not self._inside:
            self._empty.set()

    def shut(self) -> AbstractAsyncContextManager[None]:
        """Return a context in which no further change enters."""
        return self._entrance

    async def emptied(self) -> None:
        """Wait until the changes that are inside have finished."""
        await self._empty.wait()


class KeyedLock:
    """A lock for each key, granted in order of arrival. Only locks in use take up memory."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    def is_wanted(self, key: Hashable) -> bool:
        """Return whether anyone has this key's lock or waits for it."""
        return key in self._locks

    @asynccontextmanager
    async def take(self, key: Hashable) -> AsyncIterator[None]:
        lock = self._locks.setdefault(key, asyncio.Lock())
        async with lock:
            yield

    @asynccontextmanager
    async def take_all(self, keys: Iterable[Hashable]) -> AsyncIterator[None]:
        """Take one lock, or several that nobody wants. Waiting for several could deadlock."""
        with ExitStack() as taken:
            for key in keys:
                lock = self._locks.setdefault(key, asyncio.Lock())
                await lock.acquire()
                taken.callback(lock.release)
            yield
