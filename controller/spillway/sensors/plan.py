"""Choose which pieces of an assignment to move, and which need to be split first.

Traffic goes only from groups above their share to groups with room for it, so little more than
the excess moves. The exception is a heavy hitter: a piece that exceeds a group's even share by
itself. Other pieces are moved to make room for it. Rates are bits a second.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from operator import attrgetter

from spillway.sensors.pieces import PieceState
from spillway.sensors.shares import GroupCapacity, fair_shares

# A piece that has moved stays for this many rounds.
COOLDOWN_ROUNDS = 6
# A group with less of its share than this is given traffic, even if no other has too much.
_UNDERLOADED = 0.5
# A share below this much of the mean is not filled, since no piece would be small enough.
_NEGLIGIBLE = 0.005
# A heavy hitter moves only to a group whose utilisation it leaves this much lower.
_WORTH_MOVING = 0.8

_rate = attrgetter("rate")


class Plan:
    """The pieces as they will be after this round. A group may exceed its share by `slack`."""

    def __init__(
        self, pieces: Iterable[PieceState], capacities: Mapping[str, GroupCapacity], slack: float
    ) -> None:
        self.to_split: list[PieceState] = []
        self.moved = 0.0
        self.loads = {name: capacity.fixed for name, capacity in capacities.items()}
        self._capacities = capacities
        self._slack = slack
        # The pieces are keyed by identity, because hashing a prefix is slow.
        self._by_group: dict[str, dict[int, PieceState]] = {name: {} for name in capacities}
        for piece in pieces:
            self._put(piece)
        self.mean = sum(self.loads.values()) / len(capacities)
        self._even = fair_shares(capacities, sum(self.loads.values()), {})
        self._compute_shares()

    @property
    def pieces(self) -> list[PieceState]:
        return [piece for group in self._by_group.values() for piece in group.values()]

    def is_uneven(self, tolerance: float) -> bool:
        """Return whether a group is far above its share, underloaded or needlessly overloaded."""
        return any(
            load > self.shares[name] * (1 + tolerance)
            or self._is_underloaded(name)
            or load > max(self._capacities[name].ceiling, self._limits[name])
            for name, load in self.loads.items()
        ) or any(
            # A heavy hitter raises its group's share, and so would not show above.
            piece.rate
            > min(self._even[piece.group] * (1 + tolerance), self._capacities[piece.group].ceiling)
            for piece, _ in self._heavy_hitter_moves()
        )

    def variance(self) -> float:
        """Return how far the loads are from the even shares, which ignore heavy hitters."""
        even = self._even
        squares = sum((self.loads[name] - even[name]) ** 2 / (even[name] or 1) for name in even)
        return squares / (sum(even.values()) or 1)

    def heavy_rate(self, group: str) -> float:
        """Return the rate above which a piece is a heavy hitter in this group."""
        return self._even[group] * (1 + self._slack)

    def room_in(self, group: str) -> float:
        return self._limits[group] - self.loads[group]

    def choose_moves(self) -> None:
        """Move what fits elsewhere, and list in `to_split` what does not."""
        self._spread_heavy_hitters()
        for group in sorted(self.loads, key=self.room_in):
            self._shed(group)
        for group in sorted(self.loads, key=self.room_in):
            self._split_or_displace(group)
        for group in self.loads:
            self._fill(group)
        self._isolate_heavy_hitters()

    def _is_underloaded(self, group: str) -> bool:
        share = self.shares[group]
        return self.loads[group] < share * _UNDERLOADED and share > self.mean * _NEGLIGIBLE

    def _put(self, piece: PieceState) -> None:
        self._by_group[piece.group][id(piece)] = piece
        self.loads[piece.group] += piece.rate

    def _move(self, piece: PieceState, group: str) -> None:
        del self._by_group[piece.group][id(piece)]
        self.loads[piece.group] -= piece.rate
        self._put(piece._replace(group=group, cooldown=COOLDOWN_ROUNDS))
        self.moved += piece.rate

    def _largest_first(self, group: str) -> list[PieceState]:
        return sorted(self._by_group[group].values(), key=_rate, reverse=True)

    def _heavy_hitters(self, group: str) -> list[PieceState]:
        limit = self.heavy_rate(group)
        return [piece for piece in self._by_group[group].values() if piece.rate > limit]

    def _heavy_load(self, group: str) -> float:
        return sum(piece.rate for piece in self._heavy_hitters(group) if piece.atomic)

    def _compute_shares(self) -> None:
        floors = {
            name: capacity.fixed + self._heavy_load(name)
            for name, capacity in self._capacities.items()
        }
        self.shares = fair_shares(self._capacities, sum(self.loads.values()), floors)
        self._limits = {name: share * (1 + self._slack) for name, share in self.shares.items()}
        # A share exceeds its ceiling only with a heavy hitter, or if all groups are overloaded.
        self._full = {
            name: max(self._capacities[name].ceiling, s) for name, s in self.shares.items()
        }

    def _must_move_pinned(self, group: str) -> bool:
        """Return whether the group is overloaded although its share would fit."""
        return self.loads[group] > self._capacities[group].ceiling >= self.shares[group]

    def _spread_heavy_hitters(self) -> None:
        """Move each heavy hitter to where it weighs least, and share out what is left."""
        for piece, group in self._heavy_hitter_moves():
            self._move(piece, group)
        self._compute_shares()

    def _heavy_hitter_moves(self) -> Iterator[tuple[PieceState, str]]:
        heavy = [
            piece
            for name in self._capacities
            for piece in self._heavy_hitters(name)
            if piece.atomic
        ]
        if not heavy:
            return
        least = min(map(_rate, heavy)) * _WORTH_MOVING
        large = {id(p): p for p in self.pieces if p.rate > least and p.atomic}
        for piece in sorted(heavy, key=_rate, reverse=True):
            # Small hosts can move away to make room for it, but other large ones cannot.
            taken = {
                name: capacity.fixed + piece.rate for name, capacity in self._capacities.items()
            }
            for other in large.values():
                if other is not piece and other.rate > piece.rate * _WORTH_MOVING:
                    taken[other.group] += other.rate
            utilisation = {
                n: taken[n] / min(r.weight, r.ceiling) for n, r in self._capacities.items()
            }
            best = min(utilisation, key=utilisation.__getitem__)
            if piece.movable and utilisation[best] <= utilisation[piece.group] * _WORTH_MOVING:
                yield piece, best
                large[id(piece)] = piece._replace(group=best)

    def _isolate_heavy_hitters(self) -> None:
        """Move even quiet pieces off a group that one host overloads, since it drops packets."""
        for name, capacity in self._capacities.items():
            if self._heavy_load(name) > capacity.ceiling:
                for piece in self._largest_first(name):
                    if piece.movable and piece.rate < capacity.ceiling:
                        self._move_if_it_fits(piece)
            self.to_split += [piece for piece in self._heavy_hitters(name) if piece.divisible]

    def _move_if_it_fits(self, piece: PieceState) -> bool:
        """Move a piece into the tightest gap, which keeps the wide ones for large hosts."""
        best, gap = None, math.inf
        for name, load in self.loads.items():
            fits = piece.rate <= self._limits[name] - load < gap
            if fits and name != piece.group and load < self._full[name]:
                best, gap = name, self._limits[name] - load
        if best is not None:
            self._move(piece, best)
        return best is not None

    def _shed(self, group: str, *, forced: bool = False) -> None:
        """Move pieces off a group that has too much. With `forced`, pinned ones may go too."""
        if self.room_in(group) >= 0:
            return
        pieces = [p for p in self._largest_first(group) if p.movable or (forced and not p.cooldown)]
        remaining, left = sum(map(_rate, pieces)), []
        for piece in pieces:
            excess = -self.room_in(group)
            # Small pieces that barely reduce the excess stay, so as not to fragment the table.
            if (
                remaining < excess / 10
                or not 0 < piece.rate <= excess
                or not self._move_if_it_fits(piece)
            ):
                left.append(piece)
            remaining -= piece.rate
        # One more piece may remove the rest of the excess, unless it is much too large.
        excess = -self.room_in(group)
        most = excess + 2 * self._slack * max(self.shares[group], self.mean)
        for piece in reversed(left):
            if 0 < excess <= piece.rate <= most and self._move_if_it_fits(piece):
                return

    def _split_or_displace(self, group: str) -> None:
        """Relieve a group that has too much and no piece that fits elsewhere as it is."""
        if self.room_in(group) >= 0:
            return
        pieces = self._largest_first(group)
        splittable = [
            piece for piece in pieces if not piece.atomic and piece.rate > 0 and not piece.cooldown
        ]
        if sum(map(_rate, splittable)) < -self.room_in(group):
            # A large host stays if a smaller one will be enough once its cooldown is over.
            cooling = (p.rate for p in pieces if p.cooldown and p.rate >= -self.room_in(group))
            most = min(cooling, default=math.inf)
            atomic = [
                piece
                for piece in pieces
                if piece.atomic and piece.movable and 0 < piece.rate <= most
            ]
            enough = [piece for piece in atomic if piece.rate >= -self.room_in(group)]
            for piece in (*reversed(enough), *atomic[len(enough) :]):
                if self._displace_others_with(piece):
                    break
            else:
                splittable = [piece for piece in pieces if piece.divisible and piece.rate > 0]
        if not splittable and self._must_move_pinned(group):
            self._shed(group, forced=True)
        wanted = -2 * self.room_in(group)
        for piece in splittable:
            if wanted > 0:
                self.to_split.append(piece)
                wanted -= piece.rate

    def _displace_others_with(self, piece: PieceState) -> bool:
        """Move a piece to a group that can then shed smaller ones. Return whether one could.

        A group whose largest piece can stay is preferred to one where that has to go as well.
        """
        names = sorted(self.loads.keys() - {piece.group}, key=lambda n: (-self.room_in(n), n))
        for largest_goes, name in product((0.0, piece.rate / 2), names):
            # Only smaller hosts are displaced, or equal ones would change places for ever.
            staying = [
                p
                for n, p in enumerate(self._largest_first(name))
                if (n == 0 and p.rate > largest_goes)
                or not p.movable
                or (p.atomic and p.rate > piece.rate * _WORTH_MOVING)
            ]
            if (
                self._capacities[name].fixed + sum(map(_rate, staying)) + piece.rate
                <= self._limits[name]
            ):
                self._move(piece, name)
                self._shed(name)
                return True
        return False

    def _fill(self, group: str) -> None:
        """Give traffic to an underloaded group. Among many, no other may be far over its share."""
        if not self._is_underloaded(group):
            return
        donors = [name for name in self.loads if self.loads[name] > self.shares[name]]
        donors.sort(key=lambda name: self.shares[name] / self.loads[name])
        for donor in donors:
            most = min(self.shares[group] - self.loads[group], self.shares[donor] / 4)
            offers = (p for p in self._largest_first(donor) if p.movable and 0 < p.rate <= most)
            if piece := next(offers, None):
                self._move(piece, group)
            if self.loads[group] >= self.shares[group] * (1 - self._slack):
                return
        if donors and self._is_underloaded(group):
            self.to_split += [p for p in self._largest_first(donors[0])[:1] if p.divisible]

    def relieve_worst(self) -> None:
        """Make one move that relieves the busiest group. This is for when nothing can be split."""
        utilisation = {name: load / (self.shares[name] or 1) for name, load in self.loads.items()}
        worst, best = (
            max(utilisation, key=utilisation.__getitem__),
            min(utilisation, key=utilisation.__getitem__),
        )
        if self.room_in(worst) >= 0:
            return

        def after(piece: PieceState) -> float:
            return max(
                (self.loads[worst] - piece.rate) / (self.shares[worst] or 1),
                (self.loads[best] + piece.rate) / (self.shares[best] or 1),
            )

        forced = self._must_move_pinned(worst)
        offers = [
            p for p in self._by_group[worst].values() if p.movable or (forced and not p.cooldown)
        ]
        if offers and after(piece := min(offers, key=after)) < utilisation[worst] - 2 * self._slack:
            self._move(piece, best)


def evacuate(
    pieces: Iterable[PieceState], capacities: Mapping[str, GroupCapacity], weights: Iterable[float]
) -> list[PieceState]:
    """Move the pieces of every group that is not in `capacities`, and nothing else."""
    loads = {name: capacity.fixed for name, capacity in capacities.items()}
    placed, unplaced = [], []
    for piece, weight in zip(pieces, weights, strict=True):
        if piece.group in capacities:
            loads[piece.group] += weight
            placed.append(piece)
        else:
            unplaced.append((weight, piece))
    sizes = {name: min(capacity.weight, capacity.ceiling) for name, capacity in capacities.items()}
    for weight, piece in sorted(unplaced, key=lambda each: -each[0]):
        group = min(loads, key=lambda name: (loads[name] + weight) / sizes[name])
        loads[group] += weight
        placed.append(piece._replace(group=group))
    return placed
