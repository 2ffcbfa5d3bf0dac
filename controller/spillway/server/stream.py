"""The WebSocket for long-lived clients: operations in, outcomes and ends out."""

import asyncio
import logging
from contextlib import suppress

from aiohttp import WSCloseCode, WSMsgType, web
from pydantic import BaseModel, ValidationError

from spillway.api import messages as m
from spillway.api.client import HEARTBEAT
from spillway.api.values import Id, explain
from spillway.controller import Controller
from spillway.core import limits
from spillway.core.shunts import Key
from spillway.server.context import CALLER, CONTROLLER
from spillway.tasks import Tasks

log = logging.getLogger(__name__)

MAX_STREAMS_PER_CLIENT = 64
MAX_IN_FLIGHT = 256
MAX_UNSENT_EVENTS = 20_000


class _Envelope(BaseModel):
    """Enough of a faulty operation to tell its sender which one was refused."""

    op: Id
    id: Id


async def handle(request: web.Request) -> web.WebSocketResponse:
    controller, client = request.app[CONTROLLER], request[CALLER]
    limits.check_writer(controller.config.clients[client])
    if len(controller.streams[client]) >= MAX_STREAMS_PER_CLIENT:
        raise m.Refusal(
            m.Code.RATE_LIMITED, f"a client has at most {MAX_STREAMS_PER_CLIENT} streams"
        )
    socket = web.WebSocketResponse(
        heartbeat=HEARTBEAT, max_msg_size=m.MAX_MESSAGE_BYTES, compress=False, timeout=1.0
    )
    await socket.prepare(request)
    await Stream(controller, client, socket, request.transport).run()
    return socket


async def close_all(app: web.Application) -> None:
    streams = [s for of_client in app[CONTROLLER].streams.values() for s in of_client]
    await asyncio.gather(*(s.close() for s in streams if isinstance(s, Stream)))


class Stream:
    def __init__(
        self,
        controller: Controller,
        client: str,
        socket: web.WebSocketResponse,
        transport: asyncio.Transport | None,
    ) -> None:
        self._controller = controller
        self._client = client
        self._socket = socket
        self._transport = transport
        self._outbox: asyncio.Queue[m.Event] = asyncio.Queue(MAX_UNSENT_EVENTS)
        self._room = asyncio.Semaphore(MAX_IN_FLIGHT)
        self._operations = Tasks()

    async def run(self) -> None:
        config = self._controller.config
        client = config.clients[self._client]
        early = limits.allows_early(config, client)
        self._send(
            m.Welcome(client=self._client, early_bypass=early, max_lifetime=client.max_lifetime)
        )
        self._controller.streams[self._client][self] = self._send
        writer = asyncio.create_task(self._write())
        log.info("client %s opened a stream", self._client)
        try:
            async for frame in self._socket:
                if frame.type in (WSMsgType.TEXT, WSMsgType.BINARY):
                    await self._receive(frame.data)
                # Frames that are already buffered would otherwise keep other clients waiting.
                await asyncio.sleep(0)
        finally:
            writer.cancel()
            del self._controller.streams[self._client][self]
            log.info("client %s closed a stream", self._client)
            # What is under way is finished, revokes above all, though no one hears the outcome.
            await self._operations.wait()
            self._controller.shunts.watches.stream_closed(self)

    async def close(self) -> None:
        await self._socket.close(code=WSCloseCode.GOING_AWAY, message=b"it is shutting down")

    async def _receive(self, data: str | bytes) -> None:
        try:
            op = m.OP.validate_json(data)
        except ValidationError as error:
            about: dict[str, str] = {}
            with suppress(ValidationError):
                about = _Envelope.model_validate_json(data).model_dump()
            self._send(m.Refused(code=m.Code.INVALID, reason=explain(error), **about))
            return
        if isinstance(op, m.SyncOp):
            await self._operations.wait()
            if op.last:
                self._controller.shunts.watches.client_synced(self._client)
            self._send(m.Synced(last=op.last))
        elif isinstance(op, m.LoadOp):
            try:
                self._controller.report_load(self._client, op.id, op)
            except m.Refusal as refusal:
                self._send(m.Refused(op=op.op, id=op.id, code=refusal.code, reason=refusal.reason))
        else:
            await self._room.acquire()
            self._operations.start(self._perform(op))

    async def _perform(self, op: m.RequestOp | m.RenewOp | m.RevokeOp) -> None:
        shunts, key = self._controller.shunts, Key(self._client, op.id)
        try:
            match op:
                case m.RequestOp():
                    self._send(await shunts.request(key, op.shunt, self))
                case m.RenewOp():
                    self._send(await shunts.renew(key, op.lifetime))
                case m.RevokeOp():
                    self._send(await shunts.revoke(key, self._client, op.reason, self))
        except m.Refusal as refusal:
            self._send(m.Refused(op=op.op, id=op.id, code=refusal.code, reason=refusal.reason))
        finally:
            self._room.release()

    def _send(self, event: m.Event) -> None:
        try:
            self._outbox.put_nowait(event)
        except asyncio.QueueFull:
            # Skipping an event would mislead the client; a lost stream makes it resynchronise.
            if self._transport is not None and not self._transport.is_closing():
                log.warning("client %s does not read its stream; closing it", self._client)
                self._transport.abort()

    async def _write(self) -> None:
        with suppress(ConnectionError):
            while True:
                await self._socket.send_str((await self._outbox.get()).model_dump_json())
