"""Whether a cluster's load has needed more members, or fewer, for long enough to say so."""

import math
from collections.abc import Collection

from spillway.model.cluster import Cluster

# Shares of a member's capacity. The gap between them keeps the advice from swinging.
_HIGH, _AIM, _LOW = 0.8, 0.7, 0.5


class Demand:
    def __init__(self, config: Cluster) -> None:
        self.need = 0
        self._config = config
        self._sign, self._since = 0, 0.0

    def observe(self, rates: Collection[float], now: float) -> None:
        """With the rate of each active member."""
        load, need = sum(rates) / self._config.capacity, 0
        enough = max(1, math.ceil(load / _AIM))
        if max(rates, default=0) > _HIGH * self._config.capacity:
            need = max(1, enough - len(rates))
        elif load < _LOW * (len(rates) - 1):
            need = enough - len(rates)
        if (sign := (need > 0) - (need < 0)) != self._sign:
            self._sign, self._since = sign, now
        self.need = need if now - self._since >= self._config.sustain else 0
