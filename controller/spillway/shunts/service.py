"""The life of a shunt: requested, confirmed, renewed and ended."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from time import monotonic
from typing import NoReturn

from spillway.api.messages import Action, Code, Outcome, Refusal, ShuntRequest
from spillway.api.values import format_duration
from spillway.backends.openflow.switch import Switch
from spillway.config.clients import Role
from spillway.config.schema import Config
from spillway.firewalls.handback import FirewallHandback
from spillway.model.assignment import SensorCoverage
from spillway.model.shunt import ByteCounters, Key, Shunt, ShuntRecord
from spillway.shunts import limits, views
from spillway.shunts.block_width import BlockWidths
from spillway.shunts.endings import Due, Endings
from spillway.shunts.feeds import Feeds
from spillway.shunts.grants import Grants
from spillway.shunts.holds import HoldRegister
from spillway.shunts.live import ActiveShunt, home_of, homed
from spillway.shunts.pins import Pins
from spillway.shunts.watch import Watches
from spillway.storage.journal import Journal
from spillway.util import clock, metrics
from spillway.util.locks import KeyedLock
from spillway.util.rate_limit import RateLimit
from spillway.util.tasks import Tasks

# The controller ends a shunt this long before the switch would, to read its counters first.
_HEAD_START = 0.1
_CHECKPOINT_BATCH = 25
_DEADLINE = "reached its deadline"
OUT_OF_SIGHT = "its control channel has moved to another sensor, or to none"


class ShuntService:
    """Operations on one id take turns, in the order in which they arrive; others overlap."""

    def __init__(
        self,
        config: Config,
        switches: dict[str, Switch],
        journal: Journal,
        holds: HoldRegister,
        on_end: Callable[[str, Outcome, Hashable], None],
    ) -> None:
        self.live: dict[Key, ActiveShunt] = {}
        # Of those, by domain.
        self.counts: dict[str, Counter[Action]] = defaultdict(Counter)
        self.pins = Pins()
        self._widths = BlockWidths()
        self.watches = Watches(config.api.watch_grace, self.end_soon)
        self.feeds = Feeds(config, self.end_unreported)
        self.holds = holds
        self._installing: dict[Key, ActiveShunt] = {}
        self._leaving: dict[Key, ActiveShunt] = {}
        self._config = config
        self.switches = switches
        self.sights = {name: SensorCoverage() for name in config.domains}
        # By domain. The controller adds them before any shunt is resumed or requested.
        self.ways_back: dict[str, FirewallHandback] = {}
        self._journal = journal
        self._grants = Grants(journal, self._check_again, self._begin)
        self._on_end = on_end
        # Blocks have a limit of their own, which a burst of bypasses cannot use up.
        self._rates = {
            (name, blocks): RateLimit(client.rate, client.burst)
            for name, client in config.clients.items()
            for blocks in (False, True)
        }
        self._turns = KeyedLock()
        self.tasks = Tasks()
        self._endings = {name: Endings(self.tasks, self._end_due) for name in config.domains}

    def enter(self, shunt: Shunt, began: float, meter: ByteCounters) -> ActiveShunt:
        """Put a shunt from before a restart or a reload into the table. `resume` must follow."""
        live = self._prepare(shunt, began, meter)
        live.switch.table.add(live.claim)
        self._count(live)
        return live

    def resume(self, live: ActiveShunt) -> None:
        """Tell the firewalls of its deadline, and end it then."""
        self.ways_back[live.shunt.domain].keep(live)
        self._set_timer(live)

    def forget(self, key: Key) -> None:
        """Undo `enter`. Neither the store nor the switch hears of it."""
        if live := self.live.get(key):
            self._uncount(live)
            live.switch.table.release(live.claim)
            live.switch.table.unwanted.clear()

    async def stop(self) -> None:
        """Shunts stay in the switch and in the store, for the next start."""
        self.holds.stop()
        await self.tasks.cancel()
        await self.checkpoint()

    def find(self, key: Key) -> Outcome:
        if live := self.live.get(key):
            confirmed = live.switch.holds(live.claim)
            return views.outcome(live.record, confirmed=confirmed, rate=live.rate)
        if record := self._journal.ended(key):
            return views.outcome(record, confirmed=self._is_gone(record))
        raise Refusal(Code.NOT_FOUND, f"there is no shunt {key}")

    def _is_gone(self, record: ShuntRecord) -> bool:
        """Whether the switch is known to have no entry of a shunt that has ended.

        An id with no shunt may have entries in any switch: they are sent before it is stored.
        """
        return record.key not in self._leaving and all(
            self.switches[domain.switch].settled
            for name, domain in self._config.domains.items()
            if record.shunt is None or record.shunt.domain == name
        )

    async def request(self, key: Key, request: ShuntRequest, stream: Hashable = None) -> Outcome:
        """Install a shunt. Asking again changes nothing, and tells how it stands."""
        if request.watched and stream is None:
            raise Refusal(
                Code.INVALID, "watched: needs a stream, which shows that the client lives"
            )
        async with self._turns.take(key):
            if live := await self._unless_overdue(key):
                if _effect(live.shunt.request) != _effect(request):
                    raise Refusal(Code.CONFLICT, f"{key} is another shunt; choose a new id")
                if request.policy != live.as_last_asked.request.policy:
                    live.later_policy = request.policy
                    if reason := self.holds.why_held(live.as_last_asked):
                        return await self._end(live, reason, None, stream)
            elif not self._journal.ended(key):
                with metrics.installing(key.client, request.action):
                    live = await self._install(key, request)
            if live and request.watched:
                self.watches.adopt(key, stream)
            return await self._once_durable(self.find(key), request)

    async def renew(self, key: Key, lifetime: float) -> Outcome:
        """Set the deadline to `lifetime` seconds from now."""
        client = self._config.clients[key.client]
        async with self._turns.take(key):
            if (live := await self._unless_overdue(key)) is None:
                return self.find(key)
            if live.shunt.lifetime is None:
                raise Refusal(Code.CONFLICT, f"{key} is permanent, and has no deadline to move")
            self.holds.check(live.shunt)
            total = monotonic() - live.began + lifetime
            limits.check_lifetime(client, total)
            live.switch.check_ready()
            self._spend(live.shunt)
            table, before = live.switch.table, live.claim.deadline
            table.move_deadline(live.claim, live.began + total)
            try:
                await live.switch.confirm(live.claim)
                renewed = replace(live.shunt, lifetime=total)
                record = replace(live.record, shunt=renewed)
                self._journal.grant(record, key.client, "renewed", format_duration(lifetime))
            except Exception:
                table.move_deadline(live.claim, before)
                live.switch.resend(live.claim)
                raise
            live.shunt = renewed
            self.resume(live)
            return await self._once_durable(views.outcome(record), renewed.request)

    async def revoke(self, key: Key, actor: str, why: str, stream: Hashable = None) -> Outcome:
        reason = f"{views.REVOKED} {actor}" + (f": {why}" if why else "")
        async with self._turns.take(key):
            if live := self.live.get(key):
                if actor != key.client:
                    limits.check_domain(self._config.clients[actor], live.shunt.domain)
                    self.holds.keep_revoked(live.as_last_asked, live.claim.deadline, actor, why)
                return await self._end(live, reason, actor, stream)
            if actor == key.client and not self._journal.ended(key):
                # The request may still be on its way.
                record = ShuntRecord(key, None, ByteCounters(), time.time(), reason)
                self._journal.end(record, actor)
                return views.outcome(record, confirmed=self._is_gone(record))
            return self.find(key)

    def in_table(self) -> list[ActiveShunt]:
        """With those that are being installed, and those that have ended but not yet left."""
        return [*self._installing.values(), *self._leaving.values(), *self.live.values()]

    async def end_together(
        self, reasons: Mapping[ActiveShunt, str], actor: str | None, *, read: bool
    ) -> None:
        """End some shunts of one domain, or see that whatever is under way has ended them."""
        async with self._turns_of(live.shunt.key for live in reasons):
            left = {lv: why for lv, why in reasons.items() if self.live.get(lv.shunt.key) is lv}
            await self._end_each(left, actor, read=read)

    async def checkpoint(self) -> None:
        """Store the byte counts that have changed."""
        changed = [
            k for k, live in self.live.items() if live.claim.active_at > live.checkpointed_at
        ]
        for start in range(0, len(changed), _CHECKPOINT_BATCH):
            keys = changed[start : start + _CHECKPOINT_BATCH]
            batch = [self.live[key] for key in keys if key in self.live]
            self._journal.checkpoint(live.record for live in batch)
            for live in batch:
                live.checkpointed_at = monotonic()
            await asyncio.sleep(0)
        self._journal.tidy()

    async def _install(self, key: Key, request: ShuntRequest) -> ActiveShunt:
        client = self._config.clients[key.client]
        domain = limits.admit(self._config, client, request)
        assignment = self.sights[domain].coverage.assignment
        shunt = Shunt(
            key,
            request,
            domain,
            sensor_group=home_of(request, self._config.domains[domain], assignment),
            requested_at=time.time(),
            lifetime=limits.lifetime_of(client, request),
            idle_timeout=limits.idle_timeout_of(request),
            requested_uptime=clock.uptime(),
        )
        self._check_holds(shunt)
        self._spend(shunt)
        self._widths.check(shunt, self._config.domains[domain])
        live = self._prepare(shunt, monotonic(), ByteCounters())
        live.switch.check_ready()
        live.check_switch()
        self._check_sight(live)
        live.switch.table.check_room(live.claim, client.table_share)
        if live.domain.observe_only:
            self._observe(live.shunt)
        live.switch.table.add(live.claim)
        self._installing[key] = live
        self._widths.add(shunt, live.domain)
        try:
            await live.switch.confirm(live.claim, lambda: self.ways_back[domain].keep(live))
            live.shunt = replace(live.shunt, installed_at=time.time())
            await self._grants.grant(live)
        except Exception:
            await live.switch.withdraw(live.claim)
            # It may have carried a few packets.
            await self.ways_back[domain].prepare(live)
            raise
        finally:
            self._installing.pop(key, None)
            if key not in self.live:
                self._widths.remove(key)
        return live

    async def _once_durable(self, outcome: Outcome, request: ShuntRequest) -> Outcome:
        """A block is confirmed once it is on the disk. Losing a bypass to a power cut is safe."""
        if request.action is not Action.BLOCK or await self._journal.sync():
            return outcome
        return outcome.model_copy(update={"confirmed": False})

    def _check_again(self, live: ActiveShunt) -> None:
        """What may have changed while the switch was at work."""
        self._check_sight(live)
        self._check_holds(live.shunt)

    def _check_holds(self, shunt: Shunt) -> None:
        role = self._config.clients[shunt.key.client].role
        self.holds.check_new(shunt, by_operator=role is Role.OPERATOR)

    def _observe(self, shunt: Shunt) -> NoReturn:
        """Record what would have been installed, and refuse it."""
        reason = f"not installed, as domain {shunt.domain} is observe-only"
        record = ShuntRecord(
            shunt.key, replace(shunt, observed=True), ByteCounters(), time.time(), reason
        )
        what = f"{shunt.action} {shunt.request.match}"
        self._journal.grant(record, shunt.key.client, "observed", f"would install {what}")
        raise Refusal(Code.OBSERVED, reason)

    def _spend(self, shunt: Shunt) -> None:
        self._rates[shunt.key.client, shunt.request.action is Action.BLOCK].spend(monotonic())

    def _prepare(self, shunt: Shunt, began: float, meter: ByteCounters) -> ActiveShunt:
        domain = self._config.domains[shunt.domain]
        if shunt.action is not Action.BLOCK and shunt.sensor_group not in domain.sensor_groups:
            shunt = homed(shunt, domain, self.sights[shunt.domain].coverage.assignment)
        return ActiveShunt(shunt, domain, self.switches[domain.switch], began, meter)

    def end_unreported(self, feed: str, why: str) -> None:
        for key, live in self.live.items():
            if live.shunt.request.feed == feed:
                self.end_soon(key, why)

    def _check_sight(self, live: ActiveShunt) -> None:
        self.feeds.check(live.shunt.key.client, live.shunt.request)
        if not self.in_sight(live.shunt, live.began - live.shunt.request.watched_for):
            raise Refusal(Code.CONFLICT, OUT_OF_SIGHT)

    def in_sight(self, shunt: Shunt, since: float) -> bool:
        hosts = shunt.watched_hosts
        return not hosts or self.sights[shunt.domain].is_unbroken(hosts, since)

    def _begin(self, live: ActiveShunt) -> None:
        del self._installing[live.shunt.key]
        self._count(live)
        self._set_timer(live)

    def _count(self, live: ActiveShunt) -> None:
        self.live[live.shunt.key] = live
        self.pins.add(live)
        self._widths.add(live.shunt, live.domain)
        self.counts[live.shunt.domain][live.shunt.action] += 1

    def _uncount(self, live: ActiveShunt) -> None:
        del self.live[live.shunt.key]
        self.pins.remove(live)
        self._widths.remove(live.shunt.key)
        self.counts[live.shunt.domain][live.shunt.action] -= 1

    def _set_timer(self, live: ActiveShunt) -> None:
        if live.timer is not None:
            live.timer.cancel()
        if (deadline := live.claim.deadline) is not None:
            live.timer = asyncio.get_running_loop().call_later(
                deadline - _HEAD_START - monotonic(),
                lambda: self.end_soon(live.shunt.key, _DEADLINE, deadline),
            )

    def end_soon(self, key: Key, reason: str, deadline: float | None = None) -> None:
        """With `deadline`, only if no renewal has moved it meanwhile."""
        if live := self.live.get(key):
            self._endings[live.shunt.domain].add(key, Due(reason, deadline))

    async def _end_due(self, batch: Mapping[Key, Due], read: bool) -> None:
        async with self._turns_of(batch):
            reasons = {
                live: due.reason
                for key, due in batch.items()
                if (live := self.live.get(key)) and due.deadline in (None, live.claim.deadline)
            }
            await self._end_each(reasons, None, read=read)

    async def _unless_overdue(self, key: Key) -> ActiveShunt | None:
        """The live shunt. One that is past its deadline, and only queued to end, ends now."""
        live = self.live.get(key)
        if live and live.claim.deadline is not None and live.claim.deadline <= monotonic():
            await self._end(live, _DEADLINE)
        return self.live.get(key)

    def _turns_of(self, keys: Iterable[Key]) -> AbstractAsyncContextManager[None]:
        """In order, or two callers could each wait for a turn that the other has."""
        return self._turns.take_all(sorted(keys))

    async def _end(
        self, live: ActiveShunt, reason: str, actor: str | None = None, stream: Hashable = None
    ) -> Outcome:
        [outcome] = await self._end_each({live: reason}, actor, stream)
        return outcome

    async def _end_each(
        self,
        reasons: Mapping[ActiveShunt, str],
        actor: str | None,
        stream: Hashable = None,
        *,
        read: bool = True,
    ) -> list[Outcome]:
        """They are of one domain, and share each write to the store and each barrier."""
        if not reasons:
            return []
        lives, now = list(reasons), time.time()
        switch, way_back = lives[0].switch, self.ways_back[lives[0].shunt.domain]
        for live in lives:
            self._take_off(live)
        records = [ShuntRecord(lv.shunt.key, lv.shunt, lv.meter, now, reasons[lv]) for lv in lives]
        claims = [live.claim for live in lives]
        try:
            try:
                # The store comes first: after a crash, reconciliation then finishes the job.
                self._journal.begin_ends(records, actor)
                warnings = await way_back.prepare(*lives)
            except Exception:
                await switch.withdraw(*claims, read=False)
                raise
            confirmed = await switch.withdraw(*claims, read=read)
        finally:
            for live in lives:
                del self._leaving[live.shunt.key]
        records = [
            replace(r, warning=w) if w else r for r, w in zip(records, warnings, strict=True)
        ]
        confirmed &= self._journal.finish_ends(records, actor)
        if confirmed and actor is not None:
            confirmed = await self._journal.sync()
        outcomes = [views.outcome(record, confirmed=confirmed) for record in records]
        for record, outcome in zip(records, outcomes, strict=True):
            self._on_end(record.key.client, outcome, stream)
        return outcomes

    def _take_off(self, live: ActiveShunt) -> None:
        key = live.shunt.key
        self._leaving[key] = live
        self._uncount(live)
        self.watches.forget(key)
        if live.timer is not None:
            live.timer.cancel()


def _effect(request: ShuntRequest) -> tuple[object, ...]:
    """What a retry must repeat. Its lifetime will have shrunk, and its labels may differ."""
    return (
        request.action,
        request.match,
        request.domain,
        request.mirror,
        request.watched,
        request.feed,
        request.permanent,
    )
