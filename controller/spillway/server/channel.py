"""A WebSocket with a bounded queue of events to send."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import WSCloseCode, WSMsgType, web
from pydantic import BaseModel

from spillway.api.client import HEARTBEAT
from spillway.api.messages import MAX_MESSAGE_BYTES
from spillway.server.context import CALLER

log = logging.getLogger(__name__)

MAX_UNSENT_EVENTS = 20_000


class Channel:
    def __init__(self, request: web.Request) -> None:
        self.client = request[CALLER]
        self.socket = web.WebSocketResponse(
            heartbeat=HEARTBEAT, max_msg_size=MAX_MESSAGE_BYTES, compress=False, timeout=1.0
        )
        self._request = request
        self._transport = request.transport
        self._outbox: asyncio.Queue[BaseModel] = asyncio.Queue(MAX_UNSENT_EVENTS)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        await self.socket.prepare(self._request)
        writer, channels = asyncio.create_task(self._write()), self._request.app[CHANNELS]
        channels.add(self)
        try:
            yield
        finally:
            channels.remove(self)
            writer.cancel()

    async def messages(self) -> AsyncIterator[str | bytes]:
        # Reading also answers pings, which fails if the client has gone.
        with suppress(ConnectionError):
            async for frame in self.socket:
                if frame.type in (WSMsgType.TEXT, WSMsgType.BINARY):
                    yield frame.data
                # Frames that are already buffered would otherwise keep other clients waiting.
                await asyncio.sleep(0)

    def send(self, event: BaseModel) -> None:
        try:
            self._outbox.put_nowait(event)
        except asyncio.QueueFull:
            # Skipping an event would mislead the client; a lost stream makes it resynchronise.
            self.abort("it does not read its stream")

    def abort(self, why: str) -> None:
        if self._transport is not None and not self._transport.is_closing():
            log.warning("closing a stream of client %s: %s", self.client, why)
            self._transport.abort()

    async def _write(self) -> None:
        with suppress(ConnectionError):
            while True:
                await self.socket.send_str((await self._outbox.get()).model_dump_json())


CHANNELS = web.AppKey("channels", set[Channel])


async def close_all(app: web.Application) -> None:
    sockets = [channel.socket for channel in app[CHANNELS]]
    why = b"it is shutting down"
    await asyncio.gather(*(s.close(code=WSCloseCode.GOING_AWAY, message=why) for s in sockets))
