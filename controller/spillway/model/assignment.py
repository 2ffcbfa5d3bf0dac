"""The partition of a domain's local prefixes among its sensor groups."""

import heapq
import math
from bisect import bisect_right
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from spillway.api.values import IPAddress, IPNetwork
from spillway.model.topology import DomainConfig
from spillway.util.prefix_map import position

# The group of every piece when no group is left. Its traffic is not copied.
NO_GROUP = ""

_FIRST_PIECES_PER_GROUP = 8


class Piece(NamedTuple):
    """A local prefix, and the sensor group that gets copies of its traffic."""

    prefix: IPNetwork
    group: str


@dataclass(frozen=True)
class Assignment:
    # The pieces are in the order of `position`.
    pieces: tuple[Piece, ...]

    @classmethod
    def of(cls, pieces: Iterable[Piece]) -> "Assignment":
        return cls(tuple(sorted(pieces, key=lambda piece: position(piece.prefix))))

    @cached_property
    def starts(self) -> list[int]:
        return [position(piece.prefix) for piece in self.pieces]

    def piece_of(self, address: IPAddress) -> Piece | None:
        index = bisect_right(self.starts, position(address)) - 1
        return self.pieces[index] if index >= 0 and address in self.pieces[index].prefix else None

    def group_of(self, address: IPAddress) -> str | None:
        return piece.group if (piece := self.piece_of(address)) else None

    def overlapping(self, prefix: IPNetwork) -> tuple[Piece, ...]:
        """Return the piece that contains a prefix, or the pieces inside it."""
        first = bisect_right(self.starts, position(prefix))
        first -= self.piece_of(prefix.network_address) is not None
        return self.pieces[first : bisect_right(self.starts, position(prefix.broadcast_address))]


class Coverage(NamedTuple):
    """Which sensor group gets which traffic."""

    assignment: Assignment
    # This group gets the traffic with no local end, or with two.
    default_group: str

    def group_seeing(self, hosts: Iterable[IPAddress]) -> str:
        pieces = [piece for host in hosts if (piece := self.assignment.piece_of(host))]
        return pieces[0].group if len(pieces) == 1 else self.default_group


def address_shares(prefixes: Iterable[IPNetwork]) -> list[float]:
    """Return each prefix's share of all the addresses, with IPv4 and IPv6 counting alike."""
    sizes = [(p.version, 1 << (p.max_prefixlen - p.prefixlen)) for p in prefixes]
    totals = {4: 0, 6: 0}
    for version, size in sizes:
        totals[version] += size
    families = sum(total > 0 for total in totals.values())
    return [size / totals[version] / families for version, size in sizes]


def even_split(domain: DomainConfig) -> Assignment:
    """Share the addresses by capacity, before anything is known of their traffic.

    Busy hosts tend to be neighbours, so each group gets several small pieces, far apart.
    """
    names = domain.enabled_groups or sorted(domain.sensor_groups)
    if not names:
        return Assignment.of(Piece(prefix, NO_GROUP) for prefix in domain.prefixes)
    capacities = {name: domain.sensor_groups[name].capacity for name in names}
    prefixes = _cut_evenly(domain, len(names))
    pieces = []
    for version in (4, 6):
        dealt = dict.fromkeys(names, 0)
        family = [prefix for prefix in prefixes if prefix.version == version]
        for prefix in sorted(family, key=lambda p: (p.prefixlen, position(p))):
            size = prefix.num_addresses
            group = min(names, key=lambda name: (dealt[name] + size / 2) / capacities[name])
            dealt[group] += size
            pieces.append(Piece(prefix, group))
    return Assignment.of(pieces)


def _cut_evenly(domain: DomainConfig, groups: int) -> list[IPNetwork]:
    """Halve the largest prefixes, and leave a third of `max_prefixes` for the balancer."""
    families = len({prefix.version for prefix in domain.prefixes})
    wanted = min(groups * families * _FIRST_PIECES_PER_GROUP, domain.budget * 2 // 3)
    shares = zip(address_shares(domain.prefixes), domain.prefixes, strict=True)
    heap = [(-share, position(prefix), prefix) for share, prefix in shares]
    heapq.heapify(heap)
    whole: list[IPNetwork] = []
    while heap and groups > 1 and len(heap) + len(whole) < max(wanted, groups):
        share, _, prefix = heapq.heappop(heap)
        if domain.balancer.bits_to_split(prefix):
            for half in prefix.subnets():
                heapq.heappush(heap, (share / 2, position(half), half))
        else:
            whole.append(prefix)
    return whole + [prefix for _, _, prefix in heap]


def carry_over(stored: Assignment, domain: DomainConfig) -> Assignment:
    """Keep a stored assignment wherever it still covers a local prefix of the config."""
    fresh, pieces = even_split(domain), list[Piece]()
    for root in domain.prefixes:
        longest = root.prefixlen + domain.balancer.bits_to_split(root)
        known: dict[IPNetwork, Piece] = {}
        # Of pieces that are now too long, the widest decides where their parent goes.
        for prefix, group in sorted(stored.overlapping(root), key=lambda p: p.prefix.prefixlen):
            kept = root if prefix.prefixlen < root.prefixlen else prefix
            kept = kept.supernet(new_prefix=longest) if kept.prefixlen > longest else kept
            known.setdefault(kept, Piece(kept, group))
        covered = sum(prefix.num_addresses for prefix in known) == root.num_addresses
        pieces += known.values() if covered else fresh.overlapping(root)
    return Assignment.of(pieces)


class Step(NamedTuple):
    """The pieces to add to the table, and those to remove once the additions are confirmed."""

    add: list[Piece]
    remove: list[Piece]

    @property
    def changes_groups(self) -> bool:
        before = Assignment.of(self.remove)
        return any(
            old.group != new.group for new in self.add for old in before.overlapping(new.prefix)
        )

    def applied_to(self, assignment: Assignment) -> Assignment:
        pieces = dict(zip(assignment.starts, assignment.pieces, strict=True))
        for piece in self.remove:
            del pieces[position(piece.prefix)]
        pieces.update((position(piece.prefix), piece) for piece in self.add)
        return Assignment(tuple(map(pieces.__getitem__, sorted(pieces))))


def steps(old: Assignment, new: Assignment, budget: int) -> Iterator[Step]:
    """Yield the steps from `old` to `new`, with at most `budget` prefixes in the table.

    Both assignments must leave one prefix spare. Moves go first and by themselves: they take no
    room, so a full table cannot undo them. Merges follow, since they make room for splits.
    """
    if old == new:
        return
    gone, come = _differences(old, new)
    joins = [Step([piece], list(gone.overlapping(piece.prefix))) for piece in come.pieces]
    splits = [Step(list(come.overlapping(piece.prefix)), [piece]) for piece in gone.pieces]
    if moves := [join for join in joins if join.add[0].prefix == join.remove[0].prefix]:
        yield Step([move.add[0] for move in moves], [move.remove[0] for move in moves])

    changes = [change for change in joins + splits if len(change.add) != len(change.remove)]
    step, size, peak = Step([], []), len(old.pieces), len(old.pieces)
    for add, remove in sorted(changes, key=lambda change: len(change.add) - len(change.remove)):
        if step.add and peak + len(add) > budget:
            yield step
            step, peak = Step([], []), size
        step.add.extend(add)
        step.remove.extend(remove)
        size, peak = size + len(add) - len(remove), peak + len(add)
    if step.add:
        yield step


def _differences(old: Assignment, new: Assignment) -> tuple[Assignment, Assignment]:
    """Return the pieces that only `old` has, and those that only `new` has."""

    def unlike(these: Assignment, those: Assignment) -> list[Piece]:
        # Hashing a prefix is slow, and nearly all shared prefixes are the very same objects.
        groups = {id(prefix): group for prefix, group in those.pieces}
        return [piece for piece in these.pieces if groups.get(id(piece.prefix)) != piece.group]

    gone, come = unlike(old, new), unlike(new, old)
    shared = set(gone).intersection(come)
    return (
        Assignment(tuple(piece for piece in gone if piece not in shared)),
        Assignment(tuple(piece for piece in come if piece not in shared)),
    )


# How many earlier coverages are remembered.
MAX_MOVES = 256
# For this long after a switch has confirmed a move, the old sensor may still be reading.
_IN_TRANSIT = 1.0


class SensorCoverage:
    """A domain's coverage and its recent history, which say whether one group saw a connection."""

    def __init__(self) -> None:
        self.coverage = Coverage(Assignment(()), NO_GROUP)
        # The earlier coverages, oldest first, each with the time until which it applied.
        self._past: deque[tuple[Coverage, float]] = deque()
        self._forgotten_at = -math.inf

    def begin(self, coverage: Coverage, moved_at: float) -> None:
        """Set the coverage at start. Nothing is known of the time before `moved_at`."""
        self.coverage, self._forgotten_at = coverage, moved_at

    def move(self, coverage: Coverage) -> None:
        """Change the coverage. Until `confirm`, the switch may still be acting on the old one."""
        self._remember(self.coverage)
        self.coverage = coverage

    def interrupt(self, groups: Collection[str]) -> None:
        """Record that these groups have missed some of their traffic, even if none of it moves."""
        assignment, default_group = self.coverage
        pieces = (Piece(p.prefix, NO_GROUP) if p.group in groups else p for p in assignment.pieces)
        seeing = NO_GROUP if default_group in groups else default_group
        self._remember(Coverage(Assignment(tuple(pieces)), seeing))

    def confirm(self, now: float) -> None:
        """Record that the switch has carried out every change so far."""
        if self._past and self._past[-1][1] == math.inf:
            latest = now + _IN_TRANSIT
            self._past = deque((past, min(until, latest)) for past, until in self._past)
            self._forgotten_at = min(self._forgotten_at, latest)

    def is_unbroken(self, hosts: Sequence[IPAddress], since: float) -> bool:
        """Return whether one group has had all the traffic between these hosts since then."""
        group = self.coverage.group_seeing(hosts)
        earlier = (past.group_seeing(hosts) for past, until in self._past if until > since)
        return since >= self._forgotten_at and group != NO_GROUP and set(earlier) <= {group}

    def _remember(self, coverage: Coverage) -> None:
        self._past.append((coverage, math.inf))
        if len(self._past) > MAX_MOVES:
            self._forgotten_at = self._past.popleft()[1]
