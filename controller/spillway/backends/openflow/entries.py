"""Entries of a flow table, in no particular OpenFlow version."""

import hashlib
from dataclasses import dataclass, field, fields, replace
from enum import Enum, IntEnum
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from spillway.api.values import IPNetwork, spell_prefix

ETH_ARP = 0x0806
ETH_IP = {4: 0x0800, 6: 0x86DD}
PROTOCOLS = {"tcp": 6, "udp": 17, "icmpv6": 58}
FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10

# The top 16 bits of a cookie, "SP", tell our entries from other programs'.
COOKIE_MARK = 0x5350 << 48
COOKIE_MARK_MASK = 0xFFFF << 48
# The priority of entries that are not meant for packets. They lie under every catch-all.
UNREACHED = 1


class Band(IntEnum):
    """An entry's priority is its band plus a rank below 1000; narrower matches rank higher."""

    CATCH_ALL = 1000
    ASSIGNMENT = 2000
    STANDING = 2500
    LOCAL = 3000
    BYPASS = 4000
    MIRRORED_BYPASS = 5000
    WHITELIST = 6000
    BLOCK = 7000


class Direction(Enum):
    OUT = "out"
    IN = "in"


class Via(NamedTuple):
    """Whichever member of a cluster serves a slot. A `Table` turns it into real outputs."""

    # Tells the domain.
    wan_port: int
    # None for traffic with no local address.
    slot: int | None
    direction: Direction


class Group(NamedTuple):
    """An OpenFlow group with one output."""

    id: int


Output = int | Group | Via


class Flags(NamedTuple):
    value: int
    mask: int

    def __str__(self) -> str:
        return f"{self.value:#x}/{self.mask:#x}"


@dataclass(frozen=True, slots=True)
class Match:
    """None matches anything. There is no VLAN field: tagged and untagged frames fare alike."""

    in_port: int | None
    multicast: bool | None = None
    eth_type: int | None = None
    src: IPNetwork | None = None
    dst: IPNetwork | None = None
    proto: int | None = None
    src_port: int | None = None
    dst_port: int | None = None
    icmpv6_type: int | None = None
    tcp_flags: Flags | None = None
    # With one of these, the port stands for all that agree with it in these bits.
    src_port_mask: int | None = None
    dst_port_mask: int | None = None

    def __post_init__(self) -> None:
        if prefix := self.src or self.dst:
            object.__setattr__(self, "eth_type", ETH_IP[prefix.version])

    def __str__(self) -> str:
        return ",".join(
            [
                f"{name}={value if type(value) is int else _spelled(value)}"
                for name, value in zip(_FIELDS, _values_of(self), strict=True)
                if value is not None
            ]
        )


_FIELDS = tuple(each.name for each in fields(Match))
_values_of = attrgetter(*_FIELDS)


# Spelling is the dearest part of an entry, and others with the same values follow at once.
@lru_cache(maxsize=1024, typed=True)
def _spelled(value: object) -> str:
    return spell_prefix(value) if isinstance(value, IPNetwork) else str(value)


class Place(NamedTuple):
    """What tells one entry of a switch's table from all others, and so names it in a delete."""

    priority: int
    # Ours, or in the switch's own encoding.
    match: Match | bytes


@dataclass(frozen=True, slots=True)
class Entry:
    priority: int
    match: Match
    # No outputs means drop.
    outputs: tuple[Output, ...]
    # Which of a shunt's byte counts this entry adds to, if any.
    counts_as: Direction | None = None
    # For a bypass or a whitelist: the outputs that its packets have without it.
    default_path: tuple[Output, ...] | None = None
    cookie: int = field(init=False)

    def __post_init__(self) -> None:
        # Cookies outlive the controller in the switch. Only the fields that are set go into
        # the hash, so that a version with more fields still recognises them.
        digest = hashlib.blake2b(f"{self.priority} {self.match}".encode(), digest_size=6).digest()
        object.__setattr__(self, "cookie", COOKIE_MARK | int.from_bytes(digest))

    @property
    def place(self) -> Place:
        return Place(self.priority, self.match)


def with_cookie(entry: Entry, cookie: int) -> Entry:
    """A copy that does not bear our mark, and which reconciliation therefore leaves alone."""
    copy = replace(entry)
    object.__setattr__(copy, "cookie", cookie)
    return copy


def is_ours(cookie: int) -> bool:
    return cookie & COOKIE_MARK_MASK == COOKIE_MARK


def is_our_priority(priority: int) -> bool:
    return priority == UNREACHED or Band.CATCH_ALL <= priority < Band.BLOCK + 1000


def is_bypass(entry: Entry) -> bool:
    """Whether it takes packets around the firewall, for a shunt or for a standing bypass."""
    return entry.counts_as is not None and entry.priority < Band.WHITELIST
