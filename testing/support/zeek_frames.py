"""Frames that a real Zeek sent, and queues that play them to the bridge."""

import asyncio
import time

from spillway.api import messages as m
from spillway_bridge import events, websocket
from spillway_bridge.transport import ZeekEvent
from support.sites import REPOSITORY

RECORDING = REPOSITORY / "testing/btest/Baseline/bridge.frames/frames"
FRAMES = [line for line in RECORDING.read_text().splitlines() if not line.startswith("###")]
SYNC, LIST, REQUEST, _, RENEW, REVOKE, BLOCK, *_, PONG, LOAD = FRAMES
WELCOME = m.Welcome(client="zeek", early_bypass=True, max_lifetime=7200)


def content(frame):
    """Return a frame's message as the controller would read it."""
    found = events.from_zeek(websocket.decode(frame)).content
    return m.OP.validate_json(found.json) if isinstance(found, events.Request) else found


class End:
    """Stands for one peer of the bridge. An exception that is put in `to_bridge` is raised."""

    def __init__(self):
        self.to_bridge, self.heard = asyncio.Queue(), asyncio.Queue()

    async def send(self, message):
        self.heard.put_nowait(message)

    async def send_json(self, message):
        await self.send(m.OP.validate_json(message))

    async def receive(self):
        if isinstance(message := await self.to_bridge.get(), Exception):
            raise message
        return message

    async def next(self):
        while getattr(message := await asyncio.wait_for(self.heard.get(), 20), "name", "").endswith(
            "ping_v1"
        ):
            pass
        return message


class Zeek(End):
    async def greeted(self):
        hello = await self.next()
        assert (hello.name, hello.args[1:]) == ("Spillway::Bridge::hello_v1", (True, 7200.0))
        self.session, self.seq = hello.args[0], 0

    def replay(self, frame, age=0.0, session=None):
        event = websocket.decode(frame)
        self.seq += session is None
        head = session or self.session, self.seq, time.time() - age
        self.to_bridge.put_nowait(ZeekEvent(event.name, (*head, *event.args[3:])))
