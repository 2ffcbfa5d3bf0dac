"""The controller's listening sockets. A reload keeps them open, and changes their certificates."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable, Mapping

from spillway.config.listening import Endpoint
from spillway.config.load import ConfigConflict
from spillway.model.units import Listen
from spillway.util.rate_limit import RateLimitedLog
from spillway.util.tasks import Tasks

log = logging.getLogger(__name__)

MAX_HANDSHAKES = 128
HANDSHAKE_TIMEOUT = 10.0
_BACKLOG = 1024


class Listeners:
    def __init__(self, protocols: Mapping[str, Callable[[], asyncio.BaseProtocol]]) -> None:
        """`protocols` makes what serves a connection, by the config's name for its listener."""
        self._protocols = protocols
        self._loop = asyncio.get_running_loop()
        self._endpoints: Mapping[str, Endpoint] = {}
        self._sockets: dict[Listen, socket.socket] = {}
        # Each listener's TLS handshakes that are under way, oldest first.
        self._handshakes: dict[str, dict[asyncio.Task[object], None]] = {n: {} for n in protocols}
        self._log = RateLimitedLog(log)
        self._tasks = Tasks()

    def open(self, endpoints: Mapping[str, Endpoint]) -> None:
        """Listen on just these, or raise `ConfigConflict` and go on as before."""
        try:
            self._bind(endpoints)
        except ConfigConflict:
            self._bind(self._endpoints)
            raise
        for name, old in self._endpoints.items():
            if name not in endpoints or endpoints[name].terms != old.terms:
                for handshake in self._handshakes[name]:
                    handshake.cancel()
        self._endpoints = endpoints

    async def close(self) -> None:
        self.open({})
        await self._tasks.cancel()

    def _bind(self, endpoints: Mapping[str, Endpoint]) -> None:
        # Closing comes first, since a wider address conflicts with a narrower one on its port.
        for address in self._sockets.keys() - {each.address for each in endpoints.values()}:
            self._loop.remove_reader(self._sockets[address])
            self._sockets.pop(address).close()
        for name, endpoint in endpoints.items():
            if (address := endpoint.address) not in self._sockets:
                self._sockets[address] = _listen(name, address)
            self._loop.add_reader(self._sockets[address], self._accept, name)

    def _accept(self, name: str) -> None:
        """Accept one peer in each pass of the loop, or a flood would push out unheard peers."""
        endpoint = self._endpoints[name]
        listening = self._sockets[endpoint.address]
        try:
            peer, source = listening.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            # The process is probably out of descriptors. The socket stays readable, so pause.
            log.error("%s.listen: cannot accept a connection: %s", name, error.strerror)
            self._loop.remove_reader(listening)
            self._loop.call_later(1.0, lambda: self._bind(self._endpoints))
            return
        self._tasks.start(self._admit(name, endpoint, peer, source[0]))

    async def _admit(self, name: str, endpoint: Endpoint, peer: socket.socket, source: str) -> None:
        handshakes, this = self._handshakes[name], asyncio.current_task()
        assert this is not None
        if name not in self._endpoints or self._endpoints[name].terms != endpoint.terms:
            peer.close()
            return
        if len(handshakes) >= MAX_HANDSHAKES:
            # The oldest goes, so that silent peers cannot keep a real one out.
            oldest = next(iter(handshakes))
            del handshakes[oldest]
            oldest.cancel()
        handshakes[this] = None
        try:
            await self._loop.connect_accepted_socket(
                self._protocols[name],
                peer,
                ssl=endpoint.context,
                ssl_handshake_timeout=HANDSHAKE_TIMEOUT if endpoint.context else None,
            )
        except OSError as error:
            self._log.warning("%s.tls: no handshake with %s: %s", name, source, _describe(error))
        finally:
            handshakes.pop(this, None)


def _listen(name: str, address: Listen) -> socket.socket:
    family = socket.AF_INET6 if address.host.version == 6 else socket.AF_INET
    try:
        made = socket.create_server(
            (str(address.host), address.port), family=family, backlog=_BACKLOG
        )
    except OSError as error:
        why = str(error.strerror).partition(" (while")[0]
        raise ConfigConflict(f"{name}.listen: cannot listen on {address}: {why}") from None
    made.setblocking(False)
    # Accepted sockets inherit this option.
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return made


def _describe(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is refused: {error.verify_message}"
    if isinstance(error, ssl.SSLError) and error.reason:
        return error.reason.lower().replace("_", " ")
    return str(error) or "it hung up, perhaps because it does not trust our certificate"
