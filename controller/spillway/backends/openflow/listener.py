"""Accept OpenFlow peers, and let in only the configured switches."""

import asyncio
import hashlib
import logging
from collections.abc import Collection, Iterable
from contextlib import AsyncExitStack, suppress

from spillway.backends.openflow.connection import Connection, Disconnected
from spillway.backends.openflow.switch import Follower, Switch
from spillway.backends.openflow.wire import ECHO_REQUEST, Message, ProtocolError
from spillway.config.load import Site
from spillway.util.locks import KeyedLock
from spillway.util.rate_limit import RateLimitedLog
from spillway.util.tasks import Tasks

log = logging.getLogger(__name__)

MAX_STRANGERS = 128
# Until a peer is let in. A switch may well report packets by then, but has no need to ping.
MAX_STRANGERS_MESSAGES = 1000
MAX_STRANGERS_ECHOES = 16
# A peer that has waited this long for a switch to be free must connect and be judged again.
_PATIENCE = 2.0


class _Peer(Connection):
    # The SHA-256 digest of its certificate, if it has shown one.
    fingerprint = b""
    let_in = False
    _messages = _echoes = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        if tls := transport.get_extra_info("ssl_object"):
            self.fingerprint = hashlib.sha256(tls.getpeercert(binary_form=True)).digest()
        super().connection_made(transport)

    def _receive(self, message: Message) -> None:
        if not self.let_in:
            self._messages += 1
            self._echoes += message.kind == ECHO_REQUEST
            if self._messages > MAX_STRANGERS_MESSAGES or self._echoes > MAX_STRANGERS_ECHOES:
                raise ProtocolError("it sends too much before it is known as a switch")
        super()._receive(message)


class Listener:
    def __init__(self, site: Site, switches: Iterable[Switch], follower: Follower) -> None:
        self._site = site
        self._switches = {switch.config.dpid: switch for switch in switches}
        self._turns = KeyedLock()
        self._follower = follower
        # Peers that have not been let in yet, oldest first.
        self._strangers: dict[Connection, None] = {}
        # Those that have, each with its datapath id and the task that serves it.
        self._served: dict[_Peer, tuple[int, asyncio.Task[object]]] = {}
        self._log = RateLimitedLog(log)
        self._tasks = Tasks()

    def protocol(self) -> asyncio.Protocol:
        return _Peer(self._site.config.openflow.timeout, self._opened)

    async def stop(self) -> None:
        await self._tasks.cancel()

    def hand_over(self, site: Site, switches: Iterable[Switch]) -> None:
        """After a reload, a connection goes on if the new config would have let it in."""
        same = _terms(site) == _terms(self._site)
        for switch in self._switches.values():
            switch.detach()
        self._site, self._switches = site, {switch.config.dpid: switch for switch in switches}
        served, self._served = self._served, {}
        for peer, (dpid, task) in served.items():
            peer.on_port_change = lambda: None
            task.cancel()
            if same:
                self._tasks.start(self._serve(peer, dpid))
        for connection in () if same else (*served, *self._strangers):
            connection.close("a reload has changed how switches connect")

    async def reconciled(self, names: Collection[str]) -> None:
        """Wait until these switches are ready, if the config still has them."""
        for switch in self._switches.values():
            while switch.name in names and not switch.ready:  # noqa: ASYNC110
                await asyncio.sleep(0.002)

    def _opened(self, connection: Connection) -> None:
        assert isinstance(connection, _Peer)
        if len(self._strangers) >= MAX_STRANGERS:
            # The oldest goes, so that silent peers cannot keep a real switch out.
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.close("too many peers are waiting to be identified")
        self._strangers[connection] = None
        self._tasks.start(self._serve(connection))

    async def _serve(self, peer: _Peer, dpid: int | None = None) -> None:
        this, handed_over = asyncio.current_task(), False
        assert this is not None
        try:
            patience = None
            if dpid is None:
                patience = _PATIENCE
                dpid = await peer.identify()
                await self._check_vacant(self._switch_for(peer, dpid), peer)
            async with AsyncExitStack() as turn:
                try:
                    async with asyncio.timeout(patience):
                        await turn.enter_async_context(self._turns.take(dpid))
                except TimeoutError:
                    raise Disconnected("another peer with its datapath id came first") from None
                # A reload may have come meanwhile.
                switch = self._switch_for(peer, dpid)
                self._strangers.pop(peer, None)
                peer.let_in = True
                self._served[peer] = dpid, this
                try:
                    interval = self._site.config.openflow.poll_interval
                    await switch.serve(peer, interval, self._follower)
                finally:
                    handed_over = self._served.pop(peer, None) is None
        except (Disconnected, ProtocolError) as error:
            self._log.warning("dropped OpenFlow peer %s: %s", peer.address, error)
        finally:
            self._strangers.pop(peer, None)
            if not handed_over:
                peer.close("the controller closed the connection")

    def _switch_for(self, peer: _Peer, dpid: int) -> Switch:
        if (switch := self._switches.get(dpid)) is None:
            raise Disconnected(f"no switch in the config has datapath id {dpid:016x}")
        if switch.config.address not in (None, peer.address):
            raise Disconnected(f"switch {switch.name} must connect from {switch.config.address}")
        if (bound := switch.config.certificate_sha256) and peer.fingerprint not in bound:
            raise Disconnected(
                f"its certificate, {peer.fingerprint.hex()}, is not in "
                f"switches.{switch.name}.certificate_sha256"
            )
        if (dialect := peer.dialect).highest_port < switch.highest_port:
            raise Disconnected(f"OpenFlow {dialect.name} cannot name port {switch.highest_port}")
        if switch.config.table and not dialect.modern:
            raise Disconnected(f"OpenFlow {dialect.name} cannot name table {switch.config.table}")
        return switch

    async def _check_vacant(self, switch: Switch, peer: _Peer) -> None:
        if switch.ownership.stranger:
            await peer.list_ports()
            if switch.connection is not None and switch.ownership.recognises(peer):
                switch.connection.close("the switch that it stood in for is back")
                return
        if switch.connection is not None:
            # Either the switch has rebooted and its old connection is dead, or this peer is
            # not the switch. Asking the old connection tells which.
            with suppress(Disconnected):
                await switch.connection.change({}).reply()
                switch.ownership.note_twin(peer.address)
                raise ProtocolError(f"switch {switch.name} is already connected")


def _terms(site: Site) -> tuple[object, ...]:
    return site.endpoints["openflow"].terms, site.config.openflow.timeout
