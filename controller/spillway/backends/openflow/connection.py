"""One OpenFlow connection: it sends requests, and matches the replies to them.

Every request is written before its method returns. The switch therefore sees changes in the
order in which they were made, whether or not anyone awaits them.
"""

import asyncio
import ipaddress
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Container,
    Generator,
    Iterable,
    Mapping,
)
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, cast

from spillway.api.values import IPAddress
from spillway.backends.openflow.actions import GroupPorts
from spillway.backends.openflow.codec import (
    CONFIG_REPLY,
    ECHO_REQUEST,
    ERROR,
    EVERY_BIT,
    FEATURES_REPLY,
    HELLO,
    PACKET_IN,
    PORT_STATUS,
    TLV,
    Codec,
    Framer,
    Message,
    Port,
    ProtocolError,
    SwitchError,
    agree,
    hello,
    unpack,
)
from spillway.backends.openflow.entries import Entry, Place, Row
from spillway.backends.openflow.v1_0 import OpenFlow10
from spillway.backends.openflow.v1_3 import OpenFlow13
from spillway.interfaces.steering import DeviceLost

CODECS: dict[int, type[Codec]] = {each.version: each for each in (OpenFlow10, OpenFlow13)}
MAX_PORTS = 65_536
MAX_REPLY_BYTES = 128 * 1024 * 1024
MAX_UNSENT_BYTES = 16 * 1024 * 1024
# A table is parsed this many rows at a time. A client's request needs several passes of the event
# loop, and waits for one such step in each.
_ROWS_AT_ONCE = 32
# The type and the code of the error OFPBRC_IS_SLAVE.
_NOT_MASTER = 1, 10

# For each cookie, the entry to add and its hard timeout, or the place to delete it from.
Changes = Mapping[int, tuple[Entry, int] | Place]


@dataclass
class Reply:
    bodies: list[bytes] = field(default_factory=list)
    # What the switch refused, by cookie.
    errors: dict[int, SwitchError] = field(default_factory=dict)


@dataclass
class _Exchange:
    """Messages that are sent together. The switch answers the last with one of type `ends_with`."""

    ends_with: int
    # The result is None if the connection closes first.
    done: asyncio.Future[Reply | None]
    xids: list[int] = field(default_factory=list)
    cookies: dict[int, int] = field(default_factory=dict)
    reply: Reply = field(default_factory=Reply)
    size: int = 0
    # Whether a switch may refuse the request. The reply then has no bodies.
    optional: bool = False


class Pending:
    """A request that has been sent. It need not be awaited."""

    def __init__(self, connection: "Connection", done: asyncio.Future[Reply | None]) -> None:
        self._connection = connection
        self._done = done

    async def reply(self) -> Reply:
        if (reply := await self._done) is None:
            raise DeviceLost(self._connection.closed.result())
        return reply


class _Rows(NamedTuple):
    """The rows that a request will bring. Unlike a coroutine, it need not be awaited."""

    sent: Pending
    codec: Codec
    bits: int
    mask: int

    def __await__(self) -> Generator[object, None, list[Row]]:
        reply = yield from self.sent.reply().__await__()
        rows = (row for body in reply.bodies for row in self.codec.parse_rows(body))
        return [row for row in rows if row.cookie & self.mask == self.bits]


class Connection(asyncio.Protocol):
    """A peer's connection. It closes on a protocol error, or if a reply is `timeout` s overdue."""

    address: IPAddress
    # The codec is known once `identify` has returned.
    codec: Codec

    def __init__(self, timeout: float, on_open: Callable[["Connection"], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._timeout = timeout
        self._on_open = on_open
        self._framer = Framer()
        self._xid = 0
        self._exchanges: dict[int, _Exchange] = {}
        self._watchdog: asyncio.TimerHandle | None = None
        # The switch's ports by number. A port that has been removed maps to None.
        self.ports: dict[int, Port | None] = {}
        self.on_port_change: Callable[[], None] = lambda: None
        self.on_packet_in: Callable[[bytes], None] = lambda _: None
        # The result is the reason why the connection closed.
        self.closed: asyncio.Future[str] = self._loop.create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if (peer := transport.get_extra_info("peername")) is None:
            self.close("the peer left at once")
            return
        self.address = ipaddress.ip_address(peer[0].partition("%")[0])
        self._hello = self._begin(HELLO)
        self._next_xid(self._hello)
        self._send(self._hello, [hello(CODECS)])
        self._on_open(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(str(exc or "the peer closed the connection"))

    def data_received(self, data: bytes) -> None:
        try:
            for message in self._framer.feed(data):
                self._receive(message)
        except ProtocolError as error:
            self.close(str(error))

    def close(self, reason: str) -> None:
        if self.closed.done():
            return
        self.closed.set_result(reason)
        self._transport.abort()
        while self._exchanges:
            self._finish(next(iter(self._exchanges.values())), None)

    async def identify(self) -> int:
        """Wait for the peer's hello, and return its datapath id."""
        await Pending(self, self._hello.done).reply()
        reply = await self._ask(self.codec.features_request, FEATURES_REPLY).reply()
        return int(unpack("!Q", reply.bodies[0])[0])

    async def list_ports(self) -> None:
        """Ask the switch for its ports, and put them into `ports`."""
        reply = await self._ask(self.codec.ports_request, self.codec.ports_reply).reply()
        for port in (port for body in reply.bodies for port in self.codec.parse_ports(body)):
            # The switch announces every change, so what it has announced is at least as new.
            if port.number not in self.ports:
                self._note_port(port.number, port)

    def read(self, entry: Entry, mask: int = EVERY_BIT) -> Awaitable[list[Row]]:
        """Ask at once for the rows that agree with an entry in these bits of its cookie."""
        codec = self.codec
        sent = self._ask(lambda xid: codec.read_request(xid, entry, mask), codec.read_reply)
        return _Rows(sent, codec, entry.cookie & mask, mask)

    async def read_config(self) -> tuple[int, int] | None:
        """Return the switch's flags and packet-in length, or None if it does not tell them."""
        body = await self.try_asking(self.codec.config_request, CONFIG_REPLY)
        return None if body is None else unpack(TLV, body)

    async def try_asking(self, request: Callable[[int], bytes], reply_type: int) -> bytes | None:
        """Return the body of the switch's reply, or None if it answers with an error."""
        reply = await self._ask(request, reply_type, True).reply()
        return reply.bodies[0] if reply.bodies else None

    async def read_table(self, entries: int) -> AsyncIterator[list[Row]]:
        """Yield every row of a table of about this size, in steps that stall neither end."""
        codec = self.codec
        for request, bits, mask in codec.slices(entries):
            for body in (await self._ask(request, codec.read_reply).reply()).bodies:
                # Without this filter, a switch that ignores the mask would repeat every row.
                rows = (row for row in codec.parse_rows(body) if row.cookie & mask == bits)
                while some := list(islice(rows, _ROWS_AT_ONCE)):
                    yield some
                    await asyncio.sleep(0)

    def change(self, changes: Changes) -> Pending:
        """Send changes and a barrier."""
        codec, messages = self.codec, []
        exchange = self._begin(codec.barrier_reply)
        for cookie, change in changes.items():
            xid = self._next_xid(exchange)
            exchange.cookies[xid] = cookie
            if isinstance(change, Place):
                messages.append(codec.delete(xid, cookie, change))
            else:
                messages.append(codec.add(xid, *change))
        return self._send(exchange, [*messages, codec.barrier(self._next_xid(exchange))])

    async def read_groups(self) -> dict[int, GroupPorts | None]:
        codec = self.codec
        assert isinstance(codec, OpenFlow13)
        reply = await self._ask(codec.groups_request, codec.read_reply, True).reply()
        return dict(group for body in reply.bodies for group in codec.parse_groups(body))

    def change_groups(self, ports: Mapping[int, GroupPorts], existing: Container[int]) -> Pending:
        """In one write, and with a barrier. The reply's errors are by the groups' ids."""
        codec = self.codec
        assert isinstance(codec, OpenFlow13)
        exchange, messages = self._begin(codec.barrier_reply), []
        for group, port in ports.items():
            xid = self._next_xid(exchange)
            exchange.cookies[xid] = group
            messages.append(codec.set_group(xid, group, port, exists=group in existing))
        return self._send(exchange, [*messages, codec.barrier(self._next_xid(exchange))])

    def attempt(self, requests: Iterable[Callable[[int], bytes]]) -> Pending:
        """Send what the switch may not know, and a barrier. The reply's errors are by position."""
        exchange, messages = self._begin(self.codec.barrier_reply), []
        for position, request in enumerate(requests):
            exchange.cookies[xid := self._next_xid(exchange)] = position
            messages.append(request(xid))
        return self._send(exchange, [*messages, self.codec.barrier(self._next_xid(exchange))])

    def _ask(
        self, request: Callable[[int], bytes], ends_with: int, optional: bool = False
    ) -> Pending:
        exchange = self._begin(ends_with)
        exchange.optional = optional
        return self._send(exchange, [request(self._next_xid(exchange))])

    def _begin(self, ends_with: int) -> _Exchange:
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
                self._restart_watchdog()
            self._write(b"".join(messages))
        return Pending(self, exchange.done)

    def _write(self, data: bytes) -> None:
        # A failed transport reports its loss a moment later, and logs each write until then.
        if not self.closed.done() and not self._transport.is_closing():
            self._transport.write(data)
            if self._transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
                self.close("the peer does not read what it is sent")

    def _receive(self, message: Message) -> None:
        if self.closed.done():
            return
        if self._framer.version is None:
            if (version := agree(message, CODECS)) is None:
                raise ProtocolError(
                    "the peer offers neither OpenFlow 1.3 nor 1.0; enable 1.3 on it"
                )
            self._framer.version, self.codec = version, CODECS[version]()
            self._finish(self._hello, Reply())
        elif message.kind == ECHO_REQUEST:
            self._write(self.codec.echo_reply(message.xid, message.body))
        elif message.kind == PORT_STATUS:
            self._note_port(*self.codec.parse_port_status(message.body))
            self.on_port_change()
        elif message.kind == PACKET_IN:
            self.on_packet_in(message.body)
        elif exchange := self._exchanges.get(message.xid):
            self._answer(exchange, message)

    def _note_port(self, number: int, port: Port | None) -> None:
        if number not in self.ports and len(self.ports) >= MAX_PORTS:
            raise ProtocolError(f"the switch has named more than {MAX_PORTS} ports")
        self.ports[number] = port

    def _answer(self, exchange: _Exchange, message: Message) -> None:
        if message.kind == ERROR:
            if self.codec.modern and unpack(TLV, message.body) == _NOT_MASTER:
                raise ProtocolError("it has another controller as its master")
            error = self.codec.parse_error(message.body)
            if message.xid in exchange.cookies:
                exchange.reply.errors[exchange.cookies[message.xid]] = error
            elif exchange.optional:
                self._finish(exchange, Reply())
            else:
                raise ProtocolError(f"the switch refused a request that all must support: {error}")
        elif message.kind == exchange.ends_with and message.xid == exchange.xids[-1]:
            exchange.size += len(message.body)
            if exchange.size > MAX_REPLY_BYTES:
                raise ProtocolError(f"a reply is larger than {MAX_REPLY_BYTES} bytes")
            exchange.reply.bodies.append(message.body)
            if self.codec.has_more_parts(message.kind, message.body):
                self._restart_watchdog()
            else:
                self._finish(exchange, exchange.reply)

    def _finish(self, exchange: _Exchange, reply: Reply | None) -> None:
        for xid in exchange.xids:
            del self._exchanges[xid]
        if not exchange.done.cancelled():
            exchange.done.set_result(reply)
        self._restart_watchdog()

    def _restart_watchdog(self) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()
            self._watchdog = None
        if self._exchanges:
            self._watchdog = self._loop.call_later(self._timeout, self._time_out)

    def _time_out(self) -> None:
        self.close(f"no reply for {self._timeout:g} s")
