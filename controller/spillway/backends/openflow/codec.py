"""What the controller needs of a version of OpenFlow.

os-ken encodes the requests. Replies are read with `struct`: few fields are needed, and os-ken
takes hundreds of times as long over a large table.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

from os_ken.ofproto import ofproto_protocol

from spillway.backends.openflow.entries import Entry, Place
from spillway.backends.openflow.table_diff import Row
from spillway.backends.openflow.wire import TLV, unpack

# All ones is how a switch says that it has no such counter.
EVERY_BIT = 2**64 - 1
_PORT_DELETED = 1
_MORE_PARTS = 1


def counter(value: int) -> int | None:
    return None if value == EVERY_BIT else value


class SwitchError(NamedTuple):
    text: str
    table_full: bool

    def __str__(self) -> str:
        return self.text


class Port(NamedTuple):
    """The numbers are OpenFlow's own bitmaps."""

    number: int
    mac: str
    name: str
    config: int
    state: int
    current: int
    advertised: int
    supported: int
    peer: int

    @property
    def up(self) -> bool:
        """The lowest bits say that it is switched off, and that it has no link."""
        return not (self.config | self.state) & 1


class Slice(NamedTuple):
    """A request for the entries whose cookies have these bits under this mask."""

    request: Callable[[int], bytes]
    bits: int
    mask: int


class Codec(ABC):
    """One for each connection."""

    version: ClassVar[int]
    name: ClassVar[str]
    # Whether it matches IPv6 and TCP flags, and keeps the counters of an entry that is added again.
    modern: ClassVar[bool]
    # What does not work with it, for status.
    lost: ClassVar[tuple[str, ...]] = ()
    highest_port: ClassVar[int]
    # Kinds of messages.
    barrier_reply: ClassVar[int]
    read_reply: ClassVar[int]
    ports_reply: ClassVar[int]
    _port: ClassVar[struct.Struct]

    def __init__(self) -> None:
        # The table to use. OpenFlow 1.0 leaves that to the switch.
        self.table = 0
        self._datapath = ofproto_protocol.ProtocolDesc(self.version)
        self._parser = self._datapath.ofproto_parser
        self._barrier = self.encode_barrier(0)[:4]

    def features_request(self, xid: int) -> bytes:
        return self._encode(self._parser.OFPFeaturesRequest(self._datapath), xid)

    def echo_reply(self, xid: int, data: bytes) -> bytes:
        return self._encode(self._parser.OFPEchoReply(self._datapath, data), xid)

    def config_request(self, xid: int) -> bytes:
        return self._encode(self._parser.OFPGetConfigRequest(self._datapath), xid)

    def set_config(self, xid: int, flags: int, packet_in_length: int) -> bytes:
        return self._encode(self._parser.OFPSetConfig(self._datapath, flags, packet_in_length), xid)

    def barrier(self, xid: int) -> bytes:
        """It is only a header, which ends with the transaction id."""
        return self._barrier + xid.to_bytes(4)

    def encode_barrier(self, xid: int) -> bytes:
        return self._encode(self._parser.OFPBarrierRequest(self._datapath), xid)

    def can_hold(self, entry: Entry) -> bool:
        return True

    def has_more_parts(self, kind: int, body: bytes) -> bool:
        return kind == self.read_reply and bool(unpack(TLV, body)[1] & _MORE_PARTS)

    def parse_port_status(self, body: bytes) -> tuple[int, Port | None]:
        """A port's number, and the port unless it is gone."""
        port = self._parse_port(body, 8)
        return port.number, None if body[0] == _PORT_DELETED else port

    @abstractmethod
    def add(self, xid: int, entry: Entry, hard_timeout: int) -> bytes:
        """Adding an entry that exists restarts its timeout.

        There is no idle timeout: the switch would end one direction of a shunt without the other.
        """

    @abstractmethod
    def delete(self, xid: int, cookie: int, place: Place) -> bytes:
        """Strictly, so that it takes one entry at most, even if the switch ignores the cookie."""

    @abstractmethod
    def read_request(self, xid: int, entry: Entry, mask: int = EVERY_BIT) -> bytes:
        """Ask for one entry, by these bits of its cookie. The reply may hold others too."""

    @abstractmethod
    def slices(self, entries: int) -> list[Slice]:
        """Requests that between them read a table of about this size."""

    @abstractmethod
    def ports_request(self, xid: int) -> bytes: ...

    @abstractmethod
    def parse_rows(self, body: bytes) -> Iterator[Row]:
        """The entries in one part of the reply to `read_request`."""

    @abstractmethod
    def parse_ports(self, body: bytes) -> list[Port]: ...

    @abstractmethod
    def parse_error(self, body: bytes) -> SwitchError: ...

    def _encode(self, message: Any, xid: int) -> bytes:
        message.set_xid(xid)
        message.serialize()
        return bytes(message.buf)

    def _parse_ports(self, body: bytes, start: int) -> list[Port]:
        return [self._parse_port(body, at) for at in range(start, len(body), self._port.size)]

    def _parse_port(self, body: bytes, offset: int) -> Port:
        number, mac, name, *bitmaps = unpack(self._port, body, offset)
        text = name.partition(b"\0")[0].decode(errors="replace")
        return Port(number, mac.hex(":"), text, *bitmaps)
