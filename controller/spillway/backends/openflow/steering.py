"""Keep one domain's default paths, cluster routes and standing bypasses in an OpenFlow switch."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field

from spillway.api.status import PathRates, StandingStatus
from spillway.backends.openflow import default_paths as paths
from spillway.backends.openflow.connection import Pending
from spillway.backends.openflow.domain_rates import SensorRates, path_rates
from spillway.backends.openflow.entries import Direction, Entry
from spillway.backends.openflow.groups import group_of, member_ports, routes
from spillway.backends.openflow.shunt_entries import (
    exception_entries,
    lets_syns_in,
    standing_entries,
)
from spillway.backends.openflow.switch import Switch
from spillway.backends.openflow.writer import BLOCKS_FIRST
from spillway.interfaces.steering import DeviceLost
from spillway.model.assignment import Assignment, Coverage, Step
from spillway.model.capabilities import Capabilities
from spillway.model.slots import SlotAssignment
from spillway.model.standing import StandingBypass
from spillway.model.topology import DomainConfig
from spillway.util.tasks import Tasks

# A switch's counters move in steps of up to half a second, so a rate needs this long a span.
_SHORTEST_SPAN = 2.0


@dataclass
class _Standing:
    """The state of one standing bypass."""

    # Why it is suspended, if it is.
    suspended: str | None = None
    group: str | None = None
    # The entries are None until they have first been made.
    entries: list[Entry] | None = None
    octets: dict[Direction, int] = field(default_factory=lambda: dict.fromkeys(Direction, 0))
    rate: float = 0.0


class OpenFlowSteering:
    """The `Steering` of one domain. Its interface describes the methods."""

    coverage: Coverage

    def __init__(self, domain: DomainConfig, switch: Switch) -> None:
        self._tasks = Tasks()
        self.configure(domain, switch)

    def configure(self, domain: DomainConfig, switch: Switch) -> None:
        """Take up a config. The switch's table has just dropped its default entries."""
        self._domain, self._switch, self._table = domain, switch, switch.table
        self._slots: SlotAssignment | None = None
        self._standing = {name: _Standing() for name in domain.standing_bypasses}
        self._member_cookies = {
            name: [entry.cookie for entry in paths.out_of_firewall(domain, member)]
            for name, member in (domain.cluster.members.items() if domain.cluster else ())
        }

    @property
    def steerable(self) -> bool:
        return self._switch.steerable

    @property
    def ready(self) -> bool:
        return self._switch.ready

    @property
    def capabilities(self) -> Capabilities:
        return self._switch.capabilities

    def port_is_up(self, number: int) -> bool:
        return self._switch.port_is_up(number)

    def port_is_down(self, number: int) -> bool:
        return self._switch.port_is_down(number)

    def capabilities_changed(self) -> None:
        """Make the entries again that depend on what the switch can do."""
        self._route_slots()
        for state in self._standing.values():
            self._table.drop_defaults(entry.cookie for entry in state.entries or ())
            state.entries = None
        self._update_standing()

    def set_coverage(self, coverage: Coverage) -> None:
        self.coverage = coverage
        self._rates = SensorRates(self._domain, self._table, coverage.assignment)
        self._table.put_defaults(paths.default_entries(self._domain, coverage))
        self._update_standing()

    async def move_prefixes(self, step: Step, default_group: str, *, undo: bool) -> str | None:
        domain, table = self._domain, self._table
        entries = [entry for piece in step.add for entry in paths.piece_entries(domain, piece)]
        if default_group != self.coverage.default_group:
            entries += paths.fixed_entries(domain, default_group)
        old = {e.cookie for piece in step.remove for e in paths.piece_entries(domain, piece)}
        old -= {entry.cookie for entry in entries}
        self.coverage = Coverage(step.applied_to(self.coverage.assignment), default_group)
        try:
            refused = await self._switch.sync(table.put_defaults(entries) + self._update_standing())
        except DeviceLost:
            table.drop_defaults(old)
            raise
        # A standing bypass that waits for the blocks is added by a later reconciliation.
        errors = [error for error in refused.values() if error is not BLOCKS_FIRST]
        if errors and not undo:
            return str(min(errors))
        table.drop_defaults(old)
        await self._switch.sync(list(old))
        return None

    def set_slots(self, slots: SlotAssignment) -> Awaitable[bool]:
        # The first slots after a start or a reload go out with reconciliation.
        first, self._slots = self._slots is None, slots
        cookies = self._route_slots()
        groups = None if first else self._switch.push_groups()
        return self._tasks.start(self._send_slots([] if first else cookies, groups))

    def suspend_standing(self, why: Callable[[StandingBypass], str | None]) -> Awaitable[object]:
        return self._switch.send_soon(self._update_standing(why))

    def standing_bypasses(self) -> list[StandingStatus]:
        return [self._standing_status(name, state) for name, state in self._standing.items()]

    def standing_with(self, cookie: int) -> str | None:
        """Return the name of the standing bypass that has this entry, if any."""
        for name, state in self._standing.items():
            if any(entry.cookie == cookie for entry in state.entries or ()):
                return name
        return None

    def count_standing(self) -> None:
        """Take the standing bypasses' counts from a fresh reading of the switch."""
        rates = self._table.rates
        for state in self._standing.values():
            present = [entry for entry in state.entries or () if self._table.wanted(entry.cookie)]
            for way in Direction:
                state.octets[way] = sum(
                    rates.count(e.cookie) for e in present if e.counts_as is way
                )
            if (rate := rates.take([e.cookie for e in present], _SHORTEST_SPAN)) is not None:
                state.rate = rate

    def piece_rates(self, assignment: Assignment) -> list[float | None]:
        return self._rates.piece_rates(assignment)

    def fixed_rates(self, groups: Iterable[str]) -> dict[str, float]:
        return self._rates.fixed_rates(groups)

    def member_rates(self) -> dict[str, float]:
        rates = {
            name: self._table.rates.take(list(filter(self._table.wanted, cookies)), _SHORTEST_SPAN)
            for name, cookies in self._member_cookies.items()
        }
        return {name: rate for name, rate in rates.items() if rate is not None}

    def path_rates(self) -> PathRates | None:
        ways = self._table.traffic.rates() if self.ready else None
        return None if ways is None else path_rates(self._domain, ways, self._table.groups)

    def outside_bytes(self) -> int:
        entries = paths.outside_entries(self._domain, self.coverage.default_group)
        return sum(self._table.rates.count(entry.cookie) for entry in entries)

    def _route_slots(self) -> list[int]:
        """Make the table follow the slots, and return the cookies of the entries that change."""
        if self._slots is None:
            return []
        if groups := self.capabilities.groups:
            for place, port in member_ports(self._slots, self._domain).items():
                self._table.groups[group_of(self._domain, *place).id] = port
        return self._table.reroute(routes(self._slots, self._domain, groups=groups))

    async def _send_slots(self, cookies: list[int], groups: Pending | None) -> bool:
        try:
            errors = await self._switch.sync(cookies, failover=True)
            return not errors and not (groups and (await groups.reply()).errors)
        except DeviceLost:
            return False

    def _update_standing(
        self, why: Callable[[StandingBypass], str | None] | None = None
    ) -> list[int]:
        """Make the standing bypasses follow the coverage and `why`. Return the changed cookies."""
        domain, table, changed = self._domain, self._table, []
        for name, bypass in domain.standing_bypasses.items():
            state, group = self._standing[name], self.coverage.assignment.group_of(bypass.host)
            before = state.group, state.suspended is None
            state.group, state.suspended = group, why(bypass) if why else state.suspended
            if state.entries is not None and before == (group, state.suspended is None):
                continue
            # The exceptions act as the default path does, so they can stay during a suspension.
            changed += table.put_defaults(exception_entries(bypass.host, domain, group))
            if state.suspended is None:
                state.entries = list(standing_entries(bypass, domain, self.capabilities, group))
                changed += table.put_defaults(state.entries)
            else:
                cookies = [entry.cookie for entry in state.entries or ()]
                table.drop_defaults(cookies)
                changed += cookies
                self._standing[name] = _Standing(state.suspended, group, [])
        return changed

    def _standing_status(self, name: str, state: _Standing) -> StandingStatus:
        bypass, entries = self._domain.standing_bypasses[name], state.entries or []
        lacking = sum(self._table.wanted(entry.cookie) is None for entry in entries)
        problem = None
        if lets_syns_in(bypass, self._domain, self.capabilities):
            problem = "it is left out: the switch does not match TCP flags, and allow_syn is off"
        elif lacking:
            problem = f"OpenFlow 1.0 cannot match {lacking} of its {len(entries)} entries"
        elif entries and (switch := self._switch.status()).state != "ready":
            problem = f"switch {switch.name} is {switch.state}, and may not hold its entries"
        return StandingStatus(
            name=name,
            host=str(bypass.host),
            proto=bypass.proto,
            ports=bypass.ports_text,
            side=bypass.side,
            allow_syn=bypass.allow_syn,
            suspended=state.suspended,
            problem=problem,
            entries=len(entries) - lacking,
            bytes_out=state.octets[Direction.OUT],
            bytes_in=state.octets[Direction.IN],
            rate=state.rate,
        )
