"""Small asyncio tools."""

import asyncio
from collections.abc import Coroutine
from typing import Any, Generic, NoReturn, TypeVar

T = TypeVar("T")


async def race(*jobs: Coroutine[Any, Any, NoReturn]) -> NoReturn:
    """Run endless jobs until one fails, stop the others, and raise what it raised."""
    # Not a TaskGroup: that loses a cancellation which comes together with a fault.
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        failed, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    failed.pop().result()


class Latest(Generic[T]):
    """A queue of one, in which a newer value replaces the older."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[T] = asyncio.Queue(1)
        self.get = self._queue.get

    def put(self, value: T) -> None:
        if self._queue.full():
            self._queue.get_nowait()
        self._queue.put_nowait(value)
