"""A WebSocket with a bounded queue of events to send."""

import asyncio
import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import cast

from aiohttp import WSCloseCode, WSMsgType, web
from pydantic import BaseModel

from spillway.api.client import HEARTBEAT
from spillway.api.messages import MAX_MESSAGE_BYTES, Code, Refusal, Refused
from spillway.config.load import Site
from spillway.http.context import CALLER, CONTROLLER, THROTTLE
from spillway.http.refused import audit_refusal
from spillway.http.reloading import terms
from spillway.http.runner import Connection
from spillway.util.rate_limit import RateLimitedLog
from spillway.util.tasks import Tasks, report

log = logging.getLogger(__name__)

MAX_UNSENT_EVENTS = 20_000
# For all the streams of one client.
MAX_UNSENT_BYTES = 64 * 1024 * 1024
_EVENTS_AT_ONCE = 64
# Several requests that take each step together cost much less than one after the other.
# More would be faster still, but other clients wait for as many in each round of a flood.
_FRAMES_AT_ONCE = 8


@dataclass
class Account:
    """What the streams of one client have in common."""

    log: RateLimitedLog = field(default_factory=lambda: RateLimitedLog(log))
    unsent_bytes: Counter["Channel"] = field(default_factory=Counter)


Accounts = defaultdict[str, Account]


class Channel:
    def __init__(self, request: web.Request) -> None:
        self.client = request[CALLER]
        account = request.app[ACCOUNTS][self.client]
        self.log, self._unsent = account.log, account.unsent_bytes
        self.socket = web.WebSocketResponse(
            max_msg_size=MAX_MESSAGE_BYTES,
            compress=False,
            timeout=1.0,
            # aiohttp would answer all the pings that it holds before anyone else has a turn.
            autoping=False,
        )
        # By a reload. What its client has sent and is not yet read then counts for nothing.
        self.dismissed = False
        self._terms = terms(request, request.app[CONTROLLER].site)
        self._request = request
        self._transport = request.transport
        self._over = False
        self._tasks = Tasks()
        self._outbox: asyncio.Queue[str] = asyncio.Queue(MAX_UNSENT_EVENTS)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        try:
            await self.socket.prepare(self._request)
        except ValueError:
            raise Refusal(Code.INVALID, "the WebSocket's headers must be ASCII") from None
        self._tasks.start(self._write())
        self._tasks.start(self._check_liveness())
        channels = self._request.app[CHANNELS]
        channels.add(self)
        try:
            yield
        except (ConnectionError, Refusal):
            raise
        except Exception as error:
            report("serving a stream", error)
            self.abort("the controller failed to serve it")
        finally:
            channels.remove(self)
            self._tasks.abandon()
            self._over = True
            del self._unsent[self]

    async def messages(self) -> AsyncIterator[str | bytes]:
        # Reading also answers a close, which fails if the client has gone.
        with suppress(ConnectionError):
            count = 0
            async for frame in self.socket:
                if self.dismissed:
                    return
                if frame.type in (WSMsgType.TEXT, WSMsgType.BINARY):
                    yield frame.data
                else:
                    self.pay_toll()
                if frame.type is WSMsgType.PING:
                    # Even if the client has gone, a revoke of its may lie behind.
                    with suppress(ConnectionError):
                        await self.socket.pong(frame.data)
                # Frames that are already buffered would otherwise keep other clients waiting.
                if (count := count + 1) % _FRAMES_AT_ONCE == 0:
                    await self._request[THROTTLE].wait()

    def pay_toll(self) -> None:
        """For a message that asks for no work, so that a flood of them is slowed."""
        self._request[THROTTLE].charge()

    def refuse(self, refused: Refused, asked: BaseModel | None = None) -> None:
        self.audit(refused, asked)
        self.send(refused)

    def audit(self, refused: Refused, asked: BaseModel | None = None) -> None:
        shunt_id = refused.id if refused.op in ("request", "renew", "revoke") else None
        audit_refusal(self._request, self.client, refused, shunt_id=shunt_id, asked=asked)

    def send(self, event: BaseModel) -> None:
        if self._over:
            return
        # Skipping an event would mislead the client; a lost stream makes it resynchronise.
        if self._outbox.full():
            self.abort("it does not read its stream")
            return
        self._outbox.put_nowait(text := event.model_dump_json())
        self._unsent[self] += len(text)
        if self._unsent.total() > MAX_UNSENT_BYTES:
            self._unsent.most_common(1)[0][0].abort("it does not read its streams")

    def review(self, site: Site) -> None:
        if (now := terms(self._request, site)) != self._terms:
            self.dismissed = True
            self.abort("its settings have changed" if now else "its token is no longer valid")

    def abort(self, why: str) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self.log.warning("closing a stream of client %s: %s", self.client, why)
            self._transport.abort()
        self._over = True
        del self._unsent[self]

    async def _check_liveness(self) -> None:
        """Ping a silent peer, and close its stream if it does not answer.

        aiohttp's own heartbeat would also close a stream whose answer has not been read yet
        because the controller is behind.
        """
        connection, transport = cast(Connection, self._request.protocol), self._transport
        while transport is not None and not transport.is_closing():
            last_read = connection.last_read
            await asyncio.sleep(last_read + HEARTBEAT - monotonic())
            if connection.last_read == last_read:
                self._tasks.start(self._ping())
                await asyncio.sleep(HEARTBEAT / 2)
                if connection.last_read == last_read and transport.is_reading():
                    self.abort("it does not answer pings")

    async def _ping(self) -> None:
        with suppress(ConnectionError):
            await self.socket.ping()

    async def _write(self) -> None:
        try:
            for number in itertools.count(1):
                text = await self._outbox.get()
                self._unsent[self] -= len(text)
                await self.socket.send_str(text)
                if number % _EVENTS_AT_ONCE == 0:
                    await asyncio.sleep(0)
        except ConnectionError:
            pass
        except Exception:
            self.abort("the controller failed to write to it")
            raise


CHANNELS = web.AppKey("channels", set[Channel])
ACCOUNTS = web.AppKey("accounts", Accounts)


async def close_all(app: web.Application) -> None:
    sockets = [channel.socket for channel in app[CHANNELS]]
    why = b"it is shutting down"
    await asyncio.gather(*(s.close(code=WSCloseCode.GOING_AWAY, message=why) for s in sockets))
