"""Split and merge the pieces of an assignment. Rates are bits a second."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from spillway.api.values import IPNetwork
from spillway.model.topology import DomainConfig
from spillway.util.prefix_map import position

# A piece is split by up to this many bits at once. That moves nothing, and each saves a round.
MAX_BITS = 4


class PieceState(NamedTuple):
    """A piece of the assignment, with what the balancer knows of its traffic."""

    prefix: IPNetwork
    group: str
    divisible: bool
    rate: float = 0.0
    # The rate of the prefix that it was split from. None once `rate` is measured and not a guess.
    parent_rate: float | None = math.inf
    # Whether it kept nearly all of that rate, so that another split would gain little.
    one_host: bool = False
    # Whether it has a watched shunt, which a move would end.
    pinned: bool = False
    # The rounds until it may move again.
    cooldown: int = 0

    @property
    def movable(self) -> bool:
        return not self.pinned and not self.cooldown

    @property
    def atomic(self) -> bool:
        """Whether the piece's traffic has to go to one group as a whole."""
        return self.one_host or not self.divisible


def split(
    pieces: Iterable[PieceState], chosen: Sequence[PieceState], spare: int, domain: DomainConfig
) -> list[PieceState]:
    """Split the chosen pieces into at most `spare` more, the busiest most finely."""
    bits = dict.fromkeys(map(id, chosen), 0)
    queue = [(-piece.rate, position(piece.prefix), piece) for piece in chosen]
    heapq.heapify(queue)
    while queue:
        rate, at, piece = heapq.heappop(queue)
        most = min(MAX_BITS, domain.balancer.bits_to_split(piece.prefix))
        if (more := 1 << bits[id(piece)]) <= spare and bits[id(piece)] < most:
            spare -= more
            bits[id(piece)] += 1
            heapq.heappush(queue, (rate / 2, at, piece))
    result = []
    for piece in pieces:
        if count := bits.get(id(piece)):
            result += [
                piece._replace(
                    prefix=prefix,
                    divisible=domain.balancer.bits_to_split(prefix) > 0,
                    rate=piece.rate / (1 << count),
                    parent_rate=piece.rate if count > 1 or piece.one_host else math.inf,
                    one_host=False,
                )
                for prefix in piece.prefix.subnets(count)
            ]
        else:
            result.append(piece)
    return result


def split_cost(chosen: Iterable[PieceState], bits: int, domain: DomainConfig) -> int:
    """Return how many more prefixes it takes to split each of these pieces by `bits`."""
    return sum((1 << min(bits, domain.balancer.bits_to_split(p.prefix))) - 1 for p in chosen)


def merge(
    pieces: Iterable[PieceState],
    count: int,
    domain: DomainConfig,
    cost: Callable[[PieceState, PieceState], float],
    merged: Callable[[PieceState, PieceState], None] = lambda _piece, _into: None,
) -> list[PieceState]:
    """Merge up to `count` pairs of siblings, the cheapest first, within the config's prefixes.

    `cost` prices the merge of its first piece into its second. It is infinite to forbid that.
    """
    by_place = {_place(piece.prefix): piece for piece in pieces}
    roots = set(map(_place, domain.prefixes))
    queue: list[tuple[float, int, int]] = []

    def cheapest(start: int, bits: int) -> tuple[float, PieceState, PieceState] | None:
        low, high = by_place.get((start, bits)), by_place.get((start + (1 << bits), bits))
        if low is None or high is None or (start, bits) in roots:
            return None
        up, down = cost(low, high), cost(high, low)
        return (up, low, high) if up < down else (down, high, low) if down < math.inf else None

    def offer(start: int, bits: int) -> None:
        if pair := cheapest(start, bits):
            heapq.heappush(queue, (pair[0], start, bits))

    for start, bits in by_place:
        if not start >> bits & 1:
            offer(start, bits)
    while queue and count > 0:
        _, start, bits = heapq.heappop(queue)
        # Earlier merges may have changed what this one would do to its group.
        if pair := cheapest(start, bits):
            _, piece, into = pair
            merged(piece, into)
            del by_place[start, bits], by_place[start + (1 << bits), bits]
            by_place[start, bits + 1] = _joined(piece, into, domain)
            offer(start & ~(1 << (bits + 1)), bits + 1)
            count -= 1
    return list(by_place.values())


def _place(prefix: IPNetwork) -> tuple[int, int]:
    return position(prefix), prefix.max_prefixlen - prefix.prefixlen


def _joined(piece: PieceState, into: PieceState, domain: DomainConfig) -> PieceState:
    prefix = into.prefix.supernet()
    return PieceState(
        prefix,
        into.group,
        divisible=domain.balancer.bits_to_split(prefix) > 0,
        rate=piece.rate + into.rate,
        parent_rate=None if piece.parent_rate is None and into.parent_rate is None else math.inf,
        pinned=piece.pinned or into.pinned,
        cooldown=max(piece.cooldown, into.cooldown),
    )
