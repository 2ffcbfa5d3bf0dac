"""Which connections a bypass covers."""

from ipaddress import ip_address
from typing import NamedTuple

from spillway.api.firewall import StandingMatch
from spillway.api.messages import Flow
from spillway_firewall.connections import TCP, UDP, Key


class Standing(NamedTuple):
    """A standing bypass, in the terms of conntrack's keys."""

    proto: int
    host: bytes
    match: StandingMatch

    def covers(self, key: Key) -> bool:
        proto, host, host_port, peer, peer_port = key if key.src == self.host else key.reverse
        match = self.match
        ports = {"host": [host_port], "peer": [peer_port], "either": [host_port, peer_port]}
        return (
            (proto, host) == (self.proto, self.host)
            and any(a <= port <= b for port in ports[match.side] for a, b in match.ports)
            and not any(ip_address(peer) in prefix for prefix in match.except_peers)
        )


# A shunt's match is a key with the lower address first, and 0 for an open port.
Match = Key | Standing


def match_of(match: Flow | StandingMatch) -> Match:
    if isinstance(match, Flow):
        return in_order(Key.of(match))
    return Standing(UDP if match.proto == "udp" else TCP, match.host.packed, match)


def in_order(key: Key) -> Key:
    return key if key.src < key.dst else key.reverse


def exact_key(match: Match) -> Key | None:
    """The one connection that it covers, if it leaves no port open."""
    return match if isinstance(match, Key) and match.src_port and match.dst_port else None
