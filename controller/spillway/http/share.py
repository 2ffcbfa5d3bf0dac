"""A client's share of the event loop, on which the switches and all other clients depend too."""

import asyncio
import types
from collections.abc import Awaitable, Generator
from time import thread_time
from typing import Any, TypeVar

from spillway.http.allowance import Allowance
from spillway.http.intake import Intake

T = TypeVar("T")

# A step of work is free up to this long. A request for a shunt takes a fraction of it.
FREE_STEP = 0.002
# What a read, a ping or a faulty call is taken to cost, however short its steps. Taking turns is
# not enough for a flood of those: it would keep a core busy that the switch or Zeek may need.
TOLL = 0.0005


class Share:
    """Lets a client start one step of work in each round of the loop, however much it asks for.

    Nothing is refused: a client that asks for more waits, and it alone.
    """

    def __init__(self, saved: float) -> None:
        self.intake = Intake(saved)
        self._allowance = Allowance(saved)
        self._line = asyncio.Lock()
        self._has_had_turn = False

    @types.coroutine
    def run(self, work: Awaitable[T]) -> Generator[Any, None, T]:
        """Await the work, timing each step. Its `sleep(0)` waits only if it is not its turn."""
        steps, waits_for = work.__await__(), None
        while True:
            interruption = None
            try:
                if waits_for is None:
                    yield from self._turn().__await__()
                else:
                    yield waits_for
            except BaseException as error:
                interruption = error
            began = thread_time()
            try:
                waits_for = steps.send(None) if interruption is None else steps.throw(interruption)
            except StopIteration as done:
                result: T = done.value
                return result
            finally:
                self._allowance.charge(thread_time() - began - FREE_STEP)

    def pay_toll(self) -> None:
        self._allowance.charge(TOLL)

    async def _turn(self) -> None:
        async with self._line:
            if self._has_had_turn:
                await asyncio.sleep(0)
            if (rest := self._allowance.rest()) > 0:
                await asyncio.sleep(rest)
            self._has_had_turn = True
            asyncio.get_running_loop().call_soon(self._next_round)

    def _next_round(self) -> None:
        self._has_had_turn = False
