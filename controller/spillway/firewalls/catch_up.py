"""Bring members up to date: the active ones send their state again, and a sample is checked."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from spillway.api.firewall import Event, Region, Resend, ResentOp, SyncCheck
from spillway.api.messages import Flow

_LONGEST_ROUND = 300.0
_SHORTEST_PAUSE = 0.5


@dataclass
class _Round:
    number: int
    began: float
    epochs: dict[str, int]
    sources: frozenset[str]
    samples: dict[str, list[Flow]] = field(default_factory=dict)


class CatchUp:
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
        """`epochs` has the members that lack state, and `sources` those that have some.

        With `gap`, some of a source's messages were lost, so a round is due in any case.
        """
        if self._round and (
            now > self._round.began + _LONGEST_ROUND or self._round.sources != set(sources)
        ):
            self.start_over()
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
        if (this := self._round) is None or op.round != this.number or name not in this.sources:
            return
        this.samples[name] = op.sample
        if this.samples.keys() == this.sources:
            sample = [flow for flows in this.samples.values() for flow in flows]
            region = self._region_of(this.sources)
            for joiner, epoch in this.epochs.items():
                self._agents[joiner](SyncCheck(epoch=epoch, sample=sample, region=region))
            # Should a check fail, the active members spend at most half their time on this.
            self._round, self._next_at = None, now + max(_SHORTEST_PAUSE, now - this.began)

    def lost(self, name: str) -> None:
        if self._round and name in self._round.sources:
            self.start_over()
        elif self._round:
            self._round.epochs.pop(name, None)

    def start_over(self) -> None:
        self._round = None
