"""Keep conntrackd running, and keep the replicas of this member's connections fresh."""

import asyncio
import logging
import random
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import NoReturn

from spillway.api.firewall import MAX_SAMPLE, MemberConfig, Probes, SyncCheck
from spillway.api.messages import Flow
from spillway_firewall import host
from spillway_firewall.cluster.conntrackd import Conntrackd, own_addresses
from spillway_firewall.cluster.probes import Prober, is_probe
from spillway_firewall.config import ClusterConfig
from spillway_firewall.connections import CLOSED, PROTOCOLS, Entry, Key, State
from spillway_firewall.conntrack import Conntrack, Events, Overflow
from spillway_firewall.owned_prefixes import OwnedPrefixes
from spillway_firewall.tasks import in_batches

log = logging.getLogger(__name__)

_TICK = 0.5
_PROBE_EVERY = 0.25
_PEER_TIMEOUT = 3.0
# Established TCP connections need refreshing less often: their entries last at least 300 s, while
# others may last only 30 s.
_REFRESHES_FOR_EACH_FULL_ONE = 12
# Nothing acknowledges conntrackd's messages, so the replicator pauses after each batch.
_PAUSE = 0.01
_CHECK_TRIES, _CHECK_PAUSE = 10, 0.05
_SAMPLE_MIN_TIMEOUT = 10


class _Arrivals:
    """Records the replicas that arrive while a member catches up. Any other replica is stale."""

    def __init__(self) -> None:
        # The size of the conntrack table bounds this set.
        self.keys: set[Key] = set()
        self.complete = True
        self._events = Events()
        asyncio.get_running_loop().add_reader(self._events.fileno(), self.read)

    def read(self) -> bool:
        """Record some pending events, and return whether there were any."""
        try:
            events = list(self._events.read())
        except Overflow:
            self.complete = False
            return True
        for entry, gone, _ in events:
            (self.keys.discard if gone else self.keys.add)(entry.key)
        return bool(events)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._events.fileno())
        self._events.close()


class Replicator:
    """Supervises conntrackd, and tracks whether this member has the cluster's state."""

    def __init__(self, settings: ClusterConfig, conntrack: Conntrack, owned: OwnedPrefixes) -> None:
        self.problem: str | None = None
        self.hears_peers = self.synced = False
        # The epoch starts at random, so that a sync check for an earlier agent does not apply.
        self.epoch = random.getrandbits(48)
        self._settings = settings
        self._conntrack = conntrack
        self._owned = owned
        self._daemon = Conntrackd(Path(settings.run_dir))
        self._config: MemberConfig | None = None
        self._running_as: tuple[object, ...] = ()
        self._own_addresses: set[bytes] = set()
        self._received, self._heard_at = 0, -_PEER_TIMEOUT
        self._must_resend = asyncio.Event()
        self._arrivals: _Arrivals | None = None
        self._prober = Prober(conntrack)

    @property
    def probes(self) -> Probes | None:
        return self._prober.report() if self._config and self._config.level != "none" else None

    def reconfigure(self, config: MemberConfig) -> None:
        before, self._config = self._config, config
        if before and before.region != config.region:
            self._must_resend.set()
        if config.level == "none":
            self.hears_peers = self.synced = True
            self._stop_recording()
        elif before and (before.level, before.address) != (config.level, config.address):
            self.hears_peers, self._heard_at = False, -_PEER_TIMEOUT
            self._lose_state("its level or address has changed")

    async def supervise(self) -> NoReturn:
        try:
            while True:
                try:
                    if self._config is not None:
                        await self._supervise_once(self._config)
                    self.problem = None
                except host.HostError as error:
                    if str(error) != self.problem:
                        log.error("%s", error)
                    self.problem = str(error)
                    self._set_hears_peers(False)
                slept_at = monotonic()
                await asyncio.sleep(_TICK)
                if monotonic() - slept_at > _PEER_TIMEOUT and self._daemon.running:
                    self._lose_state("the host was paused")
        finally:
            self._stop_recording()
            if self._daemon.running and self._config and self._config.region.slots:
                # New connections keep arriving until the controller notices that this member is
                # gone.
                await asyncio.sleep(self._config.silence + _TICK)
            await self._daemon.stop()

    async def probe(self) -> NoReturn:
        while True:
            if (config := self._config) and config.level != "none":
                self._prober.send(config.address)
                self._prober.read(each for each in config.members if each != config.address)
            await asyncio.sleep(_PROBE_EVERY)

    async def refresh(self) -> NoReturn:
        """Replicate this member's connections again at intervals.

        Replicas have no traffic to keep them alive, and a refresh also repairs lost messages.
        """
        count = 0
        while True:
            try:
                async with asyncio.timeout(self._settings.refresh):
                    await self._must_resend.wait()
            except TimeoutError:
                count += 1
            must_resend = self._must_resend.is_set()
            self._must_resend.clear()
            if self._daemon.running:
                if must_resend:
                    # Otherwise conntrackd would announce the end of a connection that has moved to
                    # another member.
                    with suppress(host.HostError):
                        await self._daemon.disown()
                await self._touch(
                    everything=must_resend or count % _REFRESHES_FOR_EACH_FULL_ONE == 0
                )

    async def resend(self) -> list[Flow]:
        """Replicate all of this member's connections, and return a sample for the sync check."""
        keys = await self._touch(everything=True)
        picked = dict.fromkeys([*keys[-8:], *random.sample(keys, min(len(keys), 4 * MAX_SAMPLE))])
        entries = (self._conntrack.get(key) for key in picked if key.proto in PROTOCOLS)
        lasting = [
            e.key for e in entries if e and e.established and e.timeout > _SAMPLE_MIN_TIMEOUT
        ]
        flows = []
        for key in lasting[:MAX_SAMPLE]:
            with suppress(ValueError):
                flows.append(key.flow())
        return flows

    async def check_sync(self, check: SyncCheck) -> None:
        """Mark this member as synchronised, if every connection of the sample has arrived."""
        missing = list(map(Key.of, check.sample))
        for _ in range(_CHECK_TRIES):
            if not (missing := [key for key in missing if self._conntrack.get(key) is None]):
                break
            await asyncio.sleep(_CHECK_PAUSE)
        else:
            log.warning("the cluster's state has not all arrived: %s is missing", missing[0])
            return
        if check.epoch == self.epoch and check.region is not None:
            with suppress(host.HostError):
                await self._drop_stale(OwnedPrefixes(check.region))
        if check.epoch == self.epoch and not self.synced:
            self.synced = True
            self._stop_recording()
            log.info("this member has the cluster's state")

    async def _drop_stale(self, resent: OwnedPrefixes) -> None:
        """Delete the replicas that were not sent again.

        Their connections may have ended while this member was not receiving.
        """
        if (arrivals := self._arrivals) is None:
            return
        keys = await self._conntrack.keys(lambda e: self._is_forwarded(e) and e.key in resent)
        if stale := [key for key in keys if key not in arrivals.keys and key not in self._owned]:
            await self._daemon.disown()
            self._must_resend.set()
        async for key in in_batches(stale):
            while arrivals is self._arrivals and arrivals.read():
                pass
            if arrivals is not self._arrivals or not arrivals.complete:
                return
            if key not in arrivals.keys and key not in self._owned:
                self._conntrack.delete(key)

    def _stop_recording(self) -> None:
        if self._arrivals is not None:
            self._arrivals.close()
            self._arrivals = None

    def _is_forwarded(self, entry: Entry) -> bool:
        key = entry.key
        return (
            entry.has_unique_key
            and self._own_addresses.isdisjoint((key.src, key.dst))
            and not is_probe(key)
        )

    async def _supervise_once(self, config: MemberConfig) -> None:
        if config.level == "none":
            await self._daemon.stop()
            return
        if (interface := self._settings.interface) is None:
            raise host.HostError(
                "set cluster.interface in the agent's config, to the link between members"
            )
        if not self._daemon.running or self._running_as != (config.address, config.level):
            own = await asyncio.to_thread(own_addresses)
            if config.address not in own:
                raise host.HostError(
                    f"the member lacks its address, {config.address}; add that to {interface}"
                )
            await self._daemon.start(interface, config.address, config.level, own)
            self._running_as = config.address, config.level
            self._own_addresses = {address.packed for address in own}
            self._received = 0
            self._lose_state("conntrackd has been started")
            self._must_resend.set()
        if (received := await self._daemon.received()) != self._received:
            self._received, self._heard_at = received, monotonic()
        self._set_hears_peers(monotonic() - self._heard_at < _PEER_TIMEOUT)

    def _set_hears_peers(self, hears: bool) -> None:
        if hears != self.hears_peers:
            self.hears_peers = hears
            self._lose_state("it hears other members" if hears else "it hears no other member")
            if hears:
                # The other members may have missed some of this member's connections.
                self._must_resend.set()

    def _lose_state(self, why: str) -> None:
        self.epoch, self.synced = self.epoch + 1, False
        self._stop_recording()
        self._arrivals = _Arrivals()
        log.info("this member is catching up with the cluster's state, since %s", why)

    async def _touch(self, *, everything: bool) -> list[Key]:
        """Make conntrackd send this member's connections again, and return their keys."""
        unacknowledged, timeout = set(), host.timeouts().tcp

        def due(entry: Entry) -> bool:
            if (
                not self._is_forwarded(entry)
                or entry.key not in self._owned
                or entry.state in CLOSED
            ):
                return False
            if entry.awaits_ack:
                unacknowledged.add(entry.key)
            return everything or entry.state != State.ESTABLISHED

        began = self._prober.send(self._config.address) if everything and self._config else 0
        keys = await self._conntrack.keys(due)
        async for key in in_batches(keys, _PAUSE):
            if key in self._owned:
                entry = self._conntrack.get(key) if key in unacknowledged else None
                if entry and entry.established:
                    self._conntrack.set_liberal(entry, timeout)
                else:
                    self._conntrack.touch(key)
        self._prober.resent_from = max(self._prober.resent_from, began)
        return keys
