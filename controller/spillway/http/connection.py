"""One HTTP connection, with an end to every wait, and a plain refusal for what is not HTTP."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol, cast

from aiohttp import web

from spillway.api.messages import Code, Refused
from spillway.api.values import printable
from spillway.http.context import respond
from spillway.http.intake import Intake, Valve
from spillway.util.rate_limit import RateLimitedLog

# For the headers of a request, until a token has been shown; and from then on. The second is
# longer than clients keep an idle connection, so that none is closed as it is used again.
STRANGER_TIMEOUT = 10.0
IDLE_TIMEOUT = 75.0
# For a peer that has stopped taking what it is sent.
WRITE_TIMEOUT = 30.0
# What is parsed in one turn.
_READ_BYTES = 8192

Application = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class Register(Protocol):
    """Counts a connection until it is closed and its last call is done."""

    def admit(self, connection: "Connection") -> None: ...

    def claim(self, connection: "Connection", client: str) -> bool: ...

    def release(self, connection: "Connection") -> None: ...


class Connection(web.RequestHandler, asyncio.BufferedProtocol):
    def __init__(self, server: web.Server, register: Register, log: RateLimitedLog) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            read_bufsize=_READ_BYTES,
            lingering_time=2.0,
        )
        self.address = ""
        # Whose connections it is counted among.
        self.client: str | None = None
        # Where what arrives during a call waits to be parsed.
        self.intake: Intake | None = None
        self._unparsed = b""
        self._register = register
        self._known = self._lost = False
        self._call: asyncio.Task[object] | None = None
        self._log = log
        self._buffer = bytearray(_READ_BYTES)
        self._deaf = False
        self._idle: asyncio.TimerHandle | None = None
        self._stalled: asyncio.TimerHandle | None = None

    @property
    def busy(self) -> bool:
        return self._call is not None

    def claim(self, client: str) -> bool:
        """Count it as this client's, and say whether the client has room for it."""
        self._known = True
        return self._register.claim(self, client)

    def drop(self) -> None:
        """What a client has asked for is finished all the same."""
        self._wire.abort()
        if self._call is not None and not self._known:
            self._call.cancel()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # aiohttp forgets its own once it has begun to close it, which a peer can draw out.
        self._wire = cast(asyncio.Transport, transport)
        self._valve = Valve(self._wire)
        super().connection_made(cast(asyncio.Transport, self._valve))
        self.address = str((self.peername or "?")[0])
        self._register.admit(self)
        self._await_request()

    def connection_lost(self, exc: BaseException | None) -> None:
        # It may be a revoke.
        self._parse()
        super().connection_lost(exc)
        _cancel(self._idle)
        _cancel(self._stalled)
        self._lost = True
        if not self.busy:
            self._await_request()

    def get_buffer(self, sizehint: int) -> memoryview:
        return memoryview(self._buffer)

    def buffer_updated(self, nbytes: int) -> None:
        if self._deaf:
            return
        is_waiting = bool(self._unparsed)
        self._unparsed += self._buffer[:nbytes]
        if is_waiting:
            return
        if self.intake is None:
            self._parse()
        elif not self.intake.offer(self._parse):
            self._valve.hold(True)

    def _parse(self) -> None:
        data, self._unparsed = self._unparsed, b""
        try:
            if data and not self._deaf:
                self.data_received(data)
        finally:
            self._valve.hold(False)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stalled = self._loop.call_later(WRITE_TIMEOUT, self._wire.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._stalled)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if status >= 500:
            return super().handle_error(request, status, exc, message)
        # The rest of aiohttp's message repeats the input, which may hold a token.
        fault = printable((message or "").partition("\n")[0].partition(":")[0][:100])
        self._log.warning("refused what %s sent, as it is not HTTP: %s", request.remote, fault)
        return _last_word(f"this is not well-formed HTTP: {fault}", status)

    async def answer(self, request: web.BaseRequest, app: Application) -> web.StreamResponse:
        self._call = asyncio.current_task()
        _cancel(self._idle)
        try:
            if (request.headers.get("Expect") or "100-continue").lower() == "100-continue":
                response = await app(request)
            else:
                response = _last_word("Expect: only 100-continue is known", 417)
            # A WebSocket is still read after its call, until it is closed.
            if not isinstance(response, web.WebSocketResponse):
                self.intake = None
            if not request.content.is_eof():
                # The rest of the body is taken, or the peer might miss the answer; not parsed.
                self._deaf = True
                response.force_close()
            return response
        finally:
            self._call = None
            self._await_request()

    def _await_request(self) -> None:
        if self._lost:
            self._register.release(self)
        else:
            timeout = IDLE_TIMEOUT if self._known else STRANGER_TIMEOUT
            self._idle = self._loop.call_later(timeout, self._wire.abort)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()


def _last_word(reason: str, status: int) -> web.Response:
    response = respond(Refused(code=Code.INVALID, reason=reason), status)
    response.force_close()
    return response
