"""A shunt while it is in a switch's table."""

import asyncio
from dataclasses import dataclass, field, replace
from time import monotonic

from spillway.api.holds import Target
from spillway.api.messages import Action, Flow, ShuntRequest
from spillway.backends.openflow.entries import Entry
from spillway.backends.openflow.shunt_entries import shunt_entries
from spillway.backends.openflow.switch import Switch
from spillway.backends.openflow.table import Claim
from spillway.model.assignment import Assignment
from spillway.model.capabilities import check_switch
from spillway.model.hold import covers
from spillway.model.shunt import ByteCounters, Shunt, ShuntRecord, action_in, ends_of
from spillway.model.topology import DomainConfig


@dataclass(eq=False)
class ActiveShunt:
    shunt: Shunt
    domain: DomainConfig
    switch: Switch
    # The monotonic time at which its lifetime began. The wall clock may be stepped.
    began: float
    meter: ByteCounters
    claim: Claim = field(init=False)
    timer: asyncio.TimerHandle | None = None
    checkpointed_at: float = field(init=False)
    # The policy that its client last named, if that is no longer the one it began under.
    later_policy: str | None = None

    def __post_init__(self) -> None:
        shunt = self.shunt
        if action_in(self.domain, shunt.action) is not shunt.action:
            self.shunt = replace(shunt, downgraded=True)
        deadline = None if shunt.lifetime is None else self.began + shunt.lifetime
        self.checkpointed_at = now = monotonic()
        self.claim = Claim(shunt.key, self._entries(), deadline, now, self.meter)

    @property
    def record(self) -> ShuntRecord:
        return ShuntRecord(self.shunt.key, self.shunt, self.meter)

    @property
    def rate(self) -> float | None:
        return self.claim.rate if self.switch.ready else None

    @property
    def as_last_asked(self) -> Shunt:
        if self.later_policy is None:
            return self.shunt
        request = self.shunt.request.model_copy(update={"policy": self.later_policy})
        return replace(self.shunt, request=request)

    def falls_under(self, target: Target) -> bool:
        return covers(target, self.shunt.request) or covers(target, self.as_last_asked.request)

    def check_switch(self) -> None:
        check_switch(self.shunt, self.switch.config, self.switch.found)

    def rewire(self) -> list[int]:
        """Make its entries anew, and return the cookies of those that the switch must be sent."""
        before, entries = self.claim.entries, self._entries()
        self.switch.table.rewire(self.claim, entries)
        return [cookie for cookie in before | entries if before.get(cookie) != entries.get(cookie)]

    def _entries(self) -> dict[int, Entry]:
        entries = shunt_entries(self.shunt, self.domain, tcp_flags=self.switch.able.tcp_flags)
        return {entry.cookie: entry for entry in entries}


def homed(shunt: Shunt, domain: DomainConfig, assignment: Assignment) -> Shunt:
    """The shunt, with its copies going to the group that its local host has now."""
    home = home_of(shunt.request, domain, assignment)
    return shunt if home == shunt.sensor_group else replace(shunt, sensor_group=home)


def home_of(request: ShuntRequest, domain: DomainConfig, assignment: Assignment) -> str | None:
    if request.action is Action.BLOCK or not isinstance(request.match, Flow):
        return None
    return assignment.group_of(ends_of(request.match, domain)[0].host)
