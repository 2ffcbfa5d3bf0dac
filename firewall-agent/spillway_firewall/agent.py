"""The running agent, which follows conntrack's events and stays connected to the controller."""

import asyncio
import logging
from contextlib import closing, suppress
from typing import Any, NoReturn

from spillway.api import firewall
from spillway.api.client import Client, FirewallStream, Unreachable
from spillway.api.messages import Refusal
from spillway.api.values import printable
from spillway.util.race import race
from spillway_firewall import host
from spillway_firewall.cluster.member import Member
from spillway_firewall.config import Config
from spillway_firewall.conntrack import Conntrack, Events, Overflow
from spillway_firewall.owned_prefixes import OwnedPrefixes
from spillway_firewall.refresher import ConntrackRefresher
from spillway_firewall.rule_monitor import RuleMonitor
from spillway_firewall.shunter import Shunter

log = logging.getLogger(__name__)

RETRY_INTERVAL = 0.25


async def run(config: Config, client: Client) -> NoReturn:
    while True:
        # The agent subscribes to events before it lists the table, so that it misses no connection.
        with closing(Events()) as events, closing(Conntrack()) as conntrack, suppress(_LeftCluster):
            await Agent(config, client, conntrack, events).run()


async def _raise_callback_errors() -> NoReturn:
    """Raise the first exception from any callback of the event loop.

    asyncio would only log it, and the agent would go on running with a broken part.
    """
    loop, faults = asyncio.get_running_loop(), asyncio.Queue[BaseException]()

    def handle(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "handle" in context and "exception" in context:
            faults.put_nowait(context["exception"])
        loop.default_exception_handler(context)

    loop.set_exception_handler(handle)
    raise await faults.get()


class _LeftCluster(Exception):
    """The firewall is no longer in a cluster, so the agent must start again with no state."""


class Agent:
    """Passes conntrack's events and the controller's messages to the agent's parts."""

    def __init__(
        self, config: Config, client: Client, conntrack: Conntrack, events: Events
    ) -> None:
        self._client = client
        self._conntrack = conntrack
        self._events = events
        self._owned = owned = OwnedPrefixes()
        self._shunter = Shunter(config, conntrack, owned)
        self._refresher = ConntrackRefresher(conntrack, owned, host.timeouts(), config.linger)
        self._monitor = RuleMonitor(config, may_close=config.cluster.is_member)
        self._member = Member(config.cluster, conntrack, owned, self._monitor)
        self._last_warning = ""

    async def run(self) -> NoReturn:
        loop = asyncio.get_running_loop()
        loop.add_reader(self._events.fileno(), self._read_events)
        try:
            await race(
                _raise_callback_errors(),
                self._monitor.run(self._member.rules_changed),
                self._run_sessions(),
                self._refresher.search(),
                self._refresher.refresh(),
                self._member.run(),
            )
        finally:
            loop.remove_reader(self._events.fileno())

    def _read_events(self) -> None:
        try:
            for entry, gone, sender in self._events.read():
                if sender != self._conntrack.socket_id:
                    self._shunter.handle_event(entry, gone)
                    self._refresher.handle_event(entry, gone)
        except Overflow:
            log.warning("conntrack events were lost, so the agent lists the table again")
            self._rescan()

    def _rescan(self) -> None:
        self._shunter.rescan()
        self._refresher.rescan()

    async def _run_sessions(self) -> NoReturn:
        while True:
            try:
                async with self._client.firewall_stream() as stream:
                    synced = asyncio.Event()
                    await race(
                        self._receive(stream, synced),
                        self._member.serve(stream),
                        self._shunt(synced),
                    )
            except (Unreachable, Refusal) as fault:
                if str(fault) != self._last_warning:
                    self._last_warning = str(fault)
                    log.warning("%s; trying again", printable(self._last_warning))
            await asyncio.sleep(RETRY_INTERVAL)

    async def _shunt(self, synced: asyncio.Event) -> NoReturn:
        # Only after the sync does the agent know which connections it owns.
        await synced.wait()
        async with self._client.stream() as stream:
            await self._shunter.serve(stream)

    async def _receive(self, stream: FirewallStream, synced: asyncio.Event) -> NoReturn:
        self._refresher.begin_sync()
        configured = False
        while True:
            match event := await stream.receive():
                case firewall.Keep():
                    for bypass in event.bypasses:
                        self._refresher.keep(bypass)
                case firewall.Synchronised():
                    if self._member.has_config and not configured:
                        raise _LeftCluster
                    await self._refresher.finish_sync()
                    await self._monitor.first_check_done.wait()
                    synced.set()
                    self._last_warning = ""
                    log.info("the firewall and the controller are in step")
                case firewall.Return():
                    # Read pending events first, in case a connection of this bypass has just
                    # opened.
                    self._read_events()
                    await self._refresher.hand_back(event)
                    await stream.send(firewall.ReadyOp(key=event.key))
                case firewall.MemberConfig():
                    # conntrackd's writes of replicas cause many events, and a member does not need
                    # them until it takes those connections over.
                    self._events.ignore_requests()
                    configured = True
                    if event.region != self._owned.region:
                        self._owned.reconfigure(event.region)
                        self._rescan()
                    self._member.handle(event)
                case _:
                    self._member.handle(event)
            await asyncio.sleep(0)
