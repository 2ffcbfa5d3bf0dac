"""Ranks the pairs of hosts and the services that carry the large transfers."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from heapq import nsmallest

from spillway.estimate.result import Pair, Port, Side
from spillway.estimate.transfers import Transfer

_MOST_PROTOCOLS = 5
# A pair with more ports than this, from 1024 up, is shown with their range.
_MOST_PORTS = 4
# Zeek begins the name with `-` if it has given up on the protocol.
_PROTOCOL = re.compile(r"(?<![^,])[^-,][^,]*")


@dataclass(slots=True)
class _Sum:
    transfers: int = 0
    connections: int = 0
    bytes: int = 0
    from_client: int = 0
    bypassed: int = 0
    pairs: int = 0
    protocols: tuple[str, ...] = ()

    def add(self, other: "_Sum") -> None:
        self.transfers += other.transfers
        self.connections += other.connections
        self.bytes += other.bytes
        self.from_client += other.from_client
        self.bypassed += other.bypassed
        if other.protocols != self.protocols:
            self.protocols = tuple(sorted({*self.protocols, *other.protocols})[:_MOST_PROTOCOLS])


@dataclass(slots=True)
class _Pair:
    hosts: tuple[str, str]
    side: Side
    sum: _Sum = field(default_factory=_Sum)
    ports: set[tuple[str, int]] = field(default_factory=set)

    def rank(self) -> tuple[int, tuple[str, str]]:
        return -self.sum.bytes, self.hosts


class Ranking:
    """Takes the transfers pair by pair, and keeps only the `limit` largest pairs."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._pairs: list[_Pair] = []
        self._ports: dict[tuple[str, int], _Sum] = defaultdict(_Sum)
        self.total = _Sum()

    def add(self, transfer: Transfer, side: Side, bypassed: int) -> None:
        client, server, port, proto = transfer.service
        if not self._pairs or self._pairs[-1].hosts != (client, server):
            if len(self._pairs) >= 10 * self._limit:
                self._pairs = nsmallest(self._limit, self._pairs, key=_Pair.rank)
            self._pairs.append(_Pair((client, server), side))
            self.total.pairs += 1
        pair, connections = self._pairs[-1], transfer.connections
        labels = {each.protocols for each in connections}
        added = _Sum(
            transfers=int(not transfer.continues),
            connections=len(connections),
            bytes=sum(each.bytes for each in connections),
            from_client=sum(c.size if c.client_sends else c.bytes - c.size for c in connections),
            bypassed=bypassed,
            protocols=tuple(sorted({name for each in labels for name in protocols_in(each)})),
        )
        self._ports[proto, port].pairs += (proto, port) not in pair.ports
        pair.ports.add((proto, port))
        if pair.side == "unknown":
            pair.side = side
        for each in (pair.sum, self._ports[proto, port], self.total):
            each.add(added)

    def pairs(self) -> list[Pair]:
        return [
            Pair(
                client=pair.hosts[0],
                server=pair.hosts[1],
                local=pair.side,
                ports=_ranges({port for _, port in pair.ports}),
                protocols=list(pair.sum.protocols),
                transfers=pair.sum.transfers,
                connections=pair.sum.connections,
                bytes=pair.sum.bytes,
                bytes_from_client=pair.sum.from_client,
                bypassed_bytes=pair.sum.bypassed,
            )
            for pair in nsmallest(self._limit, self._pairs, key=_Pair.rank)
        ]

    def services(self) -> tuple[list[Port], int]:
        """Return the largest services, and the number of the others."""
        largest = nsmallest(self._limit, self._ports.items(), key=lambda e: (-e[1].bytes, e[0]))
        ports = [
            Port(
                proto=proto,
                port=port,
                protocols=list(each.protocols),
                pairs=each.pairs,
                transfers=each.transfers,
                bytes=each.bytes,
            )
            for (proto, port), each in largest
        ]
        return ports, len(self._ports) - len(ports)


def protocols_in(column: str) -> list[str]:
    """Return the names in conn.log's column `service`."""
    return [name for name in _PROTOCOL.findall(column.lower()) if name != "(empty)"]


def _ranges(ports: set[int]) -> list[str]:
    high = sorted(port for port in ports if port >= 1024)
    if len(high) <= _MOST_PORTS:
        return [str(port) for port in sorted(ports)]
    return [*(str(port) for port in sorted(ports) if port < 1024), f"{high[0]}-{high[-1]}"]
