"""Reading takes turns too. aiohttp parses whatever arrives, before any handler has a say."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import thread_time
from typing import Any

from spillway.http.allowance import Allowance


class Intake:
    """Parses one read in each round of the loop, for all the connections of a line."""

    def __init__(self, saved: float) -> None:
        self._allowance = Allowance(saved)
        self._waiting: deque[Callable[[], None]] = deque()
        self._open = True

    def offer(self, parse: Callable[[], None]) -> bool:
        """Parse now, and say so; or else later, in the order of the offers."""
        self._waiting.append(parse)
        if is_now := self._open:
            self._take_next()
        return is_now

    def _take_next(self) -> None:
        self._open = not self._waiting
        if self._open:
            return
        began = thread_time()
        try:
            self._waiting.popleft()()
        finally:
            self._allowance.charge(thread_time() - began)
            loop = asyncio.get_running_loop()
            if (rest := self._allowance.rest()) > 0:
                loop.call_later(rest, self._take_next)
            else:
                loop.call_soon(self._take_next)


class Valve:
    """A transport that is read only while neither aiohttp nor a wait for a turn has paused it."""

    def __init__(self, wire: asyncio.Transport) -> None:
        self._wire = wire
        self._paused = self._held = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wire, name)

    def pause_reading(self) -> None:
        self._paused = True
        self._adjust()

    def resume_reading(self) -> None:
        self._paused = False
        self._adjust()

    def hold(self, held: bool) -> None:
        self._held = held
        self._adjust()

    def is_reading(self) -> bool:
        return not (self._paused or self._held)

    def _adjust(self) -> None:
        if self._wire.is_closing() or self.is_reading() == self._wire.is_reading():
            return
        if self.is_reading():
            self._wire.resume_reading()
        else:
            self._wire.pause_reading()
