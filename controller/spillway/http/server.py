"""The HTTP server: its limits on connections and slow peers, and the throttle for floods."""

import asyncio
import logging
import math
from collections import Counter, defaultdict
from time import monotonic, thread_time
from typing import Any, Self, cast

from aiohttp import web
from aiohttp.http import RawRequestMessage

from spillway.api.messages import Code, Refused
from spillway.api.values import printable
from spillway.util.rate_limit import RateLimitedLog

log = logging.getLogger(__name__)

MAX_ANONYMOUS = 128
MAX_PER_CLIENT = 256
# The time allowed for a request's headers, idleness included, until a token has been shown.
ANONYMOUS_TIMEOUT = 10.0
# The same from then on. It is longer than clients keep an idle connection, so that the
# controller does not close one just as it is used again.
IDLE_TIMEOUT = 75.0
# The time for which a peer may take nothing of what it is sent.
WRITE_TIMEOUT = 30.0
# The share of the processor that one throttle's charges may take.
CPU_SHARE = 0.2
# The least charge for a read, a ping or a refusal. It limits them to 400 a second, so that a flood
# does not keep a core busy that the switch or Zeek may need.
MIN_CHARGE = 0.0005
# The greatest charge. The time measured for a call that waits includes other clients' work.
MAX_CHARGE = 0.2
# aiohttp parses whatever is read before any handler runs, so a read must be small.
_READ_BYTES = 8192


class Throttle:
    """Admits one caller in each pass of the event loop, and none while its charges are too high.

    It refuses nothing: a client that asks for more waits, and no other client does.
    """

    def __init__(self, burst: float) -> None:
        """An idle throttle saves up its share of the processor for `burst` seconds."""
        self._burst = burst
        self._free_at = -math.inf
        self._queue = asyncio.Lock()

    def charge(self, seconds: float = MIN_CHARGE) -> None:
        since = max(self._free_at, monotonic() - self._burst)
        self._free_at = since + min(seconds, MAX_CHARGE) / CPU_SHARE

    async def wait(self) -> None:
        await self._queue.acquire()
        try:
            if (delay := self._free_at - monotonic()) > 0:
                await asyncio.sleep(delay)
        finally:
            asyncio.get_running_loop().call_soon(self._queue.release)


class Connection(web.RequestHandler, asyncio.BufferedProtocol):
    """One HTTP connection. Every wait for its peer has a timeout."""

    def __init__(self, owner: "Server", server: web.Server) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            read_bufsize=_READ_BYTES,
            lingering_time=2.0,
        )
        self.owner = owner
        self.address = ""
        # The client among whose connections this one counts. None until it shows a token.
        self.client: str | None = None
        # The task that answers the present request.
        self.call: asyncio.Task[object] | None = None
        # The throttle that is charged for parsing the present request's body or frames.
        self.throttle: Throttle | None = None
        self.last_read = monotonic()
        self.has_shown_token = False
        self._is_lost = self._discards_input = False
        self._buffer = bytearray(_READ_BYTES)
        self._next_read: asyncio.Task[None] | None = None
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # aiohttp forgets its transport once it has begun to close it, which a peer can draw out.
        self._socket = cast(asyncio.Transport, transport)
        super().connection_made(transport)
        self.address = str((self.peername or "?")[0])
        self.owner.admit(self)
        self._expect_request()

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._is_lost = True
        for pending in (self._next_read, *self._timers.values()):
            if pending is not None:
                pending.cancel()
        if self.call is None:
            self.owner.release(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return memoryview(self._buffer)

    def buffer_updated(self, nbytes: int) -> None:
        self.last_read = monotonic()
        if self._discards_input:
            return
        began = thread_time()
        self.data_received(bytes(self._buffer[:nbytes]))
        # Some input, such as empty fragments, never reaches a handler that could slow it down.
        # A full buffer shows that more of it is waiting.
        if nbytes == _READ_BYTES and self.throttle is not None:
            self.throttle.charge(thread_time() - began)
            if not self._socket.is_closing() and self._socket.is_reading():
                self._socket.pause_reading()
                self._next_read = asyncio.create_task(self._read_in_turn(self.throttle))

    async def _read_in_turn(self, throttle: Throttle) -> None:
        await throttle.wait()
        if not self._socket.is_closing():
            self._socket.resume_reading()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_timer("write", WRITE_TIMEOUT)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_timer("write")

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if status >= 500:
            return super().handle_error(request, status, exc, message)
        # The rest of aiohttp's message repeats the input, which may contain a token.
        fault = printable((message or "").partition("\n")[0].partition(":")[0][:100])
        self.owner.log.warning("refused what %s sent, as it is not HTTP: %s", request.remote, fault)
        return _refuse_and_close(f"this is not well-formed HTTP: {fault}", status)

    def abort(self) -> None:
        """Close the connection at once. The call of a known client is finished all the same."""
        self._socket.abort()
        if self.call is not None and not self.has_shown_token:
            self.call.cancel()

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        self.call = asyncio.current_task()
        self._stop_timer("idle")
        try:
            if (request.headers.get("Expect") or "100-continue").lower() == "100-continue":
                response = await self.owner.handle(request)
            else:
                response = _refuse_and_close("Expect: only 100-continue is known", 417)
            # aiohttp goes on reading a WebSocket after its call, until it is closed.
            if not isinstance(response, web.WebSocketResponse):
                self.throttle = None
            if not request.content.is_eof():
                # The rest of the body must be read, or the peer might miss the answer.
                self._discards_input = True
                response.force_close()
            return response
        finally:
            self.call = None
            self._expect_request()

    def _expect_request(self) -> None:
        if self._is_lost:
            self.owner.release(self)
        else:
            self._start_timer("idle", IDLE_TIMEOUT if self.has_shown_token else ANONYMOUS_TIMEOUT)

    def _start_timer(self, name: str, timeout: float) -> None:
        self._timers[name] = asyncio.get_running_loop().call_later(timeout, self._socket.abort)

    def _stop_timer(self, name: str) -> None:
        if timer := self._timers.pop(name, None):
            timer.cancel()


class Server:
    """Serves an application, so that no client's connections can crowd out another's."""

    def __init__(self, app: web.Application) -> None:
        self.log = RateLimitedLog(log)
        self._runner = web.AppRunner(app, shutdown_timeout=2.0)
        # Each client's connections, in the order of their last use. None has the anonymous ones.
        self._connections: dict[str | None, dict[Connection, None]] = defaultdict(dict)

    async def __aenter__(self) -> Self:
        await self._runner.setup()
        assert self._runner.server is not None
        self._server = server = self._runner.server
        self.handle, self._make_request = server.request_handler, server.request_factory
        server.request_handler = lambda request: cast(Connection, request.protocol).answer(request)
        server.request_factory = self._request_for
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    def protocol(self) -> Connection:
        """Make the protocol for a socket that a listener has accepted."""
        return Connection(self, self._server)

    def close_connections(self) -> None:
        for connection in self._server.connections:
            if connection.transport is not None:
                connection.transport.abort()

    def admit(self, connection: Connection) -> None:
        """Count a new connection as anonymous.

        If there are too many, the oldest from the address with most is closed, so that silent
        peers cannot keep others out.
        """
        if len(anonymous := self._connections[None]) >= MAX_ANONYMOUS:
            [(address, _)] = Counter(each.address for each in anonymous).most_common(1)
            self.log.warning("%s has too many connections that show no token", address)
            self._evict(next(each for each in anonymous if each.address == address))
        anonymous[connection] = None

    def assign(self, connection: Connection, client: str) -> bool:
        """Count a connection as this client's. Return False if all of the client's are in use."""
        connection.has_shown_token = True
        its = self._connections[client]
        if connection not in its and len(its) >= MAX_PER_CLIENT:
            if (idle := next((each for each in its if each.call is None), None)) is None:
                return False
            self._evict(idle)
        self.release(connection)
        its[connection], connection.client = None, client
        return True

    def release(self, connection: Connection) -> None:
        self._connections[connection.client].pop(connection, None)

    def _evict(self, connection: Connection) -> None:
        self.release(connection)
        connection.abort()

    def _request_for(self, message: RawRequestMessage, *rest: Any) -> web.BaseRequest:
        try:
            return self._make_request(message, *rest)
        except ValueError:
            # aiohttp's parser accepts a URL with an impossible host or port. No route matches it.
            nowhere = message.url.with_path("/*").relative()
            # The message is a named tuple, for which `_replace` is public.
            return self._make_request(message._replace(url=nowhere), *rest)


def _refuse_and_close(reason: str, status: int) -> web.Response:
    refused = Refused(code=Code.INVALID, reason=reason)
    response = web.json_response(text=refused.model_dump_json(), status=status)
    response.force_close()
    return response
