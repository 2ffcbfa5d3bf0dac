"""The WebSocket for long-lived clients: operations in, outcomes and ends out."""

import asyncio
from contextlib import suppress

from aiohttp import web
from pydantic import BaseModel, ValidationError

from spillway.api import messages as m
from spillway.api.values import Id, explain
from spillway.app.controller import Controller
from spillway.http.channel import Channel
from spillway.http.declare import WRITERS, Call, Messages, route
from spillway.model.shunt import Key
from spillway.util.tasks import Tasks

MAX_STREAMS_PER_CLIENT = 64
MAX_IN_FLIGHT = 256


class _Envelope(BaseModel):
    """Enough of a faulty operation to tell its sender which one was refused."""

    op: Id
    id: Id


@route(
    "GET",
    "/api/v1/stream",
    roles=WRITERS,
    refusals=[m.Code.RATE_LIMITED],
    messages=Messages(m.OP, m.EVENT),
)
async def open_stream(call: Call) -> web.WebSocketResponse:
    """Open a WebSocket for operations, their outcomes, and the ends of the client's shunts."""
    controller, client = call.controller, call.name
    if len(controller.streams[client]) >= MAX_STREAMS_PER_CLIENT:
        raise m.Refusal(
            m.Code.RATE_LIMITED, f"a client has at most {MAX_STREAMS_PER_CLIENT} streams"
        )
    channel = Channel(call.request)
    async with channel.opened():
        await Stream(controller, channel).run()
    return channel.socket


class Stream:
    def __init__(self, controller: Controller, channel: Channel) -> None:
        self._controller = controller
        self._feeds = controller.shunts.feeds
        self._client = channel.client
        self._channel = channel
        self._send = channel.send
        self._room = asyncio.Semaphore(MAX_IN_FLIGHT)
        self._operations = Tasks()

    async def run(self) -> None:
        config = self._controller.config
        client = config.clients[self._client]
        early = self._controller.allows_early(self._client)

        def review_welcome() -> None:
            # A switch may connect later than a client, which is welcomed only once on a stream.
            if self._controller.allows_early(self._client) != early:
                self._channel.abort("a switch has changed whether early bypasses are possible")

        self._controller.on_reconciled.add(review_welcome)
        self._send(
            m.Welcome(
                client=self._client,
                early_bypass=early,
                max_lifetime=client.max_lifetime,
                reports=self._feeds.has_reporters(self._client),
            )
        )
        self._controller.streams[self._client][self] = self._send
        self._channel.log.info("client %s opened a stream", self._client)
        try:
            async for message in self._channel.messages():
                await self._receive(message)
        finally:
            self._controller.on_reconciled.remove(review_welcome)
            del self._controller.streams[self._client][self]
            self._feeds.stream_closed(self._client, self)
            self._channel.log.info("client %s closed a stream", self._client)
            # What is under way is finished, revokes above all, though no one hears the outcome.
            await self._operations.wait()
            self._controller.shunts.watches.stream_closed(self)

    async def _receive(self, data: str | bytes) -> None:
        try:
            op = m.OP.validate_json(data)
        except ValidationError as error:
            self._channel.pay_toll()
            about: dict[str, str] = {}
            with suppress(ValidationError):
                about = _Envelope.model_validate_json(data).model_dump()
            self._channel.refuse(m.Refused(code=m.Code.INVALID, reason=explain(error), **about))
            return
        if isinstance(op, m.SyncOp):
            await self._operations.wait()
            if op.last:
                self._controller.shunts.watches.client_synced(self._client)
            self._send(m.Synced(last=op.last))
        elif isinstance(op, m.ListenOp):
            try:
                self._feeds.listen(self._client, self, self._send)
            except m.Refusal as refusal:
                self._refuse(op, refusal)
        elif isinstance(op, m.LoadOp):
            try:
                self._controller.report_load(self._client, op.id, op)
            except m.Refusal as refusal:
                self._refuse(op, refusal)
        else:
            await self._room.acquire()
            self._operations.start(self._perform(op))

    def _refuse(self, op: m.Op, refusal: m.Refusal) -> None:
        about = None if isinstance(op, m.ListenOp | m.SyncOp) else op.id
        refused = m.Refused(op=op.op, id=about, code=refusal.code, reason=refusal.reason)
        self._channel.refuse(refused, op.shunt if isinstance(op, m.RequestOp) else None)

    async def _perform(self, op: m.RequestOp | m.RenewOp | m.RevokeOp) -> None:
        key = Key(self._client, op.id)
        try:
            async with self._controller.reload_lock:
                shunts = self._controller.shunts
                match op:
                    case m.RevokeOp():
                        self._send(await shunts.revoke(key, self._client, op.reason, self))
                    case m.RequestOp() if not self._channel.dismissed:
                        self._send(await shunts.request(key, op.shunt, self))
                    case m.RenewOp() if not self._channel.dismissed:
                        self._send(await shunts.renew(key, op.lifetime))
        except m.Refusal as refusal:
            self._refuse(op, refusal)
        except Exception:
            # Its client would wait for the outcome for ever; a lost stream makes it ask again.
            self._channel.abort("the controller failed in one of its operations")
            raise
        finally:
            self._room.release()
