"""Which entries take a packet. Tests hold this equal to Open vSwitch."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from spillway.api.values import IPAddress
from spillway.backends.openflow.entries import ACK, ETH_IP, PROTOCOLS, Match

_IPV6_FRAGMENT = 44


@dataclass(frozen=True)
class Packet:
    """The fields of a packet that entries can match."""

    in_port: int
    # The Ethernet type is needed only for a frame that is not IP.
    eth_type: int | None = None
    src: IPAddress | None = None
    dst: IPAddress | None = None
    proto: int = PROTOCOLS["tcp"]
    # None stands for a port that no entry names.
    src_port: int | None = None
    dst_port: int | None = None
    flags: int = ACK
    icmp_type: int = 1
    fragment: Literal["first", "later"] | None = None
    multicast: bool = False
    # None stands for an untagged frame too. Each frame is taken to be addressed to the firewall.
    vlan: int | None = None

    def as_read(self) -> Self:
        """Return the fields as Open vSwitch reads them.

        It reads no ports from any fragment, and no flags from a later one.
        """
        if self.src is None:
            return self
        read = replace(self, eth_type=ETH_IP[self.src.version])
        if self.fragment:
            read = replace(read, src_port=0, dst_port=0, icmp_type=0)
        if self.fragment == "later":
            proto = _IPV6_FRAGMENT if self.src.version == 6 else self.proto
            read = replace(read, flags=0, proto=proto)
        return read


def matches_hosts(match: Match, packet: Packet) -> bool:
    return (match.src is None or (packet.src is not None and packet.src in match.src)) and (
        match.dst is None or (packet.dst is not None and packet.dst in match.dst)
    )


def matches(match: Match, read: Packet, *, any_port: bool = False) -> bool:
    """Whether a match takes a packet from `as_read`. `any_port` ignores where it entered."""
    flags = match.tcp_flags
    return (
        (any_port or match.in_port in (None, read.in_port))
        and (any_port or match.vlan in (None, read.vlan or 0))
        and match.multicast in (None, read.multicast)
        and match.eth_type in (None, read.eth_type)
        and match.proto in (None, read.proto)
        and match.icmpv6_type in (None, read.icmp_type)
        and _port_matches(match.src_port, match.src_port_mask, read.src_port)
        and _port_matches(match.dst_port, match.dst_port_mask, read.dst_port)
        and (flags is None or read.flags & flags.mask == flags.value)
        and matches_hosts(match, read)
    )


def _port_matches(wanted: int | None, mask: int | None, port: int | None) -> bool:
    return wanted is None or (port is not None and port & (mask or 0xFFFF) == wanted)
