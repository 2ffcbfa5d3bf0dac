"""What the balancer knows of each piece and of each sensor group."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from spillway.api.values import IPNetwork


class Part(NamedTuple):
    """A piece of the assignment. Rates are bits a second."""

    prefix: IPNetwork
    group: str
    divisible: bool
    rate: float = 0.0
    # If set, `rate` is a guess, and this is the rate of the prefix that it was cut from.
    cut_from: float | None = math.inf
    # It kept nearly all of that rate, so it is probably one host, and cutting again gains little.
    solid: bool = False
    # It holds a watched shunt, which a move would end.
    pinned: bool = False
    # Rounds until it may be moved again.
    rest: int = 0

    @property
    def movable(self) -> bool:
        return not self.pinned and not self.rest

    @property
    def lump(self) -> bool:
        """Whether its traffic has to go to one group as a whole."""
        return self.solid or not self.divisible


class Room(NamedTuple):
    """A sensor group that is in service."""

    # Groups are loaded in proportion to this.
    weight: float
    # The most that it can take, by its capacity and its sensors' reports.
    ceiling: float
    # Copies that no piece accounts for, and that the balancer cannot move.
    fixed: float = 0.0


def fair_shares(
    rooms: Mapping[str, Room], total: float, floors: Mapping[str, float]
) -> dict[str, float]:
    """Pour `total` into the groups by weight, each above its floor and below its ceiling."""
    bounds = {name: max(room.fixed, floors.get(name, 0.0)) for name, room in rooms.items()}
    if sum(max(room.ceiling, bounds[name]) for name, room in rooms.items()) <= total:
        # It does not fit, so all are overloaded alike.
        rooms = {name: Room(room.ceiling, math.inf) for name, room in rooms.items()}

    # A group takes in traffic between two levels. Rise from one such level to the next.
    bends = []
    for name, room in rooms.items():
        if bounds[name] < room.ceiling:
            bends += [(bounds[name] / room.weight, room.weight)]
            bends += [(room.ceiling / room.weight, -room.weight)]
    level, width, left = 0.0, 0.0, total - sum(bounds.values())
    for bend, change in sorted(bends):
        if width > 0 and width * (bend - level) >= left:
            level += left / width
            break
        level, width, left = bend, width + change, left - width * (bend - level)
    return {
        name: max(bounds[name], min(level * room.weight, room.ceiling))
        for name, room in rooms.items()
    }
