"""The partition of a domain's local prefixes among its sensor groups."""

import ipaddress
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from spillway.api.values import IPAddress, IPNetwork
from spillway.config.network import Domain

# A share is cut at a multiple of at most 1/16 of its size. Cutting at the exact address
# would cost a piece, and so table entries, for nearly every bit of the address.
_STEPS_PER_SHARE = 16


class Piece(NamedTuple):
    prefix: IPNetwork
    group: str


@dataclass(frozen=True)
class Assignment:
    pieces: tuple[Piece, ...]

    def group_of(self, address: IPAddress) -> str | None:
        return next((piece.group for piece in self.pieces if address in piece.prefix), None)


def even_split(domain: Domain) -> Assignment:
    """Give each group an equal share of the local addresses, of IPv4 and of IPv6."""
    groups = sorted(domain.sensor_groups)
    families = ([p for p in domain.prefixes if p.version == version] for version in (4, 6))
    return Assignment(tuple(piece for family in families for piece in _split(family, groups)))


def _split(prefixes: Sequence[IPNetwork], groups: Sequence[str]) -> Iterator[Piece]:
    total = sum(prefix.num_addresses for prefix in prefixes)
    step = 1 << max(0, (total // (len(groups) * _STEPS_PER_SHARE)).bit_length() - 1)
    ends = [total * (n + 1) // len(groups) // step * step for n in range(len(groups) - 1)]
    shares = list(zip(groups, [0, *ends], [*ends, total], strict=True))
    # Laid end to end, largest first, every prefix starts at a multiple of its own size.
    start = 0
    for prefix in sorted(prefixes, key=lambda p: p.prefixlen):
        for group, low, high in shares:
            first, last = max(low - start, 0), min(high - start, prefix.num_addresses) - 1
            if first <= last:
                for piece in ipaddress.summarize_address_range(prefix[first], prefix[last]):
                    yield Piece(piece, group)
        start += prefix.num_addresses
