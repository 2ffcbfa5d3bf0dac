"""Small asyncio helpers."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")

_BATCH_SIZE = 100


async def in_batches(items: Iterable[T], pause: float = 0.0) -> AsyncIterator[T]:
    """Iterate over a copy of the items, and let other tasks run after each batch."""
    for count, item in enumerate(list(items), start=1):
        yield item
        if count % _BATCH_SIZE == 0:
            await asyncio.sleep(pause)


class LatestValue(Generic[T]):
    """A queue of length one, in which a new value replaces the old one."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[T] = asyncio.Queue(1)
        self.get = self._queue.get

    def put(self, value: T) -> None:
        if self._queue.full():
            self._queue.get_nowait()
        self._queue.put_nowait(value)
