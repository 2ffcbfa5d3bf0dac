"""`Election`: a `Leadership` in which the leader is whoever has one key in etcd.

The key lives under its holder's lease. Each controller looks at it ten times a second, and takes
it in a transaction when it is free. Devices fence a leader that has not yet noticed its loss.
"""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import NamedTuple, Self

from pydantic import BaseModel, ValidationError

from spillway.api.values import explain, printable
from spillway.config.etcd import EtcdAccess
from spillway.config.load import Site
from spillway.interfaces.leadership import Profile
from spillway.interfaces.store import StoreError
from spillway.storage.etcd.gateway import Entry, EtcdError, Gateway, Listing
from spillway.storage.etcd.keys import ELECTION, GENERATION, LEADER, POSITION, Position
from spillway.storage.etcd.mirror import Mirror
from spillway.storage.etcd.presence import Presence
from spillway.storage.etcd.replica import EtcdReplica
from spillway.storage.sqlite import SqliteStore
from spillway.util.rate_limit import RateLimitedLog
from spillway.util.tasks import Job, Tasks

log = logging.getLogger(__name__)

LOOK_INTERVAL = 0.1
# A standby copies the records at most this often, and spends at most this share of its time on it.
COPY_INTERVAL, _COPYING_SHARE = 1.0, 0.2
# After a break, a standby leaves a free lead to the last leader for this many leases. That one's
# store may have holds that etcd lacks.
_PATIENCE = 2
# A restored snapshot may name an old leader. Its key is gone within this many leases.
_GHOST = 3
_MEMBERS_INTERVAL = 5.0


class _Holder(BaseModel):
    name: str
    # This makes the key's value differ between two runs of one controller.
    lease: int

    def encoded(self) -> bytes:
        return self.model_dump_json().encode()


class _View(NamedTuple):
    """The election's keys at one moment."""

    holder: _Holder | None
    generation: int
    position: Position | None
    # The values that a campaign depends on.
    values: dict[str, bytes | None]

    @classmethod
    def of(cls, entries: Mapping[str, Entry]) -> Self:
        values = {k: entries[k].value if k in entries else None for k in _CONTESTED}
        holder, generation, position = values.values()
        return cls(
            _Holder.model_validate_json(holder) if holder else None,
            int(generation or 0),
            Position.model_validate_json(position) if position else None,
            values,
        )


_CONTESTED = LEADER, GENERATION, POSITION


@asynccontextmanager
async def open_election(site: Site, store: SqliteStore) -> AsyncIterator["Election"]:
    """Prepare an election, which `win` begins. On exit the lead is handed over or given up."""
    assert site.etcd is not None
    etcd = Gateway(site.etcd)
    try:
        mirror = await Mirror.open(store, etcd, site.config.domains)
        election = Election(site.etcd, etcd, store, mirror)
        try:
            yield election
        finally:
            await election.leave()
    finally:
        await etcd.close()


class Election:
    """Implements `Leadership`, which documents the public methods."""

    describe: Callable[[], Profile]

    def __init__(
        self, access: EtcdAccess, etcd: Gateway, store: SqliteStore, mirror: Mirror
    ) -> None:
        self.name = access.name
        self.generation = 0
        self.leader: str | None = None
        self.unreachable: list[str] = []
        self._etcd, self._store, self._mirror = etcd, store, mirror
        self._presence = Presence(etcd, access.name, access.config.lease)
        # The replica exists from the moment of winning.
        self._replica: EtcdReplica | None = None
        self._won, self._lost = asyncio.Event(), asyncio.Event()
        self._successor: str | None = None
        self._problem: str | None = "etcd has not answered yet"
        # Why the store cannot follow the leader's.
        self._unfit: str | None = None
        self._lease_seen = 0
        self._patient_until = self._ghost_until = math.inf
        self._next_copy = -math.inf
        self._tasks = Tasks()
        self._log = RateLimitedLog(log)

    @property
    def problem(self) -> str | None:
        refused = self._replica and self._replica.problem
        return self._problem or (f"etcd does not take changes: {refused}" if refused else None)

    @property
    def has_lease(self) -> bool:
        is_holder = self._replica is not None and self._replica.leader == self._own_key
        return is_holder and self._presence.is_valid and not self._lost.is_set()

    @property
    def profiles(self) -> Mapping[str, Profile]:
        others = {} if self._problem else self._presence.profiles
        return dict(sorted({**others, self.name: self._profile()}.items()))

    def clock_ahead(self, name: str) -> float | None:
        return self._presence.clocks_ahead.get(name)

    def configure(self, access: EtcdAccess) -> None:
        self._etcd.configure(access)
        self._presence.seconds = access.config.lease

    async def win(self) -> None:
        self._tasks.keep(Job("etcd lease", self._presence.keep, self._presence.seconds))
        self._tasks.keep(Job("election", self._take_part, LOOK_INTERVAL))
        self._tasks.keep(Job("check of etcd's members", self._try_each_member, _MEMBERS_INTERVAL))
        await self._won.wait()

    async def lose(self) -> None:
        await self._lost.wait()

    def hand_over(self, name: str) -> None:
        self._successor = name
        self._end_term(f"it hands over to {name}")

    async def outrank(self, generation: int) -> bool:
        assert self._replica is not None
        higher = max(generation + 1, self.generation)
        with suppress(EtcdError):
            if await self._etcd.write({LEADER: self._own_key}, {GENERATION: b"%d" % higher}):
                log.warning("a switch has seen generation %d, which etcd had forgotten", generation)
                self.generation = self._replica.generation = max(higher, self.generation)
                self._replica.check()
                return True
        self._end_term(f"a switch obeys generation {generation}")
        return False

    async def leave(self) -> None:
        """Send the last changes, and then free the lead or give it to the successor."""
        if self.has_lease or self._successor:
            await self._store.sync()
        await self._tasks.cancel()
        # Without etcd, the lease ends by itself.
        with suppress(EtcdError, TimeoutError):
            async with asyncio.timeout(self._presence.seconds):
                if self._successor and (lease := self._presence.leases.get(self._successor)):
                    theirs = _Holder(name=self._successor, lease=lease).encoded()
                    with suppress(EtcdError):
                        changes, leases = {LEADER: theirs}, {LEADER: lease}
                        await self._etcd.write({LEADER: self._own_key}, changes, leases)
                await self._presence.give_up()

    @property
    def _own_key(self) -> bytes:
        return _Holder(name=self.name, lease=self._presence.lease).encoded()

    def _profile(self) -> Profile:
        profile, brings = self.describe(), 0 if self._replica else len(self._mirror.local.kept)
        problem = self._unfit or profile.problem
        return profile.model_copy(update={"problem": problem, "brings": brings})

    async def _try_each_member(self) -> None:
        while True:
            self.unreachable = await self._etcd.unreachable()
            await asyncio.sleep(_MEMBERS_INTERVAL)

    def _end_term(self, why: str) -> None:
        if not self._lost.is_set():
            log.warning("this controller no longer leads: %s", why)
            self._lost.set()

    async def _take_part(self) -> None:
        while True:
            try:
                problem = await self._look()
            except EtcdError as error:
                problem = f"etcd cannot be used: {error}"
            except ValueError as error:
                why = explain(error) if isinstance(error, ValidationError) else error
                problem = f"the keys below etcd.prefix are not Spillway's: {why}"
            if problem:
                self.leader = self.name if self._replica else None
                self._be_patient()
            if problem and problem != self._problem:
                self._log.warning("%s", printable(problem))
            elif self._problem and not problem:
                log.info("this controller takes part in the election")
            self._problem = problem
            await asyncio.sleep(LOOK_INTERVAL)

    def _be_patient(self) -> None:
        self._patient_until = monotonic() + _PATIENCE * self._presence.seconds
        self._mirror.distrust_revisions()

    async def _look(self) -> str | None:
        """Read the election's keys and act on them. Return why this one can take no part."""
        began, presence = monotonic(), self._presence
        _, [entries] = await self._etcd.read(Listing(ELECTION))
        view = _View.of(entries)
        presence.read(entries, began)
        self.leader = view.holder.name if view.holder else None
        if presence.lease != self._lease_seen:
            self._lease_seen = presence.lease
            self._be_patient()
        if self._replica:
            await self._stay(view, self._replica)
        if not presence.is_valid:
            return self._problem
        if not await presence.publish(self._profile()):
            return f"another controller is named {self.name}; give each its own etcd.name"
        if not self._replica:
            await self._stand_by(view)
        return None

    async def _stay(self, view: _View, replica: EtcdReplica) -> None:
        """Keep the lead, take it back if nobody else has had it, or find the term over."""
        if view.values[LEADER] == self._own_key and view.generation >= self.generation:
            replica.leader, self._ghost_until = self._own_key, math.inf
            if view.position != replica.position:
                replica.check()
        elif view.values[LEADER] == self._own_key:
            await self._campaign(view, self.generation)
        elif view.generation > self.generation or monotonic() > self._ghost_until:
            replica.leader = None
            self._end_term(f"{self.leader or 'another'} has been elected")
        elif view.holder:
            replica.leader = None
            self._ghost_until = min(
                self._ghost_until, monotonic() + _GHOST * self._presence.seconds
            )
        else:
            replica.leader, self._ghost_until = None, math.inf
            if self._presence.is_valid and not self._lost.is_set():
                await self._campaign(view, self.generation)

    async def _stand_by(self, view: _View) -> None:
        mirror = self._mirror
        is_offered = view.values[LEADER] == self._own_key
        if view.holder and not is_offered:
            if mirror.is_ahead(view.position):
                self._be_patient()
            elif mirror.is_behind(view.position) and monotonic() > self._next_copy:
                await self._copy()
            return
        may_lead = is_offered or monotonic() > self._patient_until
        if mirror.follows(view.position):
            if may_lead or monotonic() > self._next_copy:
                await self._copy()
        else:
            self._unfit = None
            may_lead |= mirror.local.led
        if may_lead and not self._unfit and not mirror.is_behind(view.position):
            await self._try_to_win(view)
        elif is_offered:
            await self._etcd.write({LEADER: self._own_key}, {LEADER: None})

    async def _copy(self) -> None:
        began, before = monotonic(), self._unfit
        try:
            await self._mirror.update()
            self._unfit = None
        except (ValueError, StoreError) as error:
            self._unfit = str(error)
            if self._unfit != before:
                log.error("this controller cannot take over: %s", printable(self._unfit))
        self._next_copy = began + max(COPY_INTERVAL, (monotonic() - began) / _COPYING_SHARE)

    async def _try_to_win(self, view: _View) -> None:
        own = self._mirror.local.position
        try:
            values = await self._mirror.values()
        except StoreError as error:
            log.error("this controller cannot take over: %s", error)
            await asyncio.sleep(COPY_INTERVAL)
            return
        generation = max(view.generation, own.generation if own else 0) + 1
        if not await self._campaign(view, generation):
            return
        self._replica = replica = EtcdReplica(self._store, self._etcd, values, self._mirror.local)
        replica.leader, replica.generation = self._own_key, generation
        self.generation, self.leader = generation, self.name
        self._store.replicate_to(replica)
        self._tasks.keep(Job("replication to etcd", replica.run, LOOK_INTERVAL))
        self._won.set()

    async def _campaign(self, view: _View, generation: int) -> bool:
        changes = {LEADER: self._own_key, GENERATION: b"%d" % generation}
        return await self._etcd.write(view.values, changes, {LEADER: self._presence.lease})
