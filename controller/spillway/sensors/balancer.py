"""One domain's balancer at work: it reads, asks the core, and takes the switch there in steps."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from time import monotonic

from spillway.api.messages import Code, Load, Refusal
from spillway.api.values import IPNetwork
from spillway.backends.openflow.connection import Disconnected
from spillway.backends.openflow.default_paths import default_entries, fixed_entries, piece_entries
from spillway.backends.openflow.domain_rates import SensorRates
from spillway.backends.openflow.standing_state import Standing
from spillway.backends.openflow.switch import Switch
from spillway.backends.openflow.writer import BLOCKS_FIRST
from spillway.interfaces.store import SensorRecord
from spillway.model.assignment import (
    NO_GROUP,
    Coverage,
    SensorCoverage,
    Step,
    carry_over,
    even_split,
    steps,
)
from spillway.model.topology import DomainConfig
from spillway.sensors import rounds
from spillway.sensors.health import Health
from spillway.shunts import upkeep
from spillway.shunts.service import ShuntService
from spillway.storage.journal import Journal
from spillway.util.tasks import report

log = logging.getLogger(__name__)

# How often, at the least, it looks for silent sensors and for groups that may come back.
_TICK = 1.0


class Balancer:
    """`balance` is where the assignment should go, and `sight` has what the table says now."""

    def __init__(
        self,
        name: str,
        domain: DomainConfig,
        switch: Switch,
        sight: SensorCoverage,
        shunts: ShuntService,
        journal: Journal,
    ) -> None:
        self.name = name
        self.domain = domain
        self.switch = switch
        self.sight = sight
        # Why the switch refused the last change, if it did.
        self.refusal: str | None = None
        self._shunts = shunts
        self._journal = journal
        self._wake = asyncio.Event()
        self._turn = asyncio.Lock()
        self._retry_at = self._changed_at = -math.inf
        self._restore(journal.domain(name))
        self._meters = SensorRates(domain, switch.table, sight.coverage.assignment)
        switch.table.put_defaults(default_entries(domain, sight.coverage))
        self.standing = Standing(domain, switch, sight)

    async def run(self) -> None:
        settings = self.domain.balancer
        tick = min(_TICK, settings.interval, settings.silence / 4, settings.hold_down)
        due = monotonic() + settings.interval
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(tick, due - monotonic())):
                    await self._wake.wait()
            self._wake.clear()
            async with self._turn:
                await self._converge()
            if monotonic() >= due:
                due = monotonic() + settings.interval
                await self.take_round()

    async def take_round(self) -> None:
        async with self._turn:
            self._plan()
            await self._converge()

    def ports_changed(self) -> None:
        if cut_off := self.health.see_ports(self.switch.port_is_up, monotonic()):
            # The last group keeps its prefixes even with its port down, but sees none of them.
            self.sight.interrupt(cut_off)
            upkeep.end_unseen(self._shunts, self.name)
        self._wake.set()

    def reconciled(self) -> None:
        self.standing.read()
        self._wake.set()

    def report(self, sensor: str, process: str, load: Load) -> None:
        first = sensor not in self.health.reporting
        self.health.report(sensor, process, load, monotonic())
        if first:
            self._journal.note_domain(self._record())

    async def drain(self, group: str, actor: str, *, drained: bool) -> bool:
        """Take a group out of service or give it back, and say if the switch has followed."""
        if group not in self.domain.sensor_groups:
            known = ", ".join(self.domain.sensor_groups)
            raise Refusal(
                Code.NOT_FOUND, f"there is no sensor group {group}; {self.name} has {known}"
            )
        if not drained and group not in self.domain.enabled_groups:
            raise Refusal(Code.CONFLICT, f"sensor group {group} is disabled in the config")
        record = self._record()
        if drained:
            record.drained[:] = sorted({*record.drained, group})
            self._journal.order(record, actor, "drained", f"sensor group {group}")
            self.health.drained.add(group)
        else:
            sensors = self.domain.sensor_groups[group].sensors
            record.drained[:] = [name for name in record.drained if name != group]
            record.reporting[:] = [name for name in record.reporting if name not in sensors]
            self._journal.order(record, actor, "restored", f"sensor group {group}")
            self.health.restore(group)
        async with self._turn:
            return await self._converge()

    def _restore(self, stored: SensorRecord | None) -> None:
        domain, now = self.domain, monotonic()
        assignment = (
            carry_over(stored.coverage.assignment, domain) if stored else even_split(domain)
        )
        self.balance = rounds.begin(assignment, domain, working=stored is None)
        self.health = Health(domain, self.balance.warmth, now)
        self._moved_at = stored.moved_at if stored else 0.0
        if stored:
            self.health.drained = domain.sensor_groups.keys() & stored.drained
            self.health.expect(stored.reporting, now)
            self.sight.begin(stored.coverage, min(now, now - (time.time() - stored.moved_at)))
        self.balance = rounds.with_groups(self.balance, self.health.serving(now), domain)
        coverage = Coverage(self.balance.assignment, self._default_group())
        if stored is None:
            self.sight.begin(coverage, -math.inf)
        elif coverage != stored.coverage:
            self.sight.move(coverage)
            self._moved_at = time.time()
        self._journal.note_domain(self._record())

    def _record(self) -> SensorRecord:
        drained = sorted(self.health.drained)
        return SensorRecord(
            self.name, self.sight.coverage, self._moved_at, drained, self.health.reporting
        )

    def _default_group(self) -> str:
        """The configured one, once it is in full service. Failing that, the one that it is now."""
        warmth, present = self.balance.warmth, self.sight.coverage.default_group
        home = self.domain.default_group or min(self.domain.enabled_groups, default=NO_GROUP)
        if warmth.get(home) == 1:
            return home
        return (
            present if present in warmth else max(warmth, key=warmth.__getitem__, default=NO_GROUP)
        )

    def _plan(self) -> None:
        assignment = self.sight.coverage.assignment
        if not self.switch.ready or assignment != self.balance.assignment:
            return
        self._rehome()
        if not (rates := self._meters.piece_rates(assignment)):
            return
        fixed = self._meters.fixed_rates(self.balance.warmth)
        loads = self.health.take_loads(self._changed_at, monotonic())
        reading = rounds.Reading(rates, fixed, loads, self._pinned())
        try:
            self.balance = rounds.next_round(self.balance, reading, self.domain)
        except Exception as error:
            # Whatever went wrong with the arithmetic, failed sensors must still be left.
            report("a round of balancing", error, self.name)

    def _rehome(self) -> None:
        upkeep.rehome(self._shunts, self.name, self.sight.coverage.assignment, self.balance.warmth)

    def _pinned(self) -> set[IPNetwork]:
        hosts = self._shunts.pins.of_domain(self.name)
        return {
            piece.prefix for piece in map(self.sight.coverage.assignment.piece_of, hosts) if piece
        }

    async def _converge(self) -> bool:
        """Step by step, since a port may go down between any two. Say if it got all the way."""
        while self.switch.steerable:
            if self.switch.ready:
                self.sight.confirm(monotonic())
            left = self._review_groups()
            if monotonic() < self._retry_at and not left:
                return False
            present, default_group = self.sight.coverage, self._default_group()
            step = next(
                steps(present.assignment, self.balance.assignment, self.domain.budget), None
            )
            if step is None and default_group == present.default_group:
                if left:
                    # It had no prefix, but may have had shunts.
                    self._rehome()
                return self.switch.ready
            if not await self._take(step or Step([], []), default_group):
                return False
            self._rehome()
        return False

    def _review_groups(self) -> bool:
        """Follow the groups' health, and say if one has left."""
        now, before = monotonic(), self.balance.warmth.keys()
        if (serving := self.health.serving(now)) == before:
            return False
        for name in sorted(before - serving):
            log.warning(
                "domain %s: sensor group %s is %s", self.name, name, self.health.state(name, now)
            )
        for name in sorted(serving - before):
            log.info("domain %s: sensor group %s is in service", self.name, name)
        self.balance = rounds.with_groups(self.balance, serving, self.domain)
        return bool(before - serving)

    async def _take(self, step: Step, default_group: str) -> bool:
        """Add, wait for the switch, and only then delete: no packet goes uncopied meanwhile."""
        before = self.sight.coverage
        try:
            if errors := await self._change(step, default_group):
                self.refusal = f"the switch refused a change of the assignment: {errors}"
                log.error("domain %s: %s", self.name, self.refusal)
                self._retry_at = monotonic() + self.domain.balancer.interval
                await self._change(Step(step.remove, step.add), before.default_group, undo=True)
                self.balance = rounds.fall_back(self.balance, before.assignment, self.domain)
                return False
        except Disconnected:
            # The table has the change, and the next reconciliation carries it out.
            return False
        self.refusal = None
        return True

    async def _change(self, step: Step, default_group: str, *, undo: bool = False) -> str | None:
        domain, table, before = self.domain, self.switch.table, self.sight.coverage
        entries = [entry for piece in step.add for entry in piece_entries(domain, piece)]
        if default_group != before.default_group:
            entries += fixed_entries(domain, default_group)
        old = {entry.cookie for piece in step.remove for entry in piece_entries(domain, piece)}
        old -= {entry.cookie for entry in entries}
        after = Coverage(step.applied_to(before.assignment), default_group)
        cookies = table.put_defaults(entries)
        if step.changes_groups or default_group != before.default_group:
            self.sight.move(after)
            self._moved_at, self._changed_at = time.time(), monotonic()
            upkeep.end_unseen(self._shunts, self.name)
        else:
            self.sight.coverage = after
        cookies += self.standing.follow()
        self._journal.note_domain(self._record())
        try:
            refused = await self.switch.sync(cookies)
        except Disconnected:
            table.drop_defaults(old)
            raise
        # A standing bypass that waits for the blocks is added by a later reconciliation.
        if (
            errors := [error for error in refused.values() if error is not BLOCKS_FIRST]
        ) and not undo:
            return str(min(errors))
        table.drop_defaults(old)
        await self.switch.sync(list(old))
        return None
