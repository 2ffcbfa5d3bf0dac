"""Accept OpenFlow peers, and let in only the configured switches."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress

from spillway.config.schema import OpenFlowConfig
from spillway.openflow.connection import Connection, Disconnected
from spillway.openflow.switch import Follower, Switch
from spillway.openflow.wire import Garbled
from spillway.tasks import Tasks

log = logging.getLogger(__name__)

MAX_STRANGERS = 128


class Listener:
    def __init__(
        self, config: OpenFlowConfig, switches: Iterable[Switch], follower: Follower
    ) -> None:
        self._config = config
        self._switches = {switch.config.dpid: switch for switch in switches}
        self._turns = {dpid: asyncio.Lock() for dpid in self._switches}
        self._follower = follower
        # Peers that have not been let in yet, oldest first.
        self._strangers: dict[Connection, None] = {}
        self._tasks = Tasks()

    async def start(self) -> None:
        host, port = self._config.listen
        self._server = await asyncio.get_running_loop().create_server(
            lambda: Connection(self._config.timeout, self._opened), str(host), port
        )

    async def stop(self) -> None:
        self._server.close()
        await self._tasks.cancel()

    def _opened(self, connection: Connection) -> None:
        if len(self._strangers) >= MAX_STRANGERS:
            # The oldest goes, so that silent peers cannot keep a real switch out.
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.close("too many peers are waiting to be identified")
        self._strangers[connection] = None
        self._tasks.start(self._serve(connection))

    async def _serve(self, connection: Connection) -> None:
        try:
            switch = await self._identify(connection)
            async with self._turns[switch.config.dpid]:
                self._strangers.pop(connection, None)
                await switch.serve(connection, self._config.poll_interval, self._follower)
        except (Disconnected, Garbled) as error:
            log.warning("dropped OpenFlow peer %s: %s", connection.address, error)
        finally:
            self._strangers.pop(connection, None)
            connection.close("the controller closed the connection")

    async def _identify(self, connection: Connection) -> Switch:
        dpid = await connection.identify()
        if (switch := self._switches.get(dpid)) is None:
            raise Disconnected(f"no switch in the config has datapath id {dpid:016x}")
        if switch.config.address not in (None, connection.address):
            raise Disconnected(f"switch {switch.name} must connect from {switch.config.address}")
        if (dialect := connection.dialect).highest_port < switch.highest_port:
            raise Disconnected(f"OpenFlow {dialect.name} cannot name port {switch.highest_port}")
        if switch.connection is not None:
            # Either the switch has rebooted and its old connection is dead, or this peer is
            # not the switch. Asking the old connection tells which.
            with suppress(Disconnected):
                await switch.connection.change({}).reply()
                raise Garbled(f"switch {switch.name} is already connected")
        return switch
