"""The running agent: conntrack's events in, and sessions with the controller, again and again."""

import asyncio
import logging
from contextlib import closing, suppress
from typing import Any, NoReturn

from spillway.api import firewall
from spillway.api.client import Client, FirewallStream, Unreachable
from spillway.api.jobs import race
from spillway.api.messages import Refusal
from spillway.api.values import printable
from spillway_firewall import host
from spillway_firewall.cluster.member import Member
from spillway_firewall.config import Config
from spillway_firewall.conntrack import Conntrack, Events, Overflow
from spillway_firewall.keeper import Keeper
from spillway_firewall.protection import Protection
from spillway_firewall.shunter import Shunter
from spillway_firewall.territory import Territory

log = logging.getLogger(__name__)

RETRY_INTERVAL = 0.25


async def run(config: Config, client: Client) -> NoReturn:
    while True:
        # It subscribes first and lists afterwards, so that no connection falls between the two.
        with closing(Events()) as events, closing(Conntrack()) as conntrack, suppress(_Alone):
            await Agent(config, client, conntrack, events).run()


async def _fail_with_callbacks() -> NoReturn:
    """asyncio would only log a callback's fault, and the agent would go on as if it were well."""
    loop, faults = asyncio.get_running_loop(), asyncio.Queue[BaseException]()

    def handle(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "handle" in context and "exception" in context:
            faults.put_nowait(context["exception"])
        loop.default_exception_handler(context)

    loop.set_exception_handler(handle)
    raise await faults.get()


class _Alone(Exception):
    """The firewall is no longer in a cluster, and the agent starts afresh."""


class Agent:
    def __init__(
        self, config: Config, client: Client, conntrack: Conntrack, events: Events
    ) -> None:
        self._client = client
        self._conntrack = conntrack
        self._events = events
        self._territory = territory = Territory()
        self._shunter = Shunter(config, conntrack, territory)
        self._keeper = Keeper(conntrack, territory, host.timeouts(), config.linger)
        self._protection = Protection(config.cluster, may_close=config.cluster.is_member)
        self._member = Member(config.cluster, conntrack, territory, self._protection)
        self._complaint = ""

    async def run(self) -> NoReturn:
        loop = asyncio.get_running_loop()
        loop.add_reader(self._events.fileno(), self._read_events)
        try:
            await race(
                _fail_with_callbacks(),
                self._protection.run(self._member.rules_changed),
                self._hold_sessions(),
                self._keeper.search(),
                self._keeper.refresh(),
                self._member.run(),
            )
        finally:
            loop.remove_reader(self._events.fileno())

    def _read_events(self) -> None:
        try:
            for entry, gone, sender in self._events.read():
                if sender != self._conntrack.socket_id:
                    self._shunter.see(entry, gone)
                    self._keeper.see(entry, gone)
        except Overflow:
            log.warning("conntrack events were lost; listing the table again")
            self._look_again()

    def _look_again(self) -> None:
        self._shunter.list_again()
        self._keeper.look_again()

    async def _hold_sessions(self) -> NoReturn:
        while True:
            try:
                async with self._client.firewall_stream() as stream:
                    in_step = asyncio.Event()
                    await race(
                        self._follow(stream, in_step),
                        self._member.serve(stream),
                        self._shunt(in_step),
                    )
            except (Unreachable, Refusal) as fault:
                if str(fault) != self._complaint:
                    self._complaint = str(fault)
                    log.warning("%s; trying again", printable(self._complaint))
            await asyncio.sleep(RETRY_INTERVAL)

    async def _shunt(self, in_step: asyncio.Event) -> NoReturn:
        # By then it knows which connections are its own.
        await in_step.wait()
        async with self._client.stream() as stream:
            await self._shunter.serve(stream)

    async def _follow(self, stream: FirewallStream, in_step: asyncio.Event) -> NoReturn:
        self._keeper.begin_session()
        ordered = False
        while True:
            match event := await stream.receive():
                case firewall.Keep():
                    for bypass in event.bypasses:
                        self._keeper.keep(bypass)
                case firewall.InStep():
                    if self._member.has_orders and not ordered:
                        raise _Alone
                    await self._keeper.in_step()
                    await self._protection.tried.wait()
                    in_step.set()
                    self._complaint = ""
                    log.info("the firewall and the controller are in step")
                case firewall.Return():
                    # A connection of this bypass may have opened a moment ago.
                    self._read_events()
                    await self._keeper.take_back(event)
                    await stream.send(firewall.ReadyOp(key=event.key))
                case firewall.Orders():
                    # Replicas are many, and no business of this member's until it takes them over.
                    self._events.ignore_requests()
                    ordered = True
                    if event.region != self._territory.region:
                        self._territory.follow(event.region)
                        self._look_again()
                    self._member.take(event)
                case _:
                    self._member.take(event)
            await asyncio.sleep(0)
