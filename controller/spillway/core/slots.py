"""Finding a cluster's slots. They follow from the config alone, so no sensor move changes one."""

from bisect import bisect_right

from spillway.api.values import IPAddress, IPNetwork
from spillway.config.network import Domain
from spillway.config.prefix_map import position


def slot_of(domain: Domain, address: IPAddress) -> int | None:
    index = bisect_right(domain.slots, position(address), key=position) - 1
    return index if index >= 0 and address in domain.slots[index] else None


def cells(domain: Domain, prefix: IPNetwork) -> list[IPNetwork]:
    """A local prefix, cut where it spans several slots."""
    if domain.cluster is None:
        return [prefix]
    first, last = slot_of(domain, prefix.network_address), slot_of(domain, prefix.broadcast_address)
    return [prefix] if first == last or last is None else domain.slots[first : last + 1]
