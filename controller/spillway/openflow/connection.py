"""One OpenFlow connection: requests out, and futures for their replies.

Every request is written before its method returns. The switch therefore sees changes in the
order in which they were made, whoever awaits them.
"""

import asyncio
import ipaddress
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import cast

from spillway.api.values import IPAddress
from spillway.core.entries import Entry
from spillway.openflow import codec
from spillway.openflow.codec import Garbled, Kind, Message, SwitchError

MAX_REPLY_BYTES = 128 * 1024 * 1024
MAX_UNSENT_BYTES = 16 * 1024 * 1024

# For each cookie, the entry to add and its hard timeout, or None to delete it.
Changes = Mapping[int, tuple[Entry, int] | None]


class Disconnected(Exception):
    pass


@dataclass
class Reply:
    bodies: list[bytes] = field(default_factory=list)
    # What the switch refused, by cookie.
    errors: dict[int, SwitchError] = field(default_factory=dict)


@dataclass
class _Exchange:
    """Some messages, the last of which the switch answers with a message of kind `ends_with`."""

    ends_with: Kind
    # Resolves to None if the connection closes first.
    done: asyncio.Future[Reply | None]
    xids: list[int] = field(default_factory=list)
    cookies: dict[int, int] = field(default_factory=dict)
    reply: Reply = field(default_factory=Reply)
    size: int = 0


class Pending:
    """A request that has been sent. It need not be awaited."""

    def __init__(self, connection: "Connection", done: asyncio.Future[Reply | None]) -> None:
        self._connection = connection
        self._done = done

    async def reply(self) -> Reply:
        if (reply := await self._done) is None:
            raise Disconnected(self._connection.closed.result())
        return reply


class Connection(asyncio.Protocol):
    """Closes itself if the peer is garbled, or owes a reply and gives none for `timeout` s."""

    address: IPAddress

    def __init__(self, timeout: float, on_open: Callable[["Connection"], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._timeout = timeout
        self._on_open = on_open
        self._framer = codec.Framer()
        self._greeted = False
        self._xid = 0
        self._exchanges: dict[int, _Exchange] = {}
        self._watchdog: asyncio.TimerHandle | None = None
        # Resolves to the reason.
        self.closed: asyncio.Future[str] = self._loop.create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if (peer := transport.get_extra_info("peername")) is None:
            self.close("the peer left at once")
            return
        self.address = ipaddress.ip_address(peer[0].partition("%")[0])
        self._write(codec.hello(0))
        self._on_open(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(str(exc or "the peer closed the connection"))

    def data_received(self, data: bytes) -> None:
        try:
            for message in self._framer.feed(data):
                self._receive(message)
        except Garbled as error:
            self.close(str(error))

    def close(self, reason: str) -> None:
        if self.closed.done():
            return
        self.closed.set_result(reason)
        self._transport.abort()
        while self._exchanges:
            self._finish(next(iter(self._exchanges.values())), None)

    async def identify(self) -> int:
        """The switch's datapath id."""
        exchange = self._begin(Kind.FEATURES_REPLY)
        pending = self._send(exchange, [codec.features_request(self._next_xid(exchange))])
        return codec.parse_dpid((await pending.reply()).bodies[0])

    def read(self, cookie: int | None = None) -> Pending:
        """Read one entry, or the whole table; `codec.parse_rows` reads the reply's bodies."""
        exchange = self._begin(Kind.MULTIPART_REPLY)
        return self._send(exchange, [codec.read_request(self._next_xid(exchange), cookie)])

    def change(self, changes: Changes) -> Pending:
        """Send changes and a barrier."""
        exchange = self._begin(Kind.BARRIER_REPLY)
        messages = []
        for cookie, addition in changes.items():
            xid = self._next_xid(exchange)
            exchange.cookies[xid] = cookie
            messages.append(codec.add(xid, *addition) if addition else codec.delete(xid, cookie))
        return self._send(exchange, [*messages, codec.barrier(self._next_xid(exchange))])

    def _begin(self, ends_with: Kind) -> _Exchange:
        return _Exchange(ends_with, self._loop.create_future())

    def _next_xid(self, exchange: _Exchange) -> int:
        self._xid = self._xid % 0xFFFFFFFF + 1
        exchange.xids.append(self._xid)
        return self._xid

    def _send(self, exchange: _Exchange, messages: Iterable[bytes]) -> Pending:
        if self.closed.done():
            exchange.done.set_result(None)
        else:
            self._exchanges.update(dict.fromkeys(exchange.xids, exchange))
            if self._watchdog is None:
                self._rewind_watchdog()
            self._write(b"".join(messages))
        return Pending(self, exchange.done)

    def _write(self, data: bytes) -> None:
        if not self.closed.done():
            self._transport.write(data)
            if self._transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
                self.close("the peer does not read what it is sent")

    def _receive(self, message: Message) -> None:
        if not self._greeted:
            if message.kind != Kind.HELLO:
                raise Garbled("the first message is not a hello")
            if not codec.offers_our_version(message):
                raise Garbled("the peer does not offer OpenFlow 1.3; enable it on the switch")
            self._greeted = True
        elif message.kind == Kind.ECHO_REQUEST:
            self._write(codec.echo_reply(message.xid, message.body))
        elif exchange := self._exchanges.get(message.xid):
            self._answer(exchange, message)

    def _answer(self, exchange: _Exchange, message: Message) -> None:
        if message.kind == Kind.ERROR:
            error = codec.parse_error(message.body)
            if message.xid not in exchange.cookies:
                raise Garbled(f"the switch refused a request that all must support: {error}")
            exchange.reply.errors[exchange.cookies[message.xid]] = error
        elif message.kind == exchange.ends_with and message.xid == exchange.xids[-1]:
            exchange.size += len(message.body)
            if exchange.size > MAX_REPLY_BYTES:
                raise Garbled(f"a reply is larger than {MAX_REPLY_BYTES} bytes")
            exchange.reply.bodies.append(message.body)
            if message.kind == Kind.MULTIPART_REPLY and codec.has_more_parts(message.body):
                self._rewind_watchdog()
            else:
                self._finish(exchange, exchange.reply)

    def _finish(self, exchange: _Exchange, reply: Reply | None) -> None:
        for xid in exchange.xids:
            del self._exchanges[xid]
        if not exchange.done.cancelled():
            exchange.done.set_result(reply)
        self._rewind_watchdog()

    def _rewind_watchdog(self) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()
            self._watchdog = None
        if self._exchanges:
            reason = f"no reply for {self._timeout:g} s"
            self._watchdog = self._loop.call_later(self._timeout, self.close, reason)
