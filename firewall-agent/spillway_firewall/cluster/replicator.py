"""Keep conntrackd running, and the other members' copies of this one's connections fresh."""

import asyncio
import logging
import random
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import NoReturn

from spillway.api.firewall import MAX_SAMPLE, Census, Orders, Probes
from spillway.api.messages import Flow
from spillway_firewall import host
from spillway_firewall.cluster.arrivals import Arrivals
from spillway_firewall.cluster.conntrackd import Conntrackd, own_addresses
from spillway_firewall.cluster.probes import Prober, is_probe
from spillway_firewall.config import ClusterConfig
from spillway_firewall.connections import CLOSED, PROTOCOLS, Entry, Key, State
from spillway_firewall.conntrack import Conntrack
from spillway_firewall.tasks import in_turns
from spillway_firewall.territory import Territory

log = logging.getLogger(__name__)

_TICK = 0.5
_PROBE_EVERY = 0.25
_DEAF_AFTER = 3.0
# An established TCP connection's entry has at least 300 s to live, and others may have 30 s.
_REFRESHES_FOR_EACH_FULL_ONE = 12
# Nothing acknowledges conntrackd's messages, so they are paced: a pause after each hundred.
_PAUSE = 0.01
_CENSUS_TRIES, _CENSUS_PAUSE = 10, 0.05
_SAMPLE_LIFE = 10


class Replicator:
    def __init__(self, config: ClusterConfig, conntrack: Conntrack, territory: Territory) -> None:
        self.problem: str | None = None
        self.hears_peers = self.synced = False
        # Random, so that a census for an earlier agent cannot pass for this one's.
        self.epoch = random.getrandbits(48)
        self._config = config
        self._conntrack = conntrack
        self._territory = territory
        self._daemon = Conntrackd(Path(config.run_dir))
        self._orders: Orders | None = None
        self._running_as: tuple[object, ...] = ()
        self._own: set[bytes] = set()
        self._received, self._heard_at = 0, -_DEAF_AFTER
        self._moved = asyncio.Event()
        self._arrivals: Arrivals | None = None
        self._prober = Prober(conntrack)

    @property
    def probes(self) -> Probes | None:
        return self._prober.report() if self._orders and self._orders.level != "none" else None

    def follow(self, orders: Orders) -> None:
        before, self._orders = self._orders, orders
        if before and before.region != orders.region:
            self._moved.set()
        if orders.level == "none":
            self.hears_peers = self.synced = True
            self._stop_listening()
        elif before and (before.level, before.address) != (orders.level, orders.address):
            self.hears_peers, self._heard_at = False, -_DEAF_AFTER
            self._lose_state("its orders have changed")

    async def supervise(self) -> NoReturn:
        try:
            while True:
                try:
                    if self._orders is not None:
                        await self._look_after(self._orders)
                    self.problem = None
                except host.HostError as error:
                    if str(error) != self.problem:
                        log.error("%s", error)
                    self.problem = str(error)
                    self._hear(False)
                slept_at = monotonic()
                await asyncio.sleep(_TICK)
                if monotonic() - slept_at > _DEAF_AFTER and self._daemon.running:
                    self._lose_state("the host has stood still")
        finally:
            self._stop_listening()
            if self._daemon.running and self._orders and self._orders.region.slots:
                # Connections keep coming until the controller misses this member.
                await asyncio.sleep(self._orders.silence + _TICK)
            await self._daemon.stop()

    async def probe(self) -> NoReturn:
        while True:
            if (orders := self._orders) and orders.level != "none":
                self._prober.send(orders.address)
                self._prober.read(each for each in orders.members if each != orders.address)
            await asyncio.sleep(_PROBE_EVERY)

    async def refresh(self) -> NoReturn:
        """Replicas have no traffic to keep them alive. This also mends what was lost on the way."""
        count = 0
        while True:
            try:
                async with asyncio.timeout(self._config.refresh):
                    await self._moved.wait()
            except TimeoutError:
                count += 1
            moved = self._moved.is_set()
            self._moved.clear()
            if self._daemon.running:
                if moved:
                    # Or it would announce the end of a connection that lives on elsewhere.
                    with suppress(host.HostError):
                        await self._daemon.disown()
                await self._touch(everything=moved or count % _REFRESHES_FOR_EACH_FULL_ONE == 0)

    async def resend(self) -> list[Flow]:
        """Replicate all of this member's connections, and name some that the others must have."""
        keys = await self._touch(everything=True)
        picked = dict.fromkeys([*keys[-8:], *random.sample(keys, min(len(keys), 4 * MAX_SAMPLE))])
        entries = (self._conntrack.get(key) for key in picked if key.proto in PROTOCOLS)
        lasting = [e.key for e in entries if e and e.established and e.timeout > _SAMPLE_LIFE]
        flows = []
        for key in lasting[:MAX_SAMPLE]:
            with suppress(ValueError):
                flows.append(key.flow())
        return flows

    async def check(self, census: Census) -> None:
        missing = list(map(Key.of, census.sample))
        for _ in range(_CENSUS_TRIES):
            if not (missing := [key for key in missing if self._conntrack.get(key) is None]):
                break
            await asyncio.sleep(_CENSUS_PAUSE)
        else:
            log.warning("the cluster's state has not all arrived: %s is missing", missing[0])
            return
        if census.epoch == self.epoch and census.region is not None:
            with suppress(host.HostError):
                await self._drop_stale(Territory(census.region))
        if census.epoch == self.epoch and not self.synced:
            self.synced = True
            self._stop_listening()
            log.info("this member has the cluster's state")

    async def _drop_stale(self, resent: Territory) -> None:
        """A connection may have been closed, or killed, while this member was not listening."""
        if (arrivals := self._arrivals) is None:
            return
        keys = await self._conntrack.keys(lambda e: self._crosses(e) and e.key in resent)
        if stale := [
            key for key in keys if key not in arrivals.keys and key not in self._territory
        ]:
            await self._daemon.disown()
            self._moved.set()
        async for key in in_turns(stale):
            while arrivals is self._arrivals and arrivals.read():
                pass
            if arrivals is not self._arrivals or not arrivals.complete:
                return
            if key not in arrivals.keys and key not in self._territory:
                self._conntrack.delete(key)

    def _stop_listening(self) -> None:
        if self._arrivals is not None:
            self._arrivals.close()
            self._arrivals = None

    def _crosses(self, entry: Entry) -> bool:
        key = entry.key
        return entry.findable and self._own.isdisjoint((key.src, key.dst)) and not is_probe(key)

    async def _look_after(self, orders: Orders) -> None:
        if orders.level == "none":
            await self._daemon.stop()
            return
        if (interface := self._config.interface) is None:
            raise host.HostError("set cluster.interface in its config, to the link between members")
        if not self._daemon.running or self._running_as != (orders.address, orders.level):
            own = await asyncio.to_thread(own_addresses)
            if orders.address not in own:
                raise host.HostError(
                    f"it lacks its address, {orders.address}; add that to {interface}"
                )
            await self._daemon.start(interface, orders.address, orders.level, own)
            self._running_as, self._own = (orders.address, orders.level), {a.packed for a in own}
            self._received = 0
            self._lose_state("conntrackd has been started")
            self._moved.set()
        if (received := await self._daemon.received()) != self._received:
            self._received, self._heard_at = received, monotonic()
        self._hear(monotonic() - self._heard_at < _DEAF_AFTER)

    def _hear(self, hears: bool) -> None:
        if hears != self.hears_peers:
            self.hears_peers = hears
            self._lose_state("it hears other members" if hears else "it hears no other member")
            if hears:
                # They may have missed some of this member's.
                self._moved.set()

    def _lose_state(self, why: str) -> None:
        self.epoch, self.synced = self.epoch + 1, False
        self._stop_listening()
        self._arrivals = Arrivals()
        log.info("catching up with the cluster's state, since %s", why)

    async def _touch(self, *, everything: bool) -> list[Key]:
        stuck, timeout = set(), host.timeouts().tcp

        def due(entry: Entry) -> bool:
            if (
                not self._crosses(entry)
                or entry.key not in self._territory
                or entry.state in CLOSED
            ):
                return False
            if entry.stuck:
                stuck.add(entry.key)
            return everything or entry.state != State.ESTABLISHED

        began = self._prober.send(self._orders.address) if everything and self._orders else 0
        keys = await self._conntrack.keys(due)
        async for key in in_turns(keys, _PAUSE):
            if key in self._territory:
                entry = self._conntrack.get(key) if key in stuck else None
                if entry and entry.established:
                    self._conntrack.loosen(entry, timeout)
                else:
                    self._conntrack.touch(key)
        self._prober.resent_from = max(self._prober.resent_from, began)
        return keys
