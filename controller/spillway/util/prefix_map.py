"""Finds the prefix that contains an address, by binary search."""

from bisect import bisect_right
from collections.abc import Mapping
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import Generic, TypeVar

IPAddress = IPv4Address | IPv6Address
IPNetwork = IPv4Network | IPv6Network
T = TypeVar("T")


def position(what: IPNetwork | IPAddress) -> int:
    """Return a sort key for addresses, or for prefixes that do not overlap. IPv4 sorts first."""
    address = what.network_address if isinstance(what, IPNetwork) else what
    return int(address) + ((address.version == 6) << 128)


class PrefixMap(Generic[T]):
    """Maps an address to the value of its prefix. The prefixes must not overlap."""

    def __init__(self, values: Mapping[IPNetwork, T]) -> None:
        prefixes = sorted(values, key=position)
        self._firsts = [position(prefix) for prefix in prefixes]
        self._lasts = [position(prefix.broadcast_address) for prefix in prefixes]
        self._values = [values[prefix] for prefix in prefixes]

    def get(self, address: IPAddress) -> T | None:
        index = bisect_right(self._firsts, place := position(address)) - 1
        return self._values[index] if index >= 0 and place <= self._lasts[index] else None


@lru_cache(maxsize=1024)
def host_prefix(host: IPAddress) -> IPNetwork:
    """Return a host's /32 or /128. This is faster than `ip_network`, and shares its results."""
    return IPv4Network(int(host)) if host.version == 4 else IPv6Network(int(host))
