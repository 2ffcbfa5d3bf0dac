"""Find the prefix that holds an address, however many prefixes there are."""

from bisect import bisect_right
from collections.abc import Mapping
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import Generic, TypeVar

IPAddress = IPv4Address | IPv6Address
IPNetwork = IPv4Network | IPv6Network
T = TypeVar("T")


def position(what: IPNetwork | IPAddress) -> int:
    """Orders addresses, and prefixes that do not overlap: IPv4 first."""
    address = what.network_address if isinstance(what, IPNetwork) else what
    return int(address) + ((address.version == 6) << 128)


class PrefixMap(Generic[T]):
    """Its prefixes must not overlap."""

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
    """`ip_network` would spell the address and parse it again, and make a copy for each entry."""
    return IPv4Network(int(host)) if host.version == 4 else IPv6Network(int(host))
