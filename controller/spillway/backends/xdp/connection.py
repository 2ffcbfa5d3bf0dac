"""One stream to a sensor's agent: it sends orders, and matches the reports to them."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from spillway.api import sensor
from spillway.interfaces.backend import AgentStream

# An agent that owes a report for this long is disconnected.
TIMEOUT = 5.0


class _Order(NamedTuple):
    on_report: Callable[[sensor.Report], None]
    last_report: asyncio.Future[sensor.Report | None]


class Connection:
    def __init__(self, stream: AgentStream) -> None:
        self.stream = stream
        self.hello: sensor.Hello | None = None
        self.closed = False
        self._orders = deque[_Order]()
        self._timer: asyncio.TimerHandle | None = None

    def order(
        self, order: sensor.Event, on_report: Callable[[sensor.Report], None]
    ) -> asyncio.Future[sensor.Report | None]:
        """Send an order now. The result is its last report, or None if the agent is lost."""
        last_report = asyncio.get_running_loop().create_future()
        if self.closed:
            last_report.set_result(None)
            return last_report
        self._orders.append(_Order(on_report, last_report))
        self.stream.send(order)
        if len(self._orders) == 1:
            self._restart_timer()
        return last_report

    def receive(self, op: sensor.Op) -> None:
        if isinstance(op, sensor.Hello):
            self.hello = op
        elif not self._orders or self.hello is None:
            self.close("it sent a report out of turn")
        else:
            order = self._orders[0] if op.more else self._orders.popleft()
            self._restart_timer()
            if not op.more and not order.last_report.done():
                order.last_report.set_result(op)
            order.on_report(op)

    def close(self, why: str) -> None:
        self.closed = True
        self.stream.abort(why)
        while self._orders:
            if not (waiting := self._orders.pop().last_report).done():
                waiting.set_result(None)
        self._restart_timer()

    def _restart_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._orders:
            why = f"it has not answered for {TIMEOUT:g} s"
            self._timer = asyncio.get_running_loop().call_later(TIMEOUT, self.close, why)
