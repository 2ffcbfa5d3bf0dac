"""What the bridge needs from a way of reaching Zeek."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

TO_BRIDGE = "spillway/to-bridge"
TO_ZEEK = "spillway/to-zeek"
CONNECT_TIMEOUT = 5.0

# Zeek's string, count, double and bool. Events are flat, so nothing else occurs.
Value = str | int | float | bool


class ZeekEvent(NamedTuple):
    name: str
    args: tuple[Value, ...]


class ZeekLost(Exception):
    """Zeek cannot be reached, or can no longer be followed."""


class Transport(Protocol):
    async def send(self, event: ZeekEvent) -> None: ...

    async def receive(self) -> ZeekEvent: ...


Connect = Callable[[], AbstractAsyncContextManager[Transport]]
