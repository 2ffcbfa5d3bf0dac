"""The WebSocket transport, which carries events in Broker's JSON format."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
from pydantic_core import from_json

from spillway_bridge.transport import (
    CONNECT_TIMEOUT,
    TO_BRIDGE,
    TO_ZEEK,
    Value,
    ZeekEvent,
    ZeekLost,
)

MAX_FRAME_BYTES = 256 * 1024

_BROKER_TYPES: dict[type[Value], str] = {
    str: "string",
    int: "count",
    float: "real",
    bool: "boolean",
}
_PYTHON_TYPES = {name: kind for kind, name in _BROKER_TYPES.items()}
_FORMAT_VERSION, _KIND_EVENT = 1, 1


def encode(event: ZeekEvent) -> str:
    def scalar(value: Value) -> dict[str, object]:
        return {"@data-type": _BROKER_TYPES[type(value)], "data": value}

    def vector(*items: dict[str, object]) -> dict[str, object]:
        return {"@data-type": "vector", "data": items}

    body = vector(scalar(event.name), vector(*map(scalar, event.args)))
    message = vector(scalar(_FORMAT_VERSION), scalar(_KIND_EVENT), body)
    return json.dumps({"type": "data-message", "topic": TO_ZEEK, **message})


def decode(frame: str) -> ZeekEvent:
    try:
        message = from_json(frame)
        if message["type"] == "error":
            raise ZeekLost(
                f"Zeek refused an event ({message['context']}); "
                "has it loaded this version of the spillway package?"
            )
        name, args, *_metadata = message["data"][2]["data"]
        values = [_PYTHON_TYPES[arg["@data-type"]](arg["data"]) for arg in args["data"]]
        return ZeekEvent(str(name["data"]), tuple(values))
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        raise ZeekLost(f"Zeek sent a frame that is not a flat event: {frame[:100]!r}") from None


class WebSocketTransport:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._socket = socket

    async def send(self, event: ZeekEvent) -> None:
        try:
            await self._socket.send_str(encode(event))
        except (aiohttp.ClientError, OSError) as error:
            raise ZeekLost(f"lost Zeek: {error}") from None

    async def receive(self) -> ZeekEvent:
        try:
            frame = await self._socket.receive()
        except (aiohttp.ClientError, OSError) as error:
            # aiohttp answers pings while it receives, and that write can fail.
            raise ZeekLost(f"lost Zeek: {error}") from None
        if frame.type is not aiohttp.WSMsgType.TEXT:
            raise ZeekLost(f"lost Zeek: {frame.extra or 'the WebSocket closed'}")
        return decode(frame.data)


@asynccontextmanager
async def connect(url: str) -> AsyncIterator[WebSocketTransport]:
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(aiohttp.ClientSession())
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                socket = await stack.enter_async_context(
                    session.ws_connect(
                        f"{url}/v1/messages/json",
                        headers={"X-Application-Name": "spillway-bridge"},
                        max_msg_size=MAX_FRAME_BYTES,
                        timeout=aiohttp.ClientWSTimeout(ws_close=1.0),
                    )
                )
                await socket.send_json([TO_BRIDGE])
                if (await socket.receive_json())["type"] != "ack":
                    raise ValueError("it refused the subscription")
        except (aiohttp.ClientError, OSError, ValueError, TypeError, KeyError) as error:
            raise ZeekLost(f"no Zeek at {url}: {str(error) or 'timed out'}") from None
        yield WebSocketTransport(socket)
