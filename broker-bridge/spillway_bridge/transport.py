"""The interface that the bridge needs from a connection to Zeek."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

TO_BRIDGE = "spillway/to-bridge"
TO_ZEEK = "spillway/to-zeek"
CONNECT_TIMEOUT = 5.0

# These are Zeek's string, count, double and bool. The events are flat, so no other type occurs.
Value = str | int | float | bool


class ZeekEvent(NamedTuple):
    name: str
    args: tuple[Value, ...]


class ZeekLost(Exception):
    """Zeek cannot be reached, or its stream of events can no longer be trusted."""


class Transport(Protocol):
    async def send(self, event: ZeekEvent) -> None: ...

    async def receive(self) -> ZeekEvent: ...


Connect = Callable[[], AbstractAsyncContextManager[Transport]]
