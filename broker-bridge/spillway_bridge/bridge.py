"""Join Zeek to the controller, and join them again whenever anything goes wrong.

The bridge remembers nothing. Zeek knows which shunts it wants, and says so again at the start
of every session. So every fault has one remedy, a new session: a lost event, a request that
has gone stale, a restart on either side. Nothing is ever replayed.
"""

import asyncio
import logging
import secrets
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from typing import NoReturn

from spillway.api import messages as m
from spillway.api import reports
from spillway.api.client import Client, Stream, Unreachable
from spillway.api.jobs import race
from spillway_bridge import events
from spillway_bridge.outage import Outage
from spillway_bridge.transport import Connect, Transport, ZeekLost

log = logging.getLogger(__name__)

# The bridge's only queue: with this many operations unanswered, it stops reading from Zeek.
MAX_IN_FLIGHT = 256
STALE_AFTER = 2.0
PING_INTERVAL = 1.0
SILENCE_LIMIT = 5.0
RETRY_INTERVAL = 0.25


class Session:
    def __init__(self, zeek: Transport, controller: Stream, welcome: m.Welcome) -> None:
        self.synced = False
        self._zeek = zeek
        self._controller = controller
        self._welcome = welcome
        self._id = secrets.token_hex(8)
        self._in_flight: Counter[str] = Counter()
        self._room = asyncio.Semaphore(MAX_IN_FLIGHT)

    async def run(self) -> None:
        """Runs until it raises `ZeekLost` or `Unreachable`."""
        await self._zeek.send(events.hello(self._id, self._welcome))
        await race(self._carry_requests(), self._carry_outcomes(), self._ping())

    async def _carry_requests(self) -> NoReturn:
        expected = 1
        while True:
            event = await self._next_from_zeek()
            if event.seq != expected:
                raise ZeekLost(f"events from Zeek were lost: expected {expected}, got {event.seq}")
            expected += 1
            if isinstance(event.content, events.Request):
                await self._take_room(event.content.id)
                _check_fresh(event.sent)
                await self._controller.send_json(event.content.json)
            elif isinstance(event.content, m.Refused):
                await self._zeek.send(events.refusal(event.content))
            elif event.content is not None:
                await self._pass_on(event.content, event.sent)

    async def _next_from_zeek(self) -> events.FromZeek:
        try:
            async with asyncio.timeout(SILENCE_LIMIT):
                while (event := events.from_zeek(await self._zeek.receive())).session != self._id:
                    pass
        except TimeoutError:
            raise ZeekLost(
                f"Zeek has not answered for {SILENCE_LIMIT:g} s: it is overloaded, has not loaded "
                "the spillway package, or talks to another bridge"
            ) from None
        return event

    async def _pass_on(self, op: m.Op, sent: float) -> None:
        if isinstance(op, m.LoadOp):
            # It gets no answer, so it takes no room. If it is stale, the next will do.
            if time.time() - sent <= STALE_AFTER:
                await self._controller.send(op)
            return
        if not isinstance(op, m.SyncOp | m.ListenOp):
            await self._take_room(op.id)
        if isinstance(op, m.RenewOp):
            _check_fresh(sent)
        await self._controller.send(op)

    async def _take_room(self, shunt_id: str) -> None:
        await self._room.acquire()
        self._in_flight[shunt_id] += 1

    async def _carry_outcomes(self) -> NoReturn:
        while True:
            match event := await self._controller.receive():
                case m.Outcome():
                    self._answered(event.id)
                    await self._zeek.send(events.outcome(event))
                case m.Refused():
                    if event.op != "load":
                        self._answered(event.id or "")
                    await self._zeek.send(events.refusal(event))
                case m.Synced(last=False):
                    await self._zeek.send(events.pull(self._id))
                case reports.Relayed():
                    await self._zeek.send(events.report(event))
                case reports.FeedLost():
                    await self._zeek.send(events.feed_lost(event))
                case m.Synced():
                    # Not before: reports must not pile up in front of a Zeek that is not there.
                    if self._welcome.reports and not self.synced:
                        await self._controller.send(m.ListenOp())
                    self.synced = True
                    log.info("Zeek and the controller are in step")

    def _answered(self, shunt_id: str) -> None:
        if shunt_id in self._in_flight:
            self._in_flight[shunt_id] -= 1
            if not self._in_flight[shunt_id]:
                del self._in_flight[shunt_id]
            self._room.release()

    async def _ping(self) -> NoReturn:
        while True:
            await asyncio.sleep(PING_INTERVAL)
            await self._zeek.send(events.ping(self._id))


def _check_fresh(sent: float) -> None:
    if time.time() - sent > STALE_AFTER:
        raise ZeekLost(f"a request waited for more than {STALE_AFTER:g} s, and was dropped")


class Bridge:
    def __init__(self, connect_zeek: Connect, client: Client) -> None:
        self._connect_zeek = connect_zeek
        self._client = client
        self._outage = Outage()

    async def run(self) -> NoReturn:
        while True:
            try:
                if not await self._try_session():
                    await self._wait_for_zeek()
            except (ZeekLost, Unreachable, m.Refusal) as fault:
                self._outage.note(fault)
            await asyncio.sleep(RETRY_INTERVAL)

    async def _try_session(self) -> bool:
        """Hold one session until it fails; return False at once if there is no Zeek."""
        async with AsyncExitStack() as stack:
            controller = await stack.enter_async_context(self._client.stream())
            welcome = await controller.receive()
            if not isinstance(welcome, m.Welcome):
                raise Unreachable("the controller's stream did not begin with a welcome")
            try:
                zeek = await stack.enter_async_context(self._connect_zeek())
            except ZeekLost as fault:
                self._outage.note(fault)
                # No one is reading any control channel, so watched shunts need not wait out
                # their grace.
                await controller.send(m.SyncOp(last=True))
                return False
            session = Session(zeek, controller, welcome)
            try:
                await session.run()
            finally:
                if session.synced:
                    self._outage.end()
        return True

    async def _wait_for_zeek(self) -> None:
        while True:
            await asyncio.sleep(RETRY_INTERVAL)
            with suppress(ZeekLost):
                async with self._connect_zeek():
                    return
