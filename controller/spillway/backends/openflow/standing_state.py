"""One domain's standing bypasses at work: in the table, counted, or suspended."""

from collections.abc import Callable
from dataclasses import dataclass, field

from spillway.api.status import StandingStatus
from spillway.backends.openflow.entries import Direction, Entry
from spillway.backends.openflow.standing import exception_entries, lets_syns_in, pass_entries
from spillway.backends.openflow.switch import Switch
from spillway.model.assignment import SensorCoverage
from spillway.model.standing import StandingBypass
from spillway.model.topology import DomainConfig

# A switch's counters move in steps of up to half a second.
_SHORTEST = 2.0

# Why a standing bypass is suspended, or None if it is not.
Why = Callable[[StandingBypass], str | None]


@dataclass
class _State:
    suspended: str | None = None
    group: str | None = None
    # None until they have first been made.
    entries: list[Entry] | None = None
    octets: dict[Direction, int] = field(default_factory=lambda: dict.fromkeys(Direction, 0))
    rate: float = 0.0


class Standing:
    def __init__(self, domain: DomainConfig, switch: Switch, sight: SensorCoverage) -> None:
        self._domain = domain
        self._switch = switch
        self._sight = sight
        self._states = {name: _State() for name in domain.standing_bypasses}
        self.follow()

    def follow(self, why: Why | None = None) -> list[int]:
        """Make the table follow the assignment, and return the cookies of what must be sent.

        With `why`, suspend those for which it gives a reason, and resume the others.
        """
        domain, table, changed = self._domain, self._switch.table, []
        for name, bypass in domain.standing_bypasses.items():
            state = self._states[name]
            group = self._sight.coverage.assignment.group_of(bypass.host)
            before = state.group, state.suspended is None
            state.group, state.suspended = group, why(bypass) if why else state.suspended
            if state.entries is not None and before == (group, state.suspended is None):
                continue
            # The exceptions act as the default path does, so they need not go with a suspension.
            changed += table.put_defaults(exception_entries(bypass.host, domain, group))
            if state.suspended is None:
                state.entries = list(pass_entries(bypass, domain, self._switch.able, group))
                changed += table.put_defaults(state.entries)
            else:
                cookies = [entry.cookie for entry in state.entries or ()]
                table.drop_defaults(cookies)
                changed += cookies
                self._states[name] = _State(state.suspended, group, [])
        return changed

    def refit(self) -> None:
        """Make the entries anew for a switch that can do more or less than was thought."""
        for state in self._states.values():
            self._switch.table.drop_defaults(entry.cookie for entry in state.entries or ())
            state.entries = None
        self.follow()

    def name_of(self, cookie: int) -> str | None:
        for name, state in self._states.items():
            if any(entry.cookie == cookie for entry in state.entries or ()):
                return name
        return None

    def read(self) -> None:
        """The switch's counters are fresh."""
        table = self._switch.table
        for state in self._states.values():
            held = [entry for entry in state.entries or () if table.wanted(entry.cookie)]
            for way in Direction:
                state.octets[way] = sum(
                    table.rates.count(entry.cookie) for entry in held if entry.counts_as is way
                )
            if (rate := table.rates.take([e.cookie for e in held], _SHORTEST)) is not None:
                state.rate = rate

    def status(self) -> list[StandingStatus]:
        return [self._status(name, state) for name, state in self._states.items()]

    def _status(self, name: str, state: _State) -> StandingStatus:
        bypass, entries = self._domain.standing_bypasses[name], state.entries or []
        lacking = sum(self._switch.table.wanted(entry.cookie) is None for entry in entries)
        problem = None
        if lets_syns_in(bypass, self._domain, self._switch.able):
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
