"""Work out each sensor group's fair share of the traffic. Rates are bits a second."""

import math
from collections.abc import Mapping
from typing import NamedTuple


class GroupCapacity(NamedTuple):
    """What a sensor group that is in service can take."""

    # Groups are loaded in proportion to this.
    weight: float
    # The most that it can take, by its capacity and its sensors' reports.
    ceiling: float
    # The copies that no piece accounts for, and that the balancer cannot move.
    fixed: float = 0.0


def fair_shares(
    capacities: Mapping[str, GroupCapacity], total: float, floors: Mapping[str, float]
) -> dict[str, float]:
    """Divide `total` among the groups by weight, each above its floor and below its ceiling."""
    bounds = {
        name: max(capacity.fixed, floors.get(name, 0.0)) for name, capacity in capacities.items()
    }
    if sum(max(capacity.ceiling, bounds[name]) for name, capacity in capacities.items()) <= total:
        # The traffic does not fit, so all groups are overloaded alike.
        capacities = {
            name: GroupCapacity(capacity.ceiling, math.inf) for name, capacity in capacities.items()
        }

    # This is water-filling: a group takes traffic while the level is between its two breakpoints.
    breakpoints = []
    for name, capacity in capacities.items():
        if bounds[name] < capacity.ceiling:
            breakpoints += [(bounds[name] / capacity.weight, capacity.weight)]
            breakpoints += [(capacity.ceiling / capacity.weight, -capacity.weight)]
    level, width, left = 0.0, 0.0, total - sum(bounds.values())
    for point, change in sorted(breakpoints):
        if width > 0 and width * (point - level) >= left:
            level += left / width
            break
        level, width, left = point, width + change, left - width * (point - level)
    return {
        name: max(bounds[name], min(level * capacity.weight, capacity.ceiling))
        for name, capacity in capacities.items()
    }
