"""Whether each member's connections reach the members that could take over from it."""

from collections.abc import Collection, Iterator
from enum import Enum, auto

from spillway.firewalls.membership import Membership
from spillway.model.cluster import Cluster

# Two seconds' worth of probes.
_MOST_IN_FLIGHT = 8


class Fault(Enum):
    # Its probes do not arrive.
    CUT = auto()
    # They do, but some were lost, and it has not sent all its connections again since.
    GAP = auto()


class Replication:
    """A view of the members' last heartbeats."""

    def __init__(self, config: Cluster, members: Membership, heard: Collection[str]) -> None:
        """`heard` has the usable members that are not silent."""
        self._config = config
        self._members = members
        self._heard = heard

    def sent(self) -> dict[str, int]:
        """The number of each member's latest probe."""
        beats = {name: self._members.beat_of(name) for name in self._heard}
        return {name: beat.probes.sent for name, beat in beats.items() if beat and beat.probes}

    def faults(self, name: str, after: int = 0) -> dict[str, Fault]:
        """By the member that may lack some of this one's connections.

        With `after`, a probe with a higher number must have arrived.
        """
        return dict(self._faults(name, after))

    def _faults(self, name: str, after: int) -> Iterator[tuple[str, Fault]]:
        if not (beat := self._members.beat_of(name)) or not (own := beat.probes):
            return
        address = self._config.members[name].address
        for peer in self._heard:
            theirs = self._members.beat_of(peer)
            # One that hears no member at all has a fault of its own.
            if peer == name or not (theirs and theirs.probes and theirs.hears_peers):
                continue
            run = next((run for run in theirs.probes.runs if run.member == address), None)
            if run is None or run.last <= after or abs(own.sent - run.last) > _MOST_IN_FLIGHT:
                yield peer, Fault.CUT
            elif own.resent_from < run.first:
                yield peer, Fault.GAP
