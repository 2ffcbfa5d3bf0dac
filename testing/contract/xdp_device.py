"""A sensor with a real agent and a real XDP filter, as the device of the XDP back end."""

import asyncio
import itertools
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from types import SimpleNamespace

from aiohttp import web

from contract.device import Device
from spillway.api import sensor
from spillway.api.messages import DEFAULT_PORT
from spillway.backends.xdp.backend import XdpBackend
from spillway.config.load import load
from spillway_lab.frames import ACK, frame_of
from spillway_sensor.table import Table
from support import sites
from support.sensors import capture, start_agent
from support.waiting import eventually

_SYN = 0x02
_SENSOR, _OTHER = sites.SENSORS
_TOML = sites.SENSOR_ONLY[: sites.SENSOR_ONLY.index(f"[clients.{_OTHER}]")]


class XdpDevice(Device):
    """The back end has no listener of its own, so this serves the agent's route in its place."""

    def __init__(self, site, interface):
        super().__init__()
        self._site, self._interface = site, interface
        self.domain = site.config.domains["campus"]
        self._streams, self._open = [], asyncio.Event()

    async def serve_agent(self, request):
        await self._open.wait()
        await (socket := web.WebSocketResponse()).prepare(request)
        outbox = asyncio.Queue()

        async def write():
            with suppress(ConnectionError):
                while True:
                    await socket.send_str((await outbox.get()).model_dump_json())

        transport, writer = request.transport, asyncio.create_task(write())
        stream = SimpleNamespace(send=outbox.put_nowait, abort=lambda why: transport.abort())
        self._streams.append(stream)
        ops = (sensor.OP.validate_json(frame.data) async for frame in socket)
        try:
            await self.backend.serve(_SENSOR, stream, ops)
        finally:
            writer.cancel()
        return socket

    async def start_backend(self):
        self.backend = XdpBackend()
        self.backend.configure(self._site)
        self.enforcer, self.steering = self.backend.attach("campus", self)

    async def stop_backend(self):
        await self.disconnect()
        await self.backend.stop()

    async def connect(self):
        self._open.set()
        await self.next_reading()

    async def disconnect(self):
        self._open.clear()
        while self._streams:
            self._streams.pop().abort("the test has cut its cable")
        await eventually(lambda: self.backend.status("campus")[0].state == "disconnected")

    def wipe(self):
        with self._interface.maps() as maps:
            Table(maps).clear()

    def limit_to_present_size(self):
        # Nothing reads deadlines that have no counts, so reconciliation leaves these.
        with self._interface.maps() as maps, suppress(OSError):
            for number in itertools.count():
                maps["deadlines"].put(number.to_bytes(sensor.ENTRY.size), bytes(8))

    async def path_of(self, flow, *, opens=False):
        frame = frame_of(flow, flags=_SYN if opens else ACK)
        return "default" if self._interface.passes(frame) else "whitelist"

    def send(self, flow, size):
        self._interface.send(frame_of(flow, size))


@asynccontextmanager
async def xdp_device(folder):
    async with AsyncExitStack() as stack:
        interface = stack.enter_context(capture("capture"))
        device = XdpDevice(load(sites.write_site(folder, _TOML)), interface)
        app = web.Application()
        app.router.add_get("/api/v1/sensor", device.serve_agent)
        await (runner := web.AppRunner(app, shutdown_timeout=0.1)).setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", DEFAULT_PORT).start()
        await device.start_backend()
        stack.push_async_callback(device.stop_backend)
        stack.callback(start_agent(folder, _SENSOR, interface.name).stop)
        await device.connect()
        yield device
