"""A member of a cluster: it follows the controller's orders, and says how it stands."""

import asyncio
import logging
from contextlib import suppress
from time import monotonic
from typing import NoReturn

from spillway.api import firewall
from spillway.api.client import FirewallStream
from spillway.api.jobs import race
from spillway_firewall import host
from spillway_firewall.cluster import hold_queue
from spillway_firewall.cluster.hold import Hold
from spillway_firewall.cluster.replicator import Replicator
from spillway_firewall.cluster.rulesets import Rulesets
from spillway_firewall.config import ClusterConfig
from spillway_firewall.conntrack import Conntrack
from spillway_firewall.protection import Protection
from spillway_firewall.tasks import Latest
from spillway_firewall.territory import Territory

log = logging.getLogger(__name__)

# How often it tries again what has failed. A change of the rules does not wait for this.
_ENFORCE_EVERY = 5.0
# A change does not wait for the next heartbeat.
_TELL_WITHIN = 0.05


class Member:
    """Until its first orders it does nothing, so a firewall that is alone has one too."""

    def __init__(
        self,
        config: ClusterConfig,
        conntrack: Conntrack,
        territory: Territory,
        protection: Protection,
    ) -> None:
        self._config = config
        self._protection = protection
        self._conntrack = conntrack
        self._replicator = Replicator(config, conntrack, territory)
        self._rulesets = Rulesets(config)
        self._hold: Hold | None = None
        self._orders: firewall.Orders | None = None
        self._ruleset: str | None = None
        self._problem: str | None = None
        self._must_enforce, self._has_enforced = asyncio.Event(), asyncio.Event()
        self._resends, self._censuses = Latest[firewall.Resend](), Latest[firewall.Census]()

    @property
    def has_orders(self) -> bool:
        return self._orders is not None

    def rules_changed(self) -> None:
        if self.has_orders:
            self._must_enforce.set()

    def take(
        self, event: firewall.Ruleset | firewall.Orders | firewall.Resend | firewall.Census
    ) -> None:
        match event:
            case firewall.Ruleset():
                self._ruleset = event.text
            case firewall.Orders():
                self._orders = event
                self._must_enforce.set()
                if self._hold is not None:
                    self._hold.follow(event)
            case firewall.Resend():
                self._resends.put(event)
            case firewall.Census():
                self._censuses.put(event)

    async def run(self) -> NoReturn:
        """What goes on whether or not the controller is there."""
        replicator = self._replicator
        try:
            await race(
                self._enforce(),
                replicator.supervise(),
                replicator.refresh(),
                replicator.probe(),
                self._check(),
            )
        finally:
            if self._hold is not None:
                self._hold.close()

    async def serve(self, stream: FirewallStream) -> NoReturn:
        await race(self._beat(stream), self._resend(stream))

    async def _beat(self, stream: FirewallStream) -> NoReturn:
        # Before that, it does not know what rules it has.
        await self._has_enforced.wait()
        last, due = None, 0.0
        while True:
            assert self._orders is not None
            replicator, rulesets = self._replicator, self._rulesets
            gaps = "; ".join(self._protection.problems) or None
            beat = firewall.BeatOp(
                filtering=self._protection.filters,
                ruleset=rulesets.running,
                epoch=replicator.epoch,
                synced=replicator.synced,
                hears_peers=replicator.hears_peers,
                probes=replicator.probes,
                problem=self._problem or rulesets.problem or replicator.problem or gaps,
            )
            if beat != last or monotonic() >= due:
                last, due = beat, monotonic() + self._orders.heartbeat
                await stream.send(beat)
            await asyncio.sleep(min(_TELL_WITHIN, due - monotonic()))

    async def _resend(self, stream: FirewallStream) -> NoReturn:
        while True:
            event = await self._resends.get()
            sample = await self._replicator.resend()
            await stream.send(firewall.ResentOp(round=event.round, sample=sample))

    async def _check(self) -> NoReturn:
        while True:
            await self._replicator.check(await self._censuses.get())

    async def _enforce(self) -> NoReturn:
        await self._must_enforce.wait()
        await self._protection.tried.wait()
        while True:
            self._must_enforce.clear()
            assert self._orders is not None
            try:
                async with self._protection.lock:
                    loaded = await asyncio.to_thread(
                        self._rulesets.enforce, self._orders, self._ruleset
                    )
                # conntrackd starts only behind its guard.
                self._replicator.follow(self._orders)
                await self._arrange_hold(self._orders, reload=loaded)
                self._problem = None
            except (host.HostError, OSError) as error:
                if str(error) != self._problem:
                    log.error("%s", error)
                self._problem = str(error)
            self._has_enforced.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(_ENFORCE_EVERY):
                    await self._must_enforce.wait()

    async def _arrange_hold(self, orders: firewall.Orders, *, reload: bool) -> None:
        wanted = orders.hold != "none" and self._config.interface is not None
        if self._hold is not None and (not wanted or self._hold.address != orders.address):
            await asyncio.to_thread(hold_queue.set_rule, False)
            self._hold.close()
            self._hold = None
        if wanted and (reload or self._hold is None):
            await asyncio.to_thread(hold_queue.set_rule, True)
            self._hold = self._hold or Hold(self._orders or orders, self._conntrack)
