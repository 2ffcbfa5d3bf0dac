"""Says which of a transfer's hosts is local, and so whether it crosses the border."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from ipaddress import collapse_addresses, ip_address, ip_network

from spillway.api.values import IPNetwork
from spillway.estimate.result import Side
from spillway.estimate.transfers import Transfer
from spillway.model.topology import NOT_ROUTED
from spillway.util.prefix_map import PrefixMap

_SIDES: dict[tuple[bool | None, bool | None], Side] = {
    (True, False): "client",
    (False, True): "server",
    (True, True): "both",
    (False, False): "neither",
}
_address = lru_cache(maxsize=4096)(ip_address)


class Hosts:
    """The addresses of some prefixes, which may overlap."""

    def __init__(self, prefixes: Iterable[IPNetwork]) -> None:
        given = list(prefixes)
        v4 = collapse_addresses(each for each in given if each.version == 4)
        v6 = collapse_addresses(each for each in given if each.version == 6)
        self._map = PrefixMap(dict.fromkeys([*v4, *v6], True))

    def __contains__(self, host: str) -> bool:
        return bool(self._map.get(_address(host)))


class Border:
    def __init__(self, local: Sequence[IPNetwork], *, logs_know: bool) -> None:
        """Go by the prefixes `local`. With none, go by conn.log's columns if `logs_know`."""
        self._local = Hosts(local) if local else None
        self._logs_know = logs_know
        # The last of these has the IPv6 spellings of IPv4 addresses.
        self._not_routed = Hosts([*NOT_ROUTED, ip_network("::/80")])

    def local_side(self, transfer: Transfer) -> Side:
        client, server, port, _ = transfer.service
        unroutable = client in self._not_routed or server in self._not_routed
        if unroutable or port == 0 or (":" in client) != (":" in server):
            return "neither"
        if _address(client) == _address(server):
            return "both"
        if self._local:
            return _SIDES[client in self._local, server in self._local]
        first = transfer.connections[0]
        flags = (first.local_orig, first.local_resp) if self._logs_know else (None, None)
        return _SIDES.get(flags, "unknown")


def crosses(side: Side) -> bool:
    return side not in ("both", "neither")
