"""The `Enforcer` of a sensor-only domain.

Any sensor may see a flow, so each one's filter gets every shunt. A sensor whose agent is away does
not stop the others from getting it: it only goes on reading the flow. Until that sensor has caught
up, the shunt is not confirmed.
"""

import asyncio
from collections.abc import Awaitable, Collection, Mapping
from time import monotonic

from spillway.api.messages import Action, Code, Flow, Refusal
from spillway.api.sensor import entry_of
from spillway.backends.xdp.filter import Filter, refusals
from spillway.backends.xdp.table import Claim, Table
from spillway.interfaces.backend import DeviceListener
from spillway.model.shunt import ByteCounters, Key, Shunt, ends_of
from spillway.model.topology import DomainConfig


class XdpEnforcer:
    """Its interface describes the methods. A shunt's counters add up what every filter drops."""

    def __init__(self, listener: DeviceListener) -> None:
        self.filters: dict[str, Filter] = {}
        self._listener = listener
        self._table = Table()
        self._removals = 0

    def configure(self, domain: DomainConfig, sensors: Collection[str]) -> None:
        self._domain, before = domain, self.filters
        self.filters = {
            name: before.get(name) or Filter(name, self._table, self._reconciled)
            for name in sensors
        }
        for name in before.keys() - self.filters.keys():
            before[name].disconnect("it is no longer a sensor of its domain")

    @property
    def ready(self) -> bool:
        return all(each.ready for each in self.filters.values())

    @property
    def settled(self) -> bool:
        return self.ready and not self._removals

    def check_ready(self) -> None:
        if not self._reachable():
            raise self._unavailable()

    def check(self, shunt: Shunt) -> None:
        if shunt.action is not Action.WHITELIST:
            raise Refusal(
                Code.FORBIDDEN, f"a sensor's filter sees only copies, and cannot {shunt.action}"
            )

    def check_room(self, shunt: Shunt, share: float) -> None:
        self._table.check_room(shunt.key.client, share)

    def add(
        self, shunt: Shunt, deadline: float | None, counters: ByteCounters, share: float | None
    ) -> None:
        flow = shunt.request.match
        assert isinstance(flow, Flow)
        assert deadline is not None
        claim = Claim(shunt.key, entry_of(flow), deadline, counters, self._local_end(flow))
        if share is not None:
            self.check_room(shunt, share)
            for each in self.filters.values():
                # What the entry has dropped so far is not this shunt's.
                if counts := each.entries.get(claim.entry):
                    claim.start_from(each.name, counts)
        self._table.add(claim)

    def move_deadline(self, key: Key, deadline: float | None) -> None:
        assert deadline is not None
        self._table.claims[key].deadline = deadline

    async def install(self, key: Key) -> None:
        claim, confirmed = self._table.claims[key], False
        sent = {each.name: each.send([claim.entry]) for each in self._reachable()}
        for name, reports in sent.items():
            for report in filter(None, await reports):
                for error in refusals(name, report).values():
                    raise Refusal(Code.TABLE_FULL, error)
                confirmed = True
        if not confirmed:
            raise self._unavailable()
        if claim.deadline <= monotonic():
            raise Refusal(Code.CONFLICT, "its lifetime was over before it could be sent")

    def update(self, shunts: Collection[Shunt]) -> Awaitable[object]:
        for shunt in shunts:
            assert isinstance(shunt.request.match, Flow)
            self._table.claims[shunt.key].local = self._local_end(shunt.request.match)
        return asyncio.gather()

    async def remove(self, keys: Collection[Key], *, read: bool) -> bool:
        """Each report has the last counts at no cost, so they are read whatever `read` says."""
        claims, confirmed = list(map(self._table.release, keys)), self.ready
        entries = {claim.entry for claim in claims}
        sent = {each.name: each.send(entries) for each in self._reachable()}
        self._removals += 1
        try:
            answers = {name: await reports for name, reports in sent.items()}
        finally:
            self._removals -= 1
        for name, reports in answers.items():
            confirmed &= None not in reports
            last = {e: counts for r in reports if r for e, counts in r.counts.items()}
            for claim in claims:
                if claim.entry in last:
                    claim.observe(name, last[claim.entry])
                else:
                    claim.lose(name)
        for claim in claims:
            claim.counters.complete &= confirmed
        return confirmed

    def is_installed(self, key: Key) -> bool:
        claim = self._table.claims.get(key)
        filters = self.filters.values()
        return claim is not None and all(f.ready and claim.entry in f.entries for f in filters)

    def rate(self, key: Key) -> float | None:
        if (claim := self._table.claims.get(key)) is None:
            return None
        rates = [each.rate_of(claim.entry) for each in self.filters.values()]
        return None if None in rates else sum(filter(None, rates), 0.0)

    def rate_freed(self, keys: Collection[Key], leaving: Collection[Key]) -> float:
        return sum(
            each.rate_of(entry) or 0.0
            for entry in {self._table.claims[key].entry for key in keys}
            if all(claim.key in leaving for claim in self._table.claims_on(entry))
            for each in self.filters.values()
        )

    def _reachable(self) -> list[Filter]:
        return [each for each in self.filters.values() if each.reachable]

    def _unavailable(self) -> Refusal:
        return Refusal(Code.UNAVAILABLE, "no sensor's agent is connected")

    def _local_end(self, flow: Flow) -> int:
        local, remote = ends_of(flow, self._domain)
        return int(local.host.packed > remote.host.packed)

    def _reconciled(self, refused: Mapping[str, str]) -> None:
        read_at = min(each.read_at for each in self._reachable())
        claims_on = self._table.claims_on
        shunts = {claim.key: why for entry, why in refused.items() for claim in claims_on(entry)}
        self._listener.reconciled(read_at, shunts)
