"""The native Broker transport, which uses the Python bindings that are installed with Zeek."""

import asyncio
import importlib
from collections import deque
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import Any

from spillway_bridge.transport import (
    CONNECT_TIMEOUT,
    TO_BRIDGE,
    TO_ZEEK,
    Value,
    ZeekEvent,
    ZeekLost,
)

# The bindings queue this many events before they make Zeek wait.
QUEUE_SIZE = 1024


def load_bindings() -> Any:
    try:
        broker = importlib.import_module("broker")
        importlib.import_module("broker.zeek")
    except ImportError as error:
        raise ValueError(
            f"cannot load Zeek's Broker bindings ({error.__context__ or error}). "
            "Put `zeek-config --python_dir` on PYTHONPATH and use the Python that Zeek "
            "was built with, or use the WebSocket"
        ) from None
    return broker


class BrokerTransport:
    def __init__(self, broker: Any, endpoint: Any, events: Any, statuses: Any) -> None:
        self._broker = broker
        self._endpoint = endpoint
        self._events = events
        self._statuses = statuses
        self._received: deque[Any] = deque()

    async def wait_until_peered(self) -> None:
        while not any(code == self._broker.SC.PeerAdded for code in self._poll_statuses()):
            await self._wait_until_readable()

    async def send(self, event: ZeekEvent) -> None:
        args = (self._broker.Count(arg) if type(arg) is int else arg for arg in event.args)
        self._endpoint.publish(TO_ZEEK, self._broker.zeek.Event(event.name, *args))

    async def receive(self) -> ZeekEvent:
        while not self._received:
            await self._wait_until_readable()
            try:
                self._received += self._events.poll()
            except (ValueError, TypeError) as error:
                raise ZeekLost(f"Zeek sent a message that cannot be read: {error}") from None
            self._poll_statuses()
        _topic, message = self._received.popleft()
        event = self._broker.zeek.Event(message)
        if not event.valid():
            raise ZeekLost("Zeek sent a message that is not an event")
        return ZeekEvent(event.name(), tuple(map(self._value, event.args())))

    def _poll_statuses(self) -> list[Any]:
        """Return the peering's new status codes. Raise `ZeekLost` if the peering has failed."""
        statuses, codes = self._statuses.poll(), self._broker.SC
        for item in statuses:
            if isinstance(item, self._broker.Error):
                raise ZeekLost("the Broker peering failed")
            if item.code() in (codes.PeerLost, codes.PeerRemoved):
                raise ZeekLost("the Broker peering ended")
        return [item.code() for item in statuses]

    def _value(self, arg: Any) -> Value:
        if isinstance(arg, self._broker.Count):
            return int(arg.value)
        if isinstance(arg, str | float | bool):
            return arg
        raise ZeekLost("Zeek sent an event that is not flat")

    async def _wait_until_readable(self) -> None:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        descriptors = self._events.fd(), self._statuses.fd()
        for descriptor in descriptors:
            loop.add_reader(descriptor, ready.set)
        try:
            await ready.wait()
        finally:
            for descriptor in descriptors:
                loop.remove_reader(descriptor)


@asynccontextmanager
async def connect(broker: Any, host: str, port: int) -> AsyncIterator[BrokerTransport]:
    with ExitStack() as stack:
        endpoint = stack.enter_context(broker.Endpoint())
        events = stack.enter_context(endpoint.make_subscriber(TO_BRIDGE, QUEUE_SIZE))
        statuses = stack.enter_context(endpoint.make_status_subscriber(True))
        transport = BrokerTransport(broker, endpoint, events, statuses)
        # `peer` would block the event loop. A retry interval of 0 makes Broker try only once.
        endpoint.peer_nosync(host, port, 0.0)
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                await transport.wait_until_peered()
        except (TimeoutError, ZeekLost) as error:
            reason = str(error) or "timed out"
            raise ZeekLost(f"no Zeek at broker://{host}:{port}: {reason}") from None
        yield transport
