"""Refuses a block that, alone or with others, would cut off much of the site or the Internet."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from ipaddress import ip_network

from spillway.api.messages import Code, Prefix, Refusal
from spillway.api.values import IPNetwork
from spillway.model.shunt import Key, Shunt
from spillway.model.topology import DomainConfig

# Blocks stay below one part in so many of each local prefix, and of the Internet.
PARTS = 4
# A host can be blocked however small its prefix is, until so many of that prefix are.
FREE_HOSTS = 16

_INTERNET = {4: ip_network("0.0.0.0/0"), 6: ip_network("2000::/3")}

# The first address and the number of addresses.
_Range = tuple[int, int]


class _Blocked:
    """What is blocked of one local prefix, or of the Internet."""

    def __init__(self) -> None:
        self._ranges = Counter[_Range]()
        # This sum counts an address twice if two of the ranges have it.
        self._at_most = 0

    def add(self, part: _Range) -> None:
        self._at_most += part[1] * (part not in self._ranges)
        self._ranges[part] += 1

    def remove(self, part: _Range) -> None:
        self._ranges[part] -= 1
        if not self._ranges[part]:
            del self._ranges[part]
            self._at_most -= part[1]

    def excess_with(self, part: _Range, limit: float) -> int | None:
        """Return how many addresses would be blocked, if `part` takes that to the limit."""
        if self._at_most + part[1] < limit or part in self._ranges:
            return None
        after = _addresses_in([*self._ranges, part])
        return after if after >= limit and after > _addresses_in(self._ranges) else None


class BlockWidths:
    """Counts one domain's blocks of addresses and prefixes, active or being installed."""

    def __init__(self) -> None:
        self._blocked: dict[IPNetwork, _Blocked] = defaultdict(_Blocked)
        self._counted: dict[Key, list[tuple[_Blocked, _Range]]] = {}

    def check(self, shunt: Shunt, domain: DomainConfig) -> None:
        for whole, part in _parts(shunt, domain):
            limit = _limit(whole, part)
            if blocked := self._blocked[whole].excess_with(part, limit):
                raise Refusal(Code.TOO_WIDE, _reason(shunt, whole, blocked, part[1] >= limit))

    def add(self, shunt: Shunt, domain: DomainConfig) -> None:
        """Count a block, unless it is too wide by itself: an operator has then meant it."""
        parts = [
            (self._blocked[whole], part)
            for whole, part in _parts(shunt, domain)
            if part[1] < _limit(whole, part)
        ]
        if parts and shunt.key not in self._counted:
            self._counted[shunt.key] = parts
            for blocked, part in parts:
                blocked.add(part)

    def remove(self, key: Key) -> None:
        for blocked, part in self._counted.pop(key, ()):
            blocked.remove(part)


def _parts(shunt: Shunt, domain: DomainConfig) -> Iterator[tuple[IPNetwork, _Range]]:
    """Yield what a shunt blocks of each local prefix and of the Internet."""
    match = shunt.request.match
    if not isinstance(match, Prefix) or shunt.request.wide:
        return
    prefix, wholes = match.prefix, domain.prefixes
    if prefix.prefixlen < prefix.max_prefixlen:
        wholes = [*wholes, _INTERNET[prefix.version]]
    elif not domain.is_local(prefix.network_address):
        # No table holds enough single hosts to make up a share of the Internet.
        return
    for whole in wholes:
        inner, outer = (prefix, whole) if prefix.prefixlen > whole.prefixlen else (whole, prefix)
        if inner.network_address in outer:
            yield whole, (int(inner.network_address), _size(inner))


def _size(prefix: IPNetwork) -> int:
    return 1 << (prefix.max_prefixlen - prefix.prefixlen)


def _limit(whole: IPNetwork, part: _Range) -> float:
    """Return the number of blocked addresses at which a further block is refused."""
    return max(_size(whole) / PARTS, FREE_HOSTS + 1 if part[1] == 1 else 0)


def _addresses_in(ranges: Iterable[_Range]) -> int:
    total = end = 0
    for first, size in sorted(ranges):
        total += max(0, first + size - max(first, end))
        end = max(end, first + size)
    return total


def _reason(shunt: Shunt, whole: IPNetwork, blocked: int, alone: bool) -> str:
    what = f"{whole}, a local prefix of {shunt.domain}"
    if whole is _INTERNET[whole.version]:
        what = f"the IPv{whole.version} Internet"
    others = "" if alone else ", together with the blocks that are in force,"
    return (
        f"a block of {shunt.request.match}{others} would cut off {blocked / _size(whole):.0%} of "
        f'{what}; if that is meant, an operator can ask with --wide, or "wide": true in the API'
    )
