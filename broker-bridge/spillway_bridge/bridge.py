"""Connect Zeek to the controller, and reconnect after any fault.

The bridge keeps no state. Zeek knows which shunts it wants, and sends them again at the start of
every session. A new session therefore repairs every fault: a lost event, a stale request, or a
restart on either side. The bridge never replays a message.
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
from spillway.api.daemons import Outage
from spillway.util.race import race
from spillway_bridge import events
from spillway_bridge.transport import Connect, Transport, ZeekLost

log = logging.getLogger(__name__)

# The bridge stops reading from Zeek while this many operations are unanswered. It has no other
# queue.
MAX_IN_FLIGHT = 256
STALE_AFTER = 2.0
PING_INTERVAL = 1.0
SILENCE_LIMIT = 5.0
RETRY_INTERVAL = 0.25
# Zeek asks for its live shunts a page at a time, because some cluster backends drop a larger burst.
PAGE_SIZE = 100


class Session:
    """Forwards messages between one connection to Zeek and one stream to the controller."""

    def __init__(
        self, zeek: Transport, controller: Stream, welcome: m.Welcome, client: Client
    ) -> None:
        self.synced = False
        self._client = client
        self._zeek = zeek
        self._controller = controller
        self._welcome = welcome
        self._id = secrets.token_hex(8)
        self._in_flight: Counter[str] = Counter()
        self._permits = asyncio.Semaphore(MAX_IN_FLIGHT)

    async def run(self) -> None:
        """Forward messages in both directions until `ZeekLost` or `Unreachable` is raised."""
        await self._zeek.send(events.hello(self._id, self._welcome))
        await race(self._forward_requests(), self._forward_outcomes(), self._ping())

    async def _forward_requests(self) -> NoReturn:
        expected = 1
        while True:
            event = await self._next_from_zeek()
            if event.seq != expected:
                raise ZeekLost(f"events from Zeek were lost: expected {expected}, got {event.seq}")
            expected += 1
            if isinstance(event.content, events.Request):
                await self._acquire_permit(event.content.id)
                _check_fresh(event.sent)
                await self._controller.send_json(event.content.json)
            elif isinstance(event.content, m.Refused):
                await self._zeek.send(events.refusal(event.content))
            elif isinstance(event.content, events.ListShunts):
                await self._list_shunts(event.content.after)
            elif event.content is not None:
                await self._forward(event.content, event.sent)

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

    async def _list_shunts(self, after: str) -> None:
        page = await self._client.shunts_after(after, PAGE_SIZE, client=self._welcome.client)
        for event in events.listing(self._id, page, time.time()):
            await self._zeek.send(event)

    async def _forward(self, op: m.Op, sent: float) -> None:
        if isinstance(op, m.LoadOp):
            # A load report gets no answer, so it needs no permit. A stale report is dropped,
            # because the next one replaces it.
            if time.time() - sent <= STALE_AFTER:
                await self._controller.send(op)
            return
        if not isinstance(op, m.SyncOp | m.ListenOp):
            await self._acquire_permit(op.id)
        if isinstance(op, m.RenewOp):
            _check_fresh(sent)
        await self._controller.send(op)

    async def _acquire_permit(self, shunt_id: str) -> None:
        await self._permits.acquire()
        self._in_flight[shunt_id] += 1

    async def _forward_outcomes(self) -> NoReturn:
        while True:
            match event := await self._controller.receive():
                case m.Outcome():
                    self._release_permit(event.id)
                    for part in events.outcome(event):
                        await self._zeek.send(part)
                case m.Refused():
                    if event.op != "load":
                        self._release_permit(event.id or "")
                    await self._zeek.send(events.refusal(event))
                case m.Synced(last=False):
                    await self._zeek.send(events.pull(self._id))
                case reports.Relayed():
                    await self._zeek.send(events.report(event))
                case reports.FeedLost():
                    await self._zeek.send(events.feed_lost(event))
                case m.Synced():
                    # The bridge asks for reports only after the sync, so that they cannot pile up
                    # while Zeek is absent.
                    if self._welcome.reports and not self.synced:
                        await self._controller.send(m.ListenOp())
                    self.synced = True
                    log.info("Zeek and the controller are in step")

    def _release_permit(self, shunt_id: str) -> None:
        if shunt_id in self._in_flight:
            self._in_flight[shunt_id] -= 1
            if not self._in_flight[shunt_id]:
                del self._in_flight[shunt_id]
            self._permits.release()

    async def _ping(self) -> NoReturn:
        while True:
            await asyncio.sleep(PING_INTERVAL)
            await self._zeek.send(events.ping(self._id))


def _check_fresh(sent: float) -> None:
    if time.time() - sent > STALE_AFTER:
        raise ZeekLost(f"a request waited for more than {STALE_AFTER:g} s, and was dropped")


class Bridge:
    """Runs one session after another, and waits for Zeek or the controller in between."""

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
                self._outage.report(fault)
            await asyncio.sleep(RETRY_INTERVAL)

    async def _try_session(self) -> bool:
        """Run one session until it fails. Return False at once if Zeek cannot be reached."""
        async with AsyncExitStack() as stack:
            controller = await stack.enter_async_context(self._client.stream())
            welcome = await controller.receive()
            if not isinstance(welcome, m.Welcome):
                raise Unreachable("the controller's stream did not begin with a welcome")
            try:
                zeek = await stack.enter_async_context(self._connect_zeek())
            except ZeekLost as fault:
                self._outage.report(fault)
                # Without Zeek, nothing reads the control channels. An empty sync ends the watched
                # shunts now, instead of after their grace period.
                await controller.send(m.SyncOp(last=True))
                return False
            session = Session(zeek, controller, welcome, self._client)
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
