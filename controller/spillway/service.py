"""The life of a shunt: requested, confirmed, renewed, ended, and restored after a restart."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import NoReturn

from spillway import clock, tally, views
from spillway.api.durations import format_duration
from spillway.api.messages import Action, Code, Outcome, Refusal, ShuntRequest
from spillway.config.clients import Role
from spillway.config.schema import Config
from spillway.core import limits
from spillway.core.entries import Entry
from spillway.core.shunts import Key, Shunt
from spillway.core.sight import Sight
from spillway.core.table import Meter
from spillway.drafts import Drafts, draft_of
from spillway.feeds import Feeds
from spillway.holds import Holds
from spillway.journal import Journal
from spillway.live import Live, home_of, homed
from spillway.openflow.connection import Disconnected
from spillway.openflow.dialect import SwitchError
from spillway.openflow.switch import Switch
from spillway.pins import Pins
from spillway.readmission import check_blocks_have_domains, why_not_restored
from spillway.store import Record
from spillway.tasks import Tasks, Turns
from spillway.watch import Watches
from spillway.way_back import WayBack

log = logging.getLogger(__name__)

# The controller ends a shunt this long before the switch would, to read its counters first.
_HEAD_START = 0.1
_CHECKPOINT_BATCH = 25
# Thousands of shunts may end at once. They queue, so that requests get through meanwhile.
_ENDS_AT_ONCE = 8
_HELD_ENDS_AT_ONCE = 32
# A last reading of a shunt's counters costs as much as its removal, and a hold is in a hurry.
_HELD_ENDS_READ = 1000
_OUT_OF_SIGHT = "its control channel has moved to another sensor, or to none"


class Shunts:
    """Operations on one id take turns, in the order in which they arrive; others overlap."""

    def __init__(
        self,
        config: Config,
        switches: Mapping[str, Switch],
        sights: Mapping[str, Sight],
        ways_back: Mapping[str, WayBack],
        journal: Journal,
        holds: Holds,
        on_end: Callable[[str, Outcome, Hashable], None],
    ) -> None:
        self.live: dict[Key, Live] = {}
        # Of those, by domain.
        self.counts: dict[str, Counter[Action]] = defaultdict(Counter)
        self.pins = Pins()
        self.watches = Watches(config.api.watch_grace, self._end_soon)
        self.feeds = Feeds(config, self._end_unreported)
        self.holds = holds
        self._installing: dict[Key, Live] = {}
        self._config = config
        self._switches = switches
        self._sights = sights
        self._ways_back = ways_back
        self._journal = journal
        self._on_end = on_end
        # Blocks have a limit of their own, which a burst of bypasses cannot use up.
        self._rates = {
            (name, blocks): limits.RateLimit(client.rate, client.burst)
            for name, client in config.clients.items()
            for blocks in (False, True)
        }
        self._ending = asyncio.Semaphore(_ENDS_AT_ONCE)
        self._turns = Turns()
        self._tasks = Tasks()

    def restore(self) -> None:
        """Take up the stored shunts, less those that are overdue or that the config now forbids."""
        records = self._journal.live()
        check_blocks_have_domains(self._config, records)
        self.holds.restore()
        for record in records:
            assert record.shunt is not None
            shunt = record.shunt
            age = clock.since(shunt.requested_at, shunt.requested_uptime)
            reason = why_not_restored(self._config, shunt, age) or self.holds.why_held(shunt)
            if reason is None and not self._in_sight(shunt, monotonic()):
                reason = _OUT_OF_SIGHT
            if reason:
                meter = replace(record.meter, complete=False)
                self._journal.end(Record(shunt.key, shunt, meter, time.time(), reason), None)
                continue
            self._take_up(self._prepare(shunt, monotonic() - max(0.0, age), record.meter))
            if shunt.request.watched:
                self.watches.orphan(shunt.key)

    def take_over(self, old: "Shunts", drafts: Drafts) -> None:
        """On a reload, `old` knows the shunts better than the store and the wall clock do."""
        for was in old.live.values():
            entries = draft_of(was.shunt, self._config, drafts).entries
            live = self._prepare(was.shunt, was.began, was.meter, entries)
            live.claim.active_at, live.checkpointed_at = was.claim.active_at, 0.0
            live.later_policy = was.later_policy
            self._take_up(live)

    def check_config(self, config: Config) -> None:
        """Raise `StoreError` if the controller would not start with it."""
        check_blocks_have_domains(config, [live.record for live in self.live.values()])

    async def end_forbidden(self, config: Config, drafts: Drafts) -> None:
        """Before a reload, while their firewalls and their counters are still at hand."""
        for key, live in self.live.items():
            if reason := draft_of(live.shunt, config, drafts).forbidden:
                self._end_soon(key, reason)
        await self.finish_ends()

    async def finish_ends(self) -> None:
        await self._tasks.drain()

    def succeed(self, old: "Shunts") -> None:
        """After a reload, the same streams and feeds vouch for the same shunts."""
        old.retire()
        self.watches, self.feeds = old.watches, old.feeds
        self.watches.reconfigure(self._config.api.watch_grace, self._end_soon)
        self.feeds.reconfigure(self._config, self._end_unreported)
        for domain in self._config.domains:
            self.end_unseen(domain)

    def retire(self) -> None:
        self._tasks.abandon()
        for live in self.live.values():
            if live.timer is not None:
                live.timer.cancel()

    async def stop(self) -> None:
        """Shunts stay in the switch and in the store, for the next start."""
        self.holds.stop()
        await self._tasks.cancel()
        await self.checkpoint()

    def find(self, key: Key) -> Outcome:
        if live := self.live.get(key):
            return views.outcome(live.record, rate=live.rate)
        if record := self._journal.ended(key):
            domain = self._config.domains.get(record.shunt.domain) if record.shunt else None
            unsure = domain is not None and not self._switches[domain.switch].ready
            return views.outcome(record, confirmed=not unsure)
        raise Refusal(Code.NOT_FOUND, f"there is no shunt {key}")

    async def request(self, key: Key, request: ShuntRequest, stream: Hashable = None) -> Outcome:
        """Install a shunt. Asking again changes nothing, and tells how it stands."""
        if request.watched and stream is None:
            raise Refusal(
                Code.INVALID, "watched: needs a stream, which shows that the client lives"
            )
        async with self._turns.take(key):
            if live := self.live.get(key):
                if _effect(live.shunt.request) != _effect(request):
                    raise Refusal(Code.CONFLICT, f"{key} is another shunt; choose a new id")
                if request.policy != live.as_last_asked.request.policy:
                    live.later_policy = request.policy
                    if reason := self.holds.why_held(live.as_last_asked):
                        return await self._end(live, reason, None, stream)
            elif not self._journal.ended(key):
                with tally.installing(key.client, request.action):
                    live = await self._install(key, request)
            if live and request.watched:
                self.watches.adopt(key, stream)
            return self.find(key)

    async def renew(self, key: Key, lifetime: float) -> Outcome:
        """Set the deadline to `lifetime` seconds from now."""
        client = self._config.clients[key.client]
        async with self._turns.take(key):
            if (live := self.live.get(key)) is None:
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
            except Refusal:
                table.move_deadline(live.claim, before)
                live.switch.resend(live.claim)
                raise
            live.shunt = renewed
            self._ways_back[renewed.domain].keep(live)
            self._begin(live)
            return views.outcome(record)

    async def revoke(self, key: Key, actor: str, why: str, stream: Hashable = None) -> Outcome:
        reason = f"{views.REVOKED} {actor}" + (f": {why}" if why else "")
        async with self._turns.take(key):
            if live := self.live.get(key):
                if actor != key.client:
                    self.holds.keep_revoked(live.as_last_asked, live.claim.deadline, actor, why)
                return await self._end(live, reason, actor, stream)
            if actor == key.client and not self._journal.ended(key):
                # The request may still be on its way.
                record = Record(key, None, Meter(), time.time(), reason)
                self._journal.end(record, actor)
                return views.outcome(record)
            return self.find(key)

    def end_all(
        self, covered: Callable[[Live], bool], reason: str, actor: str
    ) -> asyncio.Future[None]:
        """End these, the busiest first, and wait for those among them that are being installed."""
        found = [live for live in self.live.values() if covered(live)]
        found.sort(key=lambda live: live.rate or 0.0, reverse=True)
        queue = enumerate([live for live in self._installing.values() if covered(live)] + found)
        done = asyncio.get_running_loop().create_future()

        async def work() -> None:
            for place, live in queue:
                async with self._turns.take(live.shunt.key):
                    if self.live.get(live.shunt.key) is live:
                        await self._end(live, reason, actor, read=place < _HELD_ENDS_READ)
                # With the switch away, nothing above has to wait.
                await asyncio.sleep(0)

        async def sweep() -> None:
            await asyncio.gather(*(work() for _ in range(_HELD_ENDS_AT_ONCE)))
            done.set_result(None)

        self._tasks.start(sweep())
        return done

    def of_domain(self, name: str) -> list[Live]:
        return [live for live in self.live.values() if live.shunt.domain == name]

    def end_unseen(self, domain: str) -> None:
        """Prefixes are moving: end the watched shunts whose control channel goes with them."""
        now = monotonic()
        for live in self.of_domain(domain):
            if not self._in_sight(live.shunt, now):
                self._end_soon(live.shunt.key, _OUT_OF_SIGHT)

    def rehome(self, domain: str, serving: Collection[str]) -> None:
        """Shunts that copy to a group that is out of service follow their local host."""
        assignment = self._sights[domain].coverage.assignment
        strays = [
            live
            for live in self.live.values()
            if live.shunt.sensor_group not in serving and live.shunt.domain == domain
        ]
        cookies = []
        # Mirrored ones first: the others copy only a close.
        for live in sorted(strays, key=lambda live: not live.shunt.request.mirror):
            if (shunt := homed(live.shunt, live.domain, assignment)) != live.shunt:
                live.shunt, live.checkpointed_at = shunt, 0.0
                cookies += live.rewire()

        async def send() -> None:
            with suppress(Disconnected):
                await strays[0].switch.sync(cookies)

        if cookies:
            self._tasks.start(send())

    def refit(self, switch: Switch) -> None:
        """Fit the shunts to a switch that can do more, or less, than was thought."""
        for key, live in self.live.items():
            if live.switch is switch:
                try:
                    live.check_switch()
                    live.rewire()
                except Refusal as refusal:
                    if live.shunt.action is Action.BLOCK:
                        log.error("block %s is not in force: %s", key, refusal.reason)
                    else:
                        self._end_soon(key, refusal.reason)

    def reconciled(self, switch: Switch, began: float, refused: Mapping[int, SwitchError]) -> None:
        """The switch's counters are fresh as of `began`: end what is idle, or only half there."""
        for key, live in self.live.items():
            timeout = live.shunt.idle_timeout
            if live.switch is switch and timeout and began - live.claim.active_at >= timeout:
                self._end_soon(key, f"idle for {format_duration(timeout)}")
        for cookie, error in refused.items():
            for claim in switch.table.claims_on(cookie):
                # A block is tried again and again, and status shows that the switch refuses it.
                owner = self.live.get(claim.key)
                if owner and owner.shunt.request.action is not Action.BLOCK:
                    self._end_soon(claim.key, f"the switch refused it: {error}")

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

    async def _install(self, key: Key, request: ShuntRequest) -> Live:
        client = self._config.clients[key.client]
        domain = limits.admit(self._config, client, request)
        assignment = self._sights[domain].coverage.assignment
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
        by_operator = client.role is Role.OPERATOR
        self.holds.check_new(shunt, by_operator=by_operator)
        self._spend(shunt)
        live = self._prepare(shunt, monotonic(), Meter())
        live.switch.check_ready()
        live.check_switch()
        self._check_sight(live)
        live.switch.table.check_room(live.claim, client.table_share)
        if live.domain.observe_only:
            self._observe(live.shunt)
        live.switch.table.add(live.claim)
        self._installing[key] = live
        try:
            await live.switch.confirm(live.claim, lambda: self._ways_back[domain].keep(live))
            confirmed_at = time.time()
            self._check_sight(live)
            self.holds.check_new(shunt, by_operator=by_operator)
            live.shunt = replace(live.shunt, installed_at=confirmed_at)
            self._journal.grant(
                live.record, key.client, "installed", f"{live.shunt.action} {request.match}"
            )
        except Refusal:
            await live.switch.withdraw(live.claim)
            # It may have carried a few packets.
            await self._ways_back[domain].prepare(live)
            raise
        finally:
            del self._installing[key]
        self._begin(live)
        return live

    def _observe(self, shunt: Shunt) -> NoReturn:
        """Record what would have been installed, and refuse it."""
        reason = f"not installed, as domain {shunt.domain} is observe-only"
        record = Record(shunt.key, replace(shunt, observed=True), Meter(), time.time(), reason)
        what = f"{shunt.action} {shunt.request.match}"
        self._journal.grant(record, shunt.key.client, "observed", f"would install {what}")
        raise Refusal(Code.OBSERVED, reason)

    def _spend(self, shunt: Shunt) -> None:
        self._rates[shunt.key.client, shunt.request.action is Action.BLOCK].spend(monotonic())

    def _prepare(
        self, shunt: Shunt, began: float, meter: Meter, entries: dict[int, Entry] | None = None
    ) -> Live:
        domain = self._config.domains[shunt.domain]
        if shunt.sensor_group not in domain.sensor_groups:
            shunt = homed(shunt, domain, self._sights[shunt.domain].coverage.assignment)
        return Live(shunt, domain, self._switches[domain.switch], began, meter, entries)

    def _take_up(self, live: Live) -> None:
        live.switch.table.add(live.claim)
        self._ways_back[live.shunt.domain].keep(live)
        self._begin(live)

    def _end_unreported(self, feed: str, why: str) -> None:
        for key, live in self.live.items():
            if live.shunt.request.feed == feed:
                self._end_soon(key, why)

    def _check_sight(self, live: Live) -> None:
        self.feeds.check(live.shunt.key.client, live.shunt.request)
        if not self._in_sight(live.shunt, live.began - live.shunt.request.watched_for):
            raise Refusal(Code.CONFLICT, _OUT_OF_SIGHT)

    def _in_sight(self, shunt: Shunt, since: float) -> bool:
        hosts = shunt.watched_hosts
        return not hosts or self._sights[shunt.domain].is_unbroken(hosts, since)

    def _begin(self, live: Live) -> None:
        if live.shunt.key not in self.live:
            self.pins.add(live)
            self.counts[live.shunt.domain][live.shunt.action] += 1
        self.live[live.shunt.key] = live
        if live.timer is not None:
            live.timer.cancel()
        if (deadline := live.claim.deadline) is not None:
            live.timer = asyncio.get_running_loop().call_later(
                deadline - _HEAD_START - monotonic(),
                lambda: self._end_soon(live.shunt.key, "reached its deadline", deadline),
            )

    def _end_soon(self, key: Key, reason: str, deadline: float | None = None) -> None:
        """With `deadline`, only if no renewal has moved it meanwhile."""

        async def end() -> None:
            async with self._ending, self._turns.take(key):
                if (live := self.live.get(key)) and deadline in (None, live.claim.deadline):
                    await self._end(live, reason)

        self._tasks.start(end())

    async def _end(
        self,
        live: Live,
        reason: str,
        actor: str | None = None,
        stream: Hashable = None,
        *,
        read: bool = True,
    ) -> Outcome:
        key = live.shunt.key
        del self.live[key]
        self.counts[live.shunt.domain][live.shunt.action] -= 1
        self.pins.remove(live)
        self.watches.forget(key)
        if live.timer is not None:
            live.timer.cancel()
        # The store comes first: after a crash, reconciliation then finishes the job.
        record = replace(live.record, ended_at=time.time(), end_reason=reason)
        unread = replace(record, meter=replace(record.meter, complete=False))
        self._journal.end(unread, actor, final=False)
        record = replace(record, warning=await self._ways_back[live.shunt.domain].prepare(live))
        confirmed = await live.switch.withdraw(live.claim, read=read)
        stored = self._journal.amend(record, actor)
        outcome = views.outcome(record, confirmed=confirmed and stored)
        self._on_end(key.client, outcome, stream)
        return outcome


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
