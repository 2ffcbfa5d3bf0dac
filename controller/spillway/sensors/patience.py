"""When to give up. Some traffic cannot be evened out, and trying for ever would oscillate.

Every change that brings no new best uses up patience, and only a change in the traffic, the
groups or the pins gives it back. So on steady traffic the balancer always comes to rest.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

# It lasts for enough rounds to find one IPv6 host, or until this share of the traffic has moved.
_ROUNDS = 100
_MOVED = 0.1
_BETTER = 1e-5


@dataclass(frozen=True)
class Patience:
    # The least variance of the loads so far.
    best: float = math.inf
    left: float = 1.0
    # By group: how far its headroom has changed by itself, and not by a move.
    drift: Mapping[str, float] = field(default_factory=dict)

    def drifted(self, before: Mapping[str, float], after: Mapping[str, float]) -> "Patience":
        drift = {name: self.drift.get(name, 0.0) + after[name] - before[name] for name in after}
        return replace(self, drift=drift)

    def facing(self, variance: float, shares: Mapping[str, float], tolerance: float) -> "Patience":
        if any(abs(drift) > tolerance * shares[name] for name, drift in self.drift.items()):
            return Patience(variance)
        if variance < self.best - _BETTER:
            return Patience(variance, drift=self.drift)
        return self

    def spent(self, moved: float) -> "Patience":
        """Making room for a large host first makes things worse, so no one round takes it all."""
        return replace(self, left=self.left - min(0.25, 1 / _ROUNDS + moved / _MOVED))
