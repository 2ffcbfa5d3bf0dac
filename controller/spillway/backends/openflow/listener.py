"""Accept OpenFlow peers, and let in only the configured switches."""

import asyncio
import hashlib
import logging
from collections.abc import Mapping
from contextlib import suppress

from spillway.backends.openflow.codec import ECHO_REQUEST, Message, ProtocolError
from spillway.backends.openflow.connection import Connection
from spillway.backends.openflow.switch import Switch
from spillway.config.load import Site
from spillway.interfaces.steering import DeviceLost
from spillway.util.locks import KeyedLock
from spillway.util.rate_limit import RateLimitedLog
from spillway.util.tasks import Tasks

log = logging.getLogger(__name__)

MAX_STRANGERS = 128
# These limit a peer until it is let in. A switch may report packets by then, but need not ping.
MAX_STRANGERS_MESSAGES = 1000
MAX_STRANGERS_ECHOES = 16
# A peer that has waited this long for a switch to be free must connect and be judged again.
_VACANCY_WAIT = 2.0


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
    def __init__(self, site: Site) -> None:
        self._site = site
        self._switches: Mapping[int, Switch] = {}
        self._locks = KeyedLock()
        # The peers that have not been let in yet, oldest first.
        self._strangers: dict[Connection, None] = {}
        # The peers that have, each with its datapath id.
        self._served: dict[_Peer, int] = {}
        self._log = RateLimitedLog(log)
        self._tasks = Tasks()

    def protocol(self) -> asyncio.Protocol:
        return _Peer(self._site.config.openflow.timeout, self._opened)

    async def stop(self) -> None:
        await self._tasks.cancel()

    def configure(self, site: Site, switches: Mapping[int, Switch]) -> None:
        """Take up a config, and close the connections that it would not have let in."""
        if _connection_settings(site) != _connection_settings(self._site):
            for connection in (*self._served, *self._strangers):
                connection.close("a reload has changed how switches connect")
        self._site, self._switches = site, switches
        for peer, dpid in self._served.items():
            try:
                self._switch_for(peer, dpid)
            except DeviceLost as error:
                peer.close(str(error))

    def _opened(self, connection: Connection) -> None:
        assert isinstance(connection, _Peer)
        if len(self._strangers) >= MAX_STRANGERS:
            # The oldest goes, so that silent peers cannot keep a real switch out.
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.close("too many peers are waiting to be identified")
        self._strangers[connection] = None
        self._tasks.start(self._serve(connection))

    async def _serve(self, peer: _Peer) -> None:
        try:
            dpid = await peer.identify()
            await self._check_vacant(self._switch_for(peer, dpid), peer)
            async with asyncio.timeout(_VACANCY_WAIT) as waiting, self._locks.take(dpid):
                waiting.reschedule(None)
                # A reload may have come meanwhile.
                switch = self._switch_for(peer, dpid)
                self._strangers.pop(peer, None)
                peer.let_in = True
                self._served[peer] = dpid
                await switch.serve(peer)
        except (DeviceLost, ProtocolError, TimeoutError) as error:
            why = str(error) or "another peer with its datapath id came first"
            self._log.warning("dropped OpenFlow peer %s: %s", peer.address, why)
        finally:
            self._strangers.pop(peer, None)
            self._served.pop(peer, None)
            peer.close("the controller closed the connection")

    def _switch_for(self, peer: _Peer, dpid: int) -> Switch:
        if (switch := self._switches.get(dpid)) is None:
            raise DeviceLost(f"no switch in the config has datapath id {dpid:016x}")
        if switch.config.address not in (None, peer.address):
            raise DeviceLost(f"switch {switch.name} must connect from {switch.config.address}")
        if (bound := switch.config.certificate_sha256) and peer.fingerprint not in bound:
            raise DeviceLost(
                f"its certificate, {peer.fingerprint.hex()}, is not in "
                f"switches.{switch.name}.certificate_sha256"
            )
        codec, highest_port = peer.codec, max(switch.ownership.ports, default=0)
        if codec.highest_port < highest_port:
            raise DeviceLost(f"OpenFlow {codec.name} cannot name port {highest_port}")
        if switch.config.table and not codec.modern:
            raise DeviceLost(f"OpenFlow {codec.name} cannot name table {switch.config.table}")
        if not codec.modern and any(domain.names_vlans for domain in switch.domains):
            raise DeviceLost(
                "a config that names VLANs needs OpenFlow 1.3; enable it on the switch"
            )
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
            with suppress(DeviceLost):
                await switch.connection.change({}).reply()
                switch.ownership.note_duplicate(peer.address)
                raise ProtocolError(f"switch {switch.name} is already connected")


def _connection_settings(site: Site) -> tuple[object, ...]:
    endpoint = site.endpoints.get("openflow")
    return endpoint and endpoint.terms, site.config.openflow.timeout
