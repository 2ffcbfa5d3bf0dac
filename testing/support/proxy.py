"""A proxy between a switch and the controller, to watch, delay or alter their messages."""

import asyncio
import struct
import time
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from spillway.backends.openflow.entries import is_sample
from support.waiting import eventually

PORT = 6655
HEADER = struct.Struct("!BBHI")
ERROR, SET_CONFIG, FLOW_MOD, GROUP_MOD, MULTIPART_REPLY, BARRIER = 1, 9, 14, 15, 19, 20
ADD, DELETE, DELETE_STRICT = 0, 3, 4
# Each of these is the type and the code of an OpenFlow error.
NOT_PERMITTED, BAD_FIELD, BAD_TYPE = (5, 4), (4, 6), (1, 1)


class FlowMod(NamedTuple):
    at: float
    cookie: int
    table: int
    command: int
    priority: int
    message: bytes

    @property
    def matches_flags(self):
        """TCP flags are the only field of the experimenters' class."""
        return b"\xff\xff\x55" in self.message[48:]


def flow_mod(message):
    if message[1] != FLOW_MOD:
        return None
    return FlowMod(time.monotonic(), *struct.unpack_from("!8xQ8xBB4xH", message), message)


class Proxy:
    def __init__(self):
        self.flow_mods = []
        # These filter each message. `to_switch` may return an error's type and code instead.
        self.to_switch = self.to_controller = lambda message: message
        # While this is clear, the controller's messages wait. They arrive even if it has stopped.
        self.flowing = asyncio.Event()
        self.flowing.set()
        self.tasks = set()

    def refuse(self, error, which):
        """Answer these flow-mods with an error, in the switch's place."""
        self.to_switch = lambda m: error if (mod := flow_mod(m)) and which(mod) else m

    async def serve(self, switch, to_switch):
        self.tasks.add(asyncio.current_task())
        with suppress(OSError, asyncio.CancelledError):
            controller, to_controller = await asyncio.open_connection("127.0.0.1", 6653)
            up = asyncio.create_task(self._up(switch, to_controller))
            self.tasks.add(up)
            waiting = asyncio.Queue()
            self.tasks.add(asyncio.create_task(self._collect(controller, waiting)))
            while message := await waiting.get():
                # Samples come and go by their own clock, so they would fail a test at random.
                if (mod := flow_mod(message)) and not is_sample(mod.cookie):
                    self.flow_mods.append(mod)
                message = self.to_switch(message), message
                await self.flowing.wait()
                self._deliver(*message, to_switch, to_controller)
            to_switch.write_eof()
            await up
        to_switch.close()

    def _deliver(self, altered, message, to_switch, to_controller):
        if isinstance(altered, bytes):
            to_switch.write(altered)
        else:
            version, _, _, xid = HEADER.unpack_from(message)
            to_controller.write(HEADER.pack(version, ERROR, 12, xid) + struct.pack("!HH", *altered))

    async def _collect(self, controller, waiting):
        while message := await _read(controller):
            waiting.put_nowait(message)
        waiting.put_nowait(None)

    async def _up(self, switch, to_controller):
        try:
            while message := await _read(switch):
                if not to_controller.is_closing():
                    to_controller.write(self.to_controller(message))
        finally:
            to_controller.close()


async def _read(reader):
    with suppress(OSError, asyncio.IncompleteReadError):
        header = await reader.readexactly(HEADER.size)
        return header + await reader.readexactly(HEADER.unpack(header)[2] - HEADER.size)
    return None


@asynccontextmanager
async def proxied():
    proxy = Proxy()
    server = await asyncio.start_server(proxy.serve, "127.0.0.1", PORT)
    try:
        yield proxy
    finally:
        server.close()
        for task in proxy.tasks:
            task.cancel()
        await asyncio.gather(*proxy.tasks, return_exceptions=True)


async def reconnect(harness, *, port=PORT, empty=False, state="ready"):
    """Have the switch connect anew, by default through the proxy, and perhaps with no entries."""
    harness.point_switch_at(1)
    await harness.until_state("disconnected")
    if empty:
        harness.ovs.ofctl("del-flows", "border")
    harness.point_switch_at(port)
    await eventually(lambda: harness.controller.status().switches[0].state == state, timeout=60)
