"""Changes pass a gate, which a reload shuts while it replaces the controller's parts."""

import asyncio
from contextlib import AbstractAsyncContextManager


class Gate:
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
