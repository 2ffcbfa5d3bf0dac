"""Small asyncio tools."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")

_TURN = 100


async def in_turns(items: Iterable[T], pause: float = 0.0) -> AsyncIterator[T]:
    """The items as they are now. Other work, such as a heartbeat, has its turn after each few."""
    for count, item in enumerate(list(items), start=1):
        yield item
        if count % _TURN == 0:
            await asyncio.sleep(pause)


class Latest(Generic[T]):
    """A queue of one, in which a newer value replaces the older."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[T] = asyncio.Queue(1)
        self.get = self._queue.get

    def put(self, value: T) -> None:
        if self._queue.full():
            self._queue.get_nowait()
        self._queue.put_nowait(value)
