"""The XDP back end: an enforcer and a steering for each sensor-only domain."""

from collections.abc import AsyncIterable

from spillway.api import sensor
from spillway.api.status import FilterStatus
from spillway.backends.xdp.connection import Connection
from spillway.backends.xdp.enforcer import XdpEnforcer
from spillway.backends.xdp.steering import XdpSteering
from spillway.config.load import Site
from spillway.interfaces.backend import AgentStream, DeviceListener
from spillway.util.tasks import Tasks


class XdpBackend:
    """A `FilterBackend`. Its interface describes the methods."""

    def __init__(self) -> None:
        self._domains: dict[str, tuple[XdpEnforcer, XdpSteering]] = {}
        self._tasks = Tasks()

    def configure(self, site: Site) -> None:
        self._config = config = site.config
        for name in self._domains.keys() - config.domains.keys():
            for each in self._domains.pop(name)[0].filters.values():
                each.disconnect("its domain is gone")

    def attach(self, domain: str, listener: DeviceListener) -> tuple[XdpEnforcer, XdpSteering]:
        if domain not in self._domains:
            self._domains[domain] = (enforcer := XdpEnforcer(listener)), XdpSteering(enforcer)
        config = self._config
        self._domains[domain][0].configure(config.domains[domain], config.sensors_of(domain))
        return self._domains[domain]

    async def serve(self, name: str, stream: AgentStream, ops: AsyncIterable[sensor.Op]) -> None:
        [found] = (e.filters[name] for e, _ in self._domains.values() if name in e.filters)
        connection = Connection(stream)
        polling = self._tasks.start(found.serve(connection))
        # An agent that is no longer read must not look connected.
        polling.add_done_callback(lambda _: connection.close("its filter is no longer read"))
        try:
            async for op in ops:
                connection.receive(op)
        finally:
            connection.close("its stream has ended")
            polling.cancel()

    def status(self, domain: str) -> list[FilterStatus]:
        filters = self._domains[domain][0].filters if domain in self._domains else {}
        return [each.status() for each in filters.values()]

    async def stop(self) -> None:
        await self._tasks.cancel()
