"""Decide which connections cross this firewall.

In a cluster, a member's table also has replicas of every other member's connections.
"""

from bisect import bisect_right
from collections.abc import Iterable

from spillway.api.firewall import Region
from spillway.api.values import IPNetwork
from spillway_firewall.connections import Key

_EVERYTHING = Region(local=[], slots=[], outside=True)


class _Ranges:
    def __init__(self, prefixes: Iterable[IPNetwork]) -> None:
        ends = ((p.network_address.packed, p.broadcast_address.packed) for p in prefixes)
        self._ranges = sorted((len(first), first, last) for first, last in ends)

    def __contains__(self, address: bytes) -> bool:
        index = bisect_right(self._ranges, (len(address), address), key=lambda each: each[:2]) - 1
        if index < 0:
            return False
        size, _, last = self._ranges[index]
        return size == len(address) and address <= last


class OwnedPrefixes:
    """The local prefixes that this firewall serves, as a container of connections.

    A firewall owns every connection until the controller assigns it a region.
    """

    def __init__(self, region: Region = _EVERYTHING) -> None:
        self.reconfigure(region)

    def reconfigure(self, region: Region) -> None:
        self.region = region
        self._local, self._slots = _Ranges(region.local), _Ranges(region.slots)

    def __contains__(self, key: Key) -> bool:
        if key.src in self._slots or key.dst in self._slots:
            return True
        return self.region.outside and key.src not in self._local and key.dst not in self._local
