"""Split pieces to see and move their traffic more finely, and merge others to pay for it."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence

from spillway.api.values import IPNetwork
from spillway.model.topology import DomainConfig
from spillway.sensors.parts import Part
from spillway.util.prefix_map import position

# Splitting moves nothing, and each bit at once saves a round.
MAX_BITS = 4

# What it costs to merge one part into another, its sibling. Infinite if that must not happen.
Cost = Callable[[Part, Part], float]


def split(
    parts: Iterable[Part], chosen: Sequence[Part], spare: int, domain: DomainConfig
) -> list[Part]:
    """Cut the chosen parts into at most `spare` more, the busiest most finely."""
    bits = dict.fromkeys(map(id, chosen), 0)
    queue = [(-part.rate, position(part.prefix), part) for part in chosen]
    heapq.heapify(queue)
    while queue:
        rate, at, part = heapq.heappop(queue)
        most = min(MAX_BITS, domain.balancer.bits_to_split(part.prefix))
        if (more := 1 << bits[id(part)]) <= spare and bits[id(part)] < most:
            spare -= more
            bits[id(part)] += 1
            heapq.heappush(queue, (rate / 2, at, part))
    result = []
    for part in parts:
        if count := bits.get(id(part)):
            result += [
                part._replace(
                    prefix=prefix,
                    divisible=domain.balancer.bits_to_split(prefix) > 0,
                    rate=part.rate / (1 << count),
                    cut_from=part.rate if count > 1 or part.solid else math.inf,
                    solid=False,
                )
                for prefix in part.prefix.subnets(count)
            ]
        else:
            result.append(part)
    return result


def price(chosen: Iterable[Part], bits: int, domain: DomainConfig) -> int:
    """How many more prefixes it takes to split each of these by so many bits."""
    return sum((1 << min(bits, domain.balancer.bits_to_split(p.prefix))) - 1 for p in chosen)


def merge(
    parts: Iterable[Part],
    count: int,
    domain: DomainConfig,
    cost: Cost,
    merged: Callable[[Part, Part], None] = lambda _part, _into: None,
) -> list[Part]:
    """Join up to `count` pairs of siblings, the cheapest first, within the config's prefixes."""
    by_place = {_place(part.prefix): part for part in parts}
    roots = set(map(_place, domain.prefixes))
    queue: list[tuple[float, int, int]] = []

    def cheapest(start: int, bits: int) -> tuple[float, Part, Part] | None:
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
            _, part, into = pair
            merged(part, into)
            del by_place[start, bits], by_place[start + (1 << bits), bits]
            by_place[start, bits + 1] = _joined(part, into, domain)
            offer(start & ~(1 << (bits + 1)), bits + 1)
            count -= 1
    return list(by_place.values())


def _place(prefix: IPNetwork) -> tuple[int, int]:
    return position(prefix), prefix.max_prefixlen - prefix.prefixlen


def _joined(part: Part, into: Part, domain: DomainConfig) -> Part:
    prefix = into.prefix.supernet()
    return Part(
        prefix,
        into.group,
        divisible=domain.balancer.bits_to_split(prefix) > 0,
        rate=part.rate + into.rate,
        cut_from=None if part.cut_from is None and into.cut_from is None else math.inf,
        pinned=part.pinned or into.pinned,
        rest=max(part.rest, into.rest),
    )
