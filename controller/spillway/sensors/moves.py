"""Choose the pieces to move, and those to split because they fit nowhere.

Traffic goes only from groups above their share to groups with room for it, so little more than
the excess moves. The exception is a large host for which room has to be made.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from operator import attrgetter

from spillway.sensors.parts import Part, Room, fair_shares

REST_ROUNDS = 6
# A group with less of its share than this is fed, even if no other has too much.
_STARVED = 0.5
# Unless that share is below this much of the mean, and no piece would be small enough.
_NEGLIGIBLE = 0.005
# A host that is too large for any share moves only to where it weighs this much less.
_WORTH_MOVING = 0.8

_rate = attrgetter("rate")


class Plan:
    """The pieces as they will lie. A group may exceed its share by `slack`."""

    def __init__(self, parts: Iterable[Part], rooms: Mapping[str, Room], slack: float) -> None:
        self.to_split: list[Part] = []
        self.moved = 0.0
        self.loads = {name: room.fixed for name, room in rooms.items()}
        self._rooms = rooms
        self._slack = slack
        # By identity: hashing a prefix is slow.
        self._members: dict[str, dict[int, Part]] = {name: {} for name in rooms}
        for part in parts:
            self._put(part)
        self.mean = sum(self.loads.values()) / len(rooms)
        self._even = fair_shares(rooms, sum(self.loads.values()), {})
        self._share_out()

    @property
    def parts(self) -> list[Part]:
        return [part for members in self._members.values() for part in members.values()]

    def is_uneven(self, tolerance: float) -> bool:
        """Whether a group is this far above its share, starved, or needlessly overloaded."""
        return any(
            load > self.shares[name] * (1 + tolerance)
            or self._is_starved(name)
            or load > max(self._rooms[name].ceiling, self._limits[name])
            for name, load in self.loads.items()
        ) or any(
            # A giant raises its group's share, and so would not show above.
            part.rate
            > min(self._even[part.group] * (1 + tolerance), self._rooms[part.group].ceiling)
            for part, _ in self._better_homes()
        )

    def variance(self) -> float:
        """Of the groups' loads around their even shares. It ignores what is guessed of hosts."""
        even = self._even
        squares = sum((self.loads[name] - even[name]) ** 2 / (even[name] or 1) for name in even)
        return squares / (sum(even.values()) or 1)

    def giant_rate(self, group: str) -> float:
        """A piece with more than this exceeds the group's even share by itself."""
        return self._even[group] * (1 + self._slack)

    def room_in(self, group: str) -> float:
        return self._limits[group] - self.loads[group]

    def settle(self) -> None:
        self._spread_giants()
        for group in sorted(self.loads, key=self.room_in):
            self._shed(group)
        for group in sorted(self.loads, key=self.room_in):
            self._make_way(group)
        for group in self.loads:
            self._feed(group)
        self._isolate_giants()

    def _is_starved(self, group: str) -> bool:
        share = self.shares[group]
        return self.loads[group] < share * _STARVED and share > self.mean * _NEGLIGIBLE

    def _put(self, part: Part) -> None:
        self._members[part.group][id(part)] = part
        self.loads[part.group] += part.rate

    def _move(self, part: Part, group: str) -> None:
        del self._members[part.group][id(part)]
        self.loads[part.group] -= part.rate
        self._put(part._replace(group=group, rest=REST_ROUNDS))
        self.moved += part.rate

    def _largest_first(self, group: str) -> list[Part]:
        return sorted(self._members[group].values(), key=_rate, reverse=True)

    def _giants(self, group: str) -> list[Part]:
        limit = self.giant_rate(group)
        return [part for part in self._members[group].values() if part.rate > limit]

    def _giant_load(self, group: str) -> float:
        return sum(part.rate for part in self._giants(group) if part.lump)

    def _share_out(self) -> None:
        floors = {name: room.fixed + self._giant_load(name) for name, room in self._rooms.items()}
        self.shares = fair_shares(self._rooms, sum(self.loads.values()), floors)
        self._limits = {name: share * (1 + self._slack) for name, share in self.shares.items()}
        # Shares exceed ceilings only on a giant's group, or if all are overloaded.
        self._full = {name: max(self._rooms[name].ceiling, s) for name, s in self.shares.items()}

    def _forces(self, group: str) -> bool:
        """Whether pinned pieces must go: the group is overloaded, and need not be."""
        return self.loads[group] > self._rooms[group].ceiling >= self.shares[group]

    def _spread_giants(self) -> None:
        """Give each the group on which it weighs least, so that the rest share what is left."""
        for part, group in self._better_homes():
            self._move(part, group)
        self._share_out()

    def _better_homes(self) -> Iterator[tuple[Part, str]]:
        giants = [part for name in self._rooms for part in self._giants(name) if part.lump]
        if not giants:
            return
        least = min(map(_rate, giants)) * _WORTH_MOVING
        large = {id(p): p for p in self.parts if p.rate > least and p.lump}
        for part in sorted(giants, key=_rate, reverse=True):
            # Small hosts will give way to it. Other large ones will not.
            taken = {name: room.fixed + part.rate for name, room in self._rooms.items()}
            for other in large.values():
                if other is not part and other.rate > part.rate * _WORTH_MOVING:
                    taken[other.group] += other.rate
            strain = {n: taken[n] / min(r.weight, r.ceiling) for n, r in self._rooms.items()}
            best = min(strain, key=strain.__getitem__)
            if part.movable and strain[best] <= strain[part.group] * _WORTH_MOVING:
                yield part, best
                large[id(part)] = part._replace(group=best)

    def _isolate_giants(self) -> None:
        """A sensor that one host overwhelms drops packets, so even its quiet pieces leave."""
        for name, room in self._rooms.items():
            if self._giant_load(name) > room.ceiling:
                for part in self._largest_first(name):
                    if part.movable and part.rate < room.ceiling:
                        self._move_if_it_fits(part)
            self.to_split += [part for part in self._giants(name) if part.divisible]

    def _move_if_it_fits(self, part: Part) -> bool:
        """Into the tightest gap, which keeps the wide ones for large hosts."""
        best, gap = None, math.inf
        for name, load in self.loads.items():
            fits = part.rate <= self._limits[name] - load < gap
            if fits and name != part.group and load < self._full[name]:
                best, gap = name, self._limits[name] - load
        if best is not None:
            self._move(part, best)
        return best is not None

    def _shed(self, group: str, *, forced: bool = False) -> None:
        if self.room_in(group) >= 0:
            return
        parts = [p for p in self._largest_first(group) if p.movable or (forced and not p.rest)]
        crumbs, left = sum(map(_rate, parts)), []
        for part in parts:
            excess = -self.room_in(group)
            # Moving crumbs that barely dent the excess would only scatter the table.
            if (
                crumbs < excess / 10
                or not 0 < part.rate <= excess
                or not self._move_if_it_fits(part)
            ):
                left.append(part)
            crumbs -= part.rate
        # One more piece may finish the job, if it does not take much too much.
        excess = -self.room_in(group)
        most = excess + 2 * self._slack * max(self.shares[group], self.mean)
        for part in reversed(left):
            if 0 < excess <= part.rate <= most and self._move_if_it_fits(part):
                return

    def _make_way(self, group: str) -> None:
        """The group has nothing left that fits elsewhere as it is."""
        if self.room_in(group) >= 0:
            return
        parts = self._largest_first(group)
        soft = [part for part in parts if not part.lump and part.rate > 0 and not part.rest]
        if sum(map(_rate, soft)) < -self.room_in(group):
            # Rather than uproot a large host, wait for a smaller one that has only just come.
            resting = (p.rate for p in parts if p.rest and p.rate >= -self.room_in(group))
            most = min(resting, default=math.inf)
            lumps = [part for part in parts if part.lump and part.movable and 0 < part.rate <= most]
            enough = [part for part in lumps if part.rate >= -self.room_in(group)]
            for part in (*reversed(enough), *lumps[len(enough) :]):
                if self._displace_others_with(part):
                    break
            else:
                soft = [part for part in parts if part.divisible and part.rate > 0]
        if not soft and self._forces(group):
            self._shed(group, forced=True)
        wanted = -2 * self.room_in(group)
        for part in soft:
            if wanted > 0:
                self.to_split.append(part)
                wanted -= part.rate

    def _displace_others_with(self, part: Part) -> bool:
        """If it can, it goes where the largest piece may stay; else where that is much smaller."""
        names = sorted(self.loads.keys() - {part.group}, key=lambda n: (-self.room_in(n), n))
        for largest_goes, name in product((0.0, part.rate / 2), names):
            # Only smaller hosts give way, or equals would change places for ever.
            staying = [
                p
                for n, p in enumerate(self._largest_first(name))
                if (n == 0 and p.rate > largest_goes)
                or not p.movable
                or (p.lump and p.rate > part.rate * _WORTH_MOVING)
            ]
            if self._rooms[name].fixed + sum(map(_rate, staying)) + part.rate <= self._limits[name]:
                self._move(part, name)
                self._shed(name)
                return True
        return False

    def _feed(self, group: str) -> None:
        """Among many groups, one can lie empty while the others hardly feel it."""
        if not self._is_starved(group):
            return
        donors = [name for name in self.loads if self.loads[name] > self.shares[name]]
        donors.sort(key=lambda name: self.shares[name] / self.loads[name])
        for donor in donors:
            most = min(self.shares[group] - self.loads[group], self.shares[donor] / 4)
            offers = (p for p in self._largest_first(donor) if p.movable and 0 < p.rate <= most)
            if part := next(offers, None):
                self._move(part, group)
            if self.loads[group] >= self.shares[group] * (1 - self._slack):
                return
        if donors and self._is_starved(group):
            self.to_split += [p for p in self._largest_first(donors[0])[:1] if p.divisible]

    def swap_for_less(self) -> None:
        """With no room to split, take any move that brings the worst group down."""
        strain = {name: load / (self.shares[name] or 1) for name, load in self.loads.items()}
        worst, best = max(strain, key=strain.__getitem__), min(strain, key=strain.__getitem__)
        if self.room_in(worst) >= 0:
            return

        def after(part: Part) -> float:
            return max(
                (self.loads[worst] - part.rate) / (self.shares[worst] or 1),
                (self.loads[best] + part.rate) / (self.shares[best] or 1),
            )

        forced = self._forces(worst)
        offers = [p for p in self._members[worst].values() if p.movable or (forced and not p.rest)]
        if offers and after(part := min(offers, key=after)) < strain[worst] - 2 * self._slack:
            self._move(part, best)


def evacuate(
    parts: Iterable[Part], rooms: Mapping[str, Room], weights: Iterable[float]
) -> list[Part]:
    """Move whatever lies on a group that is not in `rooms`, and nothing else."""
    loads = {name: room.fixed for name, room in rooms.items()}
    placed, homeless = [], []
    for part, weight in zip(parts, weights, strict=True):
        if part.group in rooms:
            loads[part.group] += weight
            placed.append(part)
        else:
            homeless.append((weight, part))
    sizes = {name: min(room.weight, room.ceiling) for name, room in rooms.items()}
    for weight, part in sorted(homeless, key=lambda each: -each[0]):
        group = min(loads, key=lambda name: (loads[name] + weight) / sizes[name])
        loads[group] += weight
        placed.append(part._replace(group=group))
    return placed
