"""Checks that the members of a cluster have each other's connections, and has them sent again."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from spillway.api.firewall import BeatOp, Event, Region, Resend, ResentOp, SyncCheck
from spillway.api.messages import Flow
from spillway.api.values import IPAddress

# Members send this many probes in two seconds.
_MOST_IN_FLIGHT = 8
_LONGEST_ROUND = 300.0
_SHORTEST_PAUSE = 0.5


class ReplicationFault(Enum):
    # The member's probes do not arrive.
    CUT = auto()
    # Some of its probes were lost, and it has not sent all its connections again since.
    GAP = auto()


def fault_between(
    address: IPAddress, sender: BeatOp, receiver: BeatOp, after: int
) -> ReplicationFault | None:
    """Return why a member may lack connections of the one at `address`, by their heartbeats.

    A probe with a higher number than `after` must have arrived. A receiver that hears no member
    at all has a fault of its own, which is not counted against the sender.
    """
    if not (sender.probes and receiver.probes and receiver.hears_peers):
        return None
    run = next((run for run in receiver.probes.runs if run.member == address), None)
    if run is None or run.last <= after or abs(sender.probes.sent - run.last) > _MOST_IN_FLIGHT:
        return ReplicationFault.CUT
    return ReplicationFault.GAP if sender.probes.resent_from < run.first else None


@dataclass
class _Round:
    number: int
    began: float
    epochs: dict[str, int]
    sources: frozenset[str]
    samples: dict[str, list[Flow]] = field(default_factory=dict)


class StateSync:
    """Runs rounds in which the active members send all their connections again.

    A member that lacked state then gets a sample of those connections, to check its table against.
    """

    def __init__(
        self,
        agents: Mapping[str, Callable[[Event], None]],
        region_of: Callable[[Collection[str]], Region],
    ) -> None:
        self._region_of = region_of
        self._agents = agents
        self._round: _Round | None = None
        self._rounds = 0
        self._next_at = -math.inf

    def step(
        self, epochs: Mapping[str, int], sources: Collection[str], now: float, *, gap: bool = False
    ) -> None:
        """Start a round if one is due.

        `epochs` has the members that lack state, and `sources` those that have some. `gap` says
        that some of a source's messages were lost, so that a round is due in any case.
        """
        if self._round and (
            now > self._round.began + _LONGEST_ROUND or self._round.sources != set(sources)
        ):
            self.abandon_round()
        if self._round or not (epochs or gap) or now < self._next_at:
            return
        self._next_at = now + _SHORTEST_PAUSE
        for name in [name for name in epochs if set(sources) <= {name}]:
            self._agents[name](SyncCheck(epoch=epochs[name], sample=[], region=None))
        is_due = gap or any(set(sources) - {name} for name in epochs)
        if is_due and self._agents.keys() >= set(sources):
            self._rounds += 1
            self._round = _Round(self._rounds, now, dict(epochs), frozenset(sources))
            for name in sources:
                self._agents[name](Resend(round=self._rounds))

    def resent(self, name: str, op: ResentOp, now: float) -> None:
        if (
            (current := self._round) is None
            or op.round != current.number
            or name not in current.sources
        ):
            return
        current.samples[name] = op.sample
        if current.samples.keys() == current.sources:
            sample = [flow for flows in current.samples.values() for flow in flows]
            region = self._region_of(current.sources)
            for joiner, epoch in current.epochs.items():
                self._agents[joiner](SyncCheck(epoch=epoch, sample=sample, region=region))
            # If checks keep failing, this pause limits the rounds to half of the sources' time.
            self._round, self._next_at = None, now + max(_SHORTEST_PAUSE, now - current.began)

    def agent_changed(self, name: str) -> None:
        """Take a member out of the present round, because its agent has connected or left."""
        if self._round and name in self._round.sources:
            self.abandon_round()
        elif self._round:
            self._round.epochs.pop(name, None)

    def abandon_round(self) -> None:
        self._round = None
