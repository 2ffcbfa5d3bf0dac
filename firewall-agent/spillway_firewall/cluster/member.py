"""A cluster member, which applies the controller's configuration and sends it heartbeats."""

import asyncio
import logging
from contextlib import suppress
from time import monotonic
from typing import NoReturn

from spillway.api import firewall
from spillway.api.client import FirewallStream
from spillway.util.race import race
from spillway_firewall import host
from spillway_firewall.cluster import handshakes
from spillway_firewall.cluster.handshakes import HandshakeDelay
from spillway_firewall.cluster.replicator import Replicator
from spillway_firewall.cluster.rulesets import RulesetLoader
from spillway_firewall.config import ClusterConfig
from spillway_firewall.conntrack import Conntrack
from spillway_firewall.owned_prefixes import OwnedPrefixes
from spillway_firewall.rule_monitor import RuleMonitor
from spillway_firewall.tasks import LatestValue

log = logging.getLogger(__name__)

# A step that has failed is retried this often. A change of the rules is handled at once.
_ENFORCE_EVERY = 5.0
# A change of the member's status is reported within this time, ahead of the next heartbeat.
_REPORT_WITHIN = 0.05


class Member:
    """Runs a member's replication, ruleset and handshake delay.

    It is idle until the controller sends a `MemberConfig`, so a firewall outside any cluster has
    one too.
    """

    def __init__(
        self,
        settings: ClusterConfig,
        conntrack: Conntrack,
        owned: OwnedPrefixes,
        monitor: RuleMonitor,
    ) -> None:
        self._settings = settings
        self._monitor = monitor
        self._conntrack = conntrack
        self._replicator = Replicator(settings, conntrack, owned)
        self._loader = RulesetLoader(settings)
        self._delay: HandshakeDelay | None = None
        self._config: firewall.MemberConfig | None = None
        self._ruleset: str | None = None
        self._problem: str | None = None
        self._must_enforce, self._has_enforced = asyncio.Event(), asyncio.Event()
        self._resends = LatestValue[firewall.Resend]()
        self._sync_checks = LatestValue[firewall.SyncCheck]()

    @property
    def has_config(self) -> bool:
        return self._config is not None

    def rules_changed(self) -> None:
        if self.has_config:
            self._must_enforce.set()

    def handle(
        self, event: firewall.Ruleset | firewall.MemberConfig | firewall.Resend | firewall.SyncCheck
    ) -> None:
        match event:
            case firewall.Ruleset():
                self._ruleset = event.text
            case firewall.MemberConfig():
                self._config = event
                self._must_enforce.set()
                if self._delay is not None:
                    self._delay.reconfigure(event)
            case firewall.Resend():
                self._resends.put(event)
            case firewall.SyncCheck():
                self._sync_checks.put(event)

    async def run(self) -> NoReturn:
        """Run the tasks that continue while the controller is disconnected."""
        replicator = self._replicator
        try:
            await race(
                self._enforce(),
                replicator.supervise(),
                replicator.refresh(),
                replicator.probe(),
                self._run_sync_checks(),
            )
        finally:
            if self._delay is not None:
                self._delay.close()

    async def serve(self, stream: FirewallStream) -> NoReturn:
        await race(self._send_heartbeats(stream), self._resend(stream))

    async def _send_heartbeats(self, stream: FirewallStream) -> NoReturn:
        # The member does not know which rules it has until it has first enforced them.
        await self._has_enforced.wait()
        last, due = None, 0.0
        while True:
            assert self._config is not None
            replicator, loader = self._replicator, self._loader
            gaps = "; ".join(self._monitor.problems) or None
            beat = firewall.BeatOp(
                filtering=self._monitor.filters,
                ruleset=loader.running,
                epoch=replicator.epoch,
                synced=replicator.synced,
                hears_peers=replicator.hears_peers,
                probes=replicator.probes,
                problem=self._problem or loader.problem or replicator.problem or gaps,
            )
            if beat != last or monotonic() >= due:
                last, due = beat, monotonic() + self._config.heartbeat
                await stream.send(beat)
            await asyncio.sleep(min(_REPORT_WITHIN, due - monotonic()))

    async def _resend(self, stream: FirewallStream) -> NoReturn:
        while True:
            event = await self._resends.get()
            sample = await self._replicator.resend()
            await stream.send(firewall.ResentOp(round=event.round, sample=sample))

    async def _run_sync_checks(self) -> NoReturn:
        while True:
            await self._replicator.check_sync(await self._sync_checks.get())

    async def _enforce(self) -> NoReturn:
        await self._must_enforce.wait()
        await self._monitor.first_check_done.wait()
        while True:
            self._must_enforce.clear()
            assert self._config is not None
            try:
                async with self._monitor.lock:
                    loaded = await asyncio.to_thread(
                        self._loader.enforce, self._config, self._ruleset
                    )
                # conntrackd may start only after the rules that guard its port are loaded.
                self._replicator.reconfigure(self._config)
                await self._configure_delay(self._config, reload=loaded)
                self._problem = None
            except (host.HostError, OSError) as error:
                if str(error) != self._problem:
                    log.error("%s", error)
                self._problem = str(error)
            self._has_enforced.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(_ENFORCE_EVERY):
                    await self._must_enforce.wait()

    async def _configure_delay(self, config: firewall.MemberConfig, *, reload: bool) -> None:
        wanted = config.hold != "none" and self._settings.interface is not None
        if self._delay is not None and (not wanted or self._delay.address != config.address):
            await asyncio.to_thread(handshakes.set_rule, False)
            self._delay.close()
            self._delay = None
        if wanted and (reload or self._delay is None):
            await asyncio.to_thread(handshakes.set_rule, True)
            self._delay = self._delay or HandshakeDelay(self._config or config, self._conntrack)
