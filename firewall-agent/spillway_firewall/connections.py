"""Conntrack's entries as values. The constants come from the kernel's nfnetlink_conntrack.h."""

import socket
import struct
from enum import IntEnum
from functools import cached_property
from ipaddress import ip_address
from typing import Literal, NamedTuple

from spillway.api.messages import Flow
from spillway_firewall import netlink

TCP, UDP = socket.IPPROTO_TCP, socket.IPPROTO_UDP
PROTOCOLS: dict[int, Literal["tcp", "udp"]] = {TCP: "tcp", UDP: "udp"}
SEEN_REPLY, ASSURED, CONFIRMED = 0x2, 0x4, 0x8


class Field(IntEnum):
    """An attribute of a conntrack entry."""

    ORIGINAL = 1
    REPLY = 2
    STATUS = 3
    PROTOCOL_INFO = 4
    TIMEOUT = 7
    MARK = 8
    ID = 12
    ZONE = 18
    MARK_MASK = 21
    FILTER = 25


class State(IntEnum):
    """The state of a TCP connection."""

    NONE = 0
    SYN_SENT = 1
    SYN_RECEIVED = 2
    ESTABLISHED = 3
    FIN_WAIT = 4
    CLOSE_WAIT = 5
    LAST_ACK = 6
    TIME_WAIT = 7
    CLOSE = 8
    SIMULTANEOUS_OPEN = 9


# In these states one end has closed, and the other may go on sending for hours.
HALF_CLOSED = State.FIN_WAIT, State.CLOSE_WAIT
CLOSED = State.LAST_ACK, State.TIME_WAIT, State.CLOSE

# These are the attributes of a tuple, and of its two parts.
ADDRESSES, TRANSPORT = 1, 2
PROTOCOL, SOURCE_PORT, DESTINATION_PORT = 1, 2, 3
_SOURCE_BY_LENGTH = {4: 1, 16: 3}
# These are the attributes and flags inside `Field.PROTOCOL_INFO`.
TCP_INFO, TCP_STATE, TCP_FLAGS = 1, 1, (4, 5)
LIBERAL, UNACKNOWLEDGED, HIGHEST_ACK_KNOWN = 0x08, 0x10, 0x20


class Key(NamedTuple):
    """One direction of a connection. The kernel finds an entry by either direction."""

    proto: int
    src: bytes
    src_port: int
    dst: bytes
    dst_port: int

    @classmethod
    def of(cls, flow: Flow) -> "Key":
        """Return the key of a flow. A port that the flow leaves open becomes 0."""
        proto = UDP if flow.proto == "udp" else TCP
        return cls(
            proto, flow.orig_h.packed, flow.orig_p or 0, flow.resp_h.packed, flow.resp_p or 0
        )

    @property
    def family(self) -> int:
        return socket.AF_INET if len(self.src) == 4 else socket.AF_INET6

    @property
    def reverse(self) -> "Key":
        return Key(self.proto, self.dst, self.dst_port, self.src, self.src_port)

    def flow(self) -> Flow:
        """Return this key as a flow. Raise `ValueError` if no shunt can match it, as for port 0."""
        return Flow(
            proto=PROTOCOLS[self.proto],
            orig_h=ip_address(self.src),
            orig_p=self.src_port,
            resp_h=ip_address(self.dst),
            resp_p=self.dst_port,
        )

    def encode(self, field: Field = Field.ORIGINAL) -> bytes:
        source = _SOURCE_BY_LENGTH[len(self.src)]
        return netlink.nested(
            field,
            netlink.nested(
                ADDRESSES,
                netlink.attribute(source, self.src),
                netlink.attribute(source + 1, self.dst),
            ),
            netlink.nested(
                TRANSPORT,
                netlink.number(PROTOCOL, self.proto, 1),
                netlink.number(SOURCE_PORT, self.src_port, 2),
                netlink.number(DESTINATION_PORT, self.dst_port, 2),
            ),
        )

    def __str__(self) -> str:
        src, dst = (
            f"[{ip_address(a)}]" if len(a) == 16 else ip_address(a) for a in (self.src, self.dst)
        )
        return (
            f"{PROTOCOLS.get(self.proto, self.proto)} {src}:{self.src_port} {dst}:{self.dst_port}"
        )


class Entry:
    """One entry of the conntrack table.

    The agent ignores most events, so an entry decodes its fields only when they are read.
    """

    def __init__(self, fields: dict[int, bytes]) -> None:
        self._fields = fields
        self._key: Key | None = None
        self.mark = self._number(Field.MARK)

    @property
    def key(self) -> Key:
        self._key = self._key or _key(self._fields[Field.ORIGINAL])
        return self._key

    @property
    def id(self) -> int:
        return self._number(Field.ID)

    @property
    def status(self) -> int:
        return self._number(Field.STATUS)

    @property
    def timeout(self) -> int:
        return self._number(Field.TIMEOUT)

    @property
    def zone(self) -> int:
        return self._number(Field.ZONE)

    @property
    def translated(self) -> bool:
        return _key(self._fields[Field.REPLY]) != self.key.reverse

    @property
    def state(self) -> int | None:
        """The TCP state. It is None for UDP, and in an event that changed another field."""
        return self._tcp[TCP_STATE][0] if self._tcp else None

    @property
    def awaits_ack(self) -> bool:
        """Whether a liberal entry is waiting for an ACK.

        The kernel has lost track of its sequence numbers, so it may wait for ever, and it keeps the
        timeout short meanwhile.
        """
        flags = (self._tcp.get(direction, b"\0")[0] for direction in TCP_FLAGS)
        return any(each & LIBERAL and each & UNACKNOWLEDGED for each in flags)

    @cached_property
    def _tcp(self) -> dict[int, bytes]:
        info = netlink.attributes(self._fields.get(Field.PROTOCOL_INFO, b""))
        return netlink.attributes(info.get(TCP_INFO, b""))

    @property
    def has_unique_key(self) -> bool:
        """Whether a lookup by key finds this entry again."""
        return not self.zone and self.key.proto not in (socket.IPPROTO_ICMP, socket.IPPROTO_ICMPV6)

    @property
    def established(self) -> bool:
        """Whether the connection is established and has had a reply.

        The state alone is not enough: a firewall that picks connections up midway calls a single
        stray ACK established.
        """
        return bool(self.status & SEEN_REPLY) and self.state in (None, State.ESTABLISHED)

    def _number(self, field: Field) -> int:
        return int.from_bytes(self._fields.get(field, b""))


def _layout(size: int) -> tuple[struct.Struct, tuple[bytes, ...]]:
    """Return the kernel's usual layout of a tuple, and the bytes between its five values."""
    layout = struct.Struct(f"!8s{size}s4s{size}s8sB7sH6sH2x")
    example = Key(TCP, bytes(size), 0, bytes(size), 0).encode()[4:]
    return layout, layout.unpack(example)[::2]


_USUAL_LAYOUTS = {layout.size: (layout, between) for layout, between in map(_layout, (4, 16))}


def _key(data: bytes) -> Key:
    # Try the usual layout first, because walking the attributes is most of the cost of an event.
    if (usual := _USUAL_LAYOUTS.get(len(data))) and (found := usual[0].unpack(data))[::2] == usual[
        1
    ]:
        src, dst, proto, src_port, dst_port = found[1::2]
        return Key(proto, src, src_port, dst, dst_port)
    parts = netlink.attributes(data)
    addresses, transport = (
        netlink.attributes(parts[ADDRESSES]),
        netlink.attributes(parts[TRANSPORT]),
    )
    source = min(addresses)
    return Key(
        transport[PROTOCOL][0],
        addresses[source],
        int.from_bytes(transport.get(SOURCE_PORT, b"")),
        addresses[source + 1],
        int.from_bytes(transport.get(DESTINATION_PORT, b"")),
    )
