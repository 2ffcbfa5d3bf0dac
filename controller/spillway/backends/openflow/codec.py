"""What all versions of OpenFlow share: the framing, the hello, and the interface of a codec.

os-ken encodes the requests. Replies are parsed with `struct`, because few of their fields are
needed and os-ken takes hundreds of times as long over a large table.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from typing import Any, ClassVar, NamedTuple

from os_ken.ofproto import ofproto_protocol

from spillway.backends.openflow.entries import Entry, Place, Row

HELLO, ERROR, ECHO_REQUEST, FEATURES_REPLY, CONFIG_REPLY = 0, 1, 2, 6, 8
PACKET_IN, PORT_STATUS = 10, 12
TLV = struct.Struct("!HH")

_HEADER = struct.Struct("!BBHI")
_VERSION_BITMAP = 1


class ProtocolError(Exception):
    """The peer has sent something that is not valid in the agreed version of OpenFlow."""


class Message(NamedTuple):
    version: int
    kind: int
    xid: int
    body: bytes


class Framer:
    """Cuts a byte stream into messages. It buffers one unfinished message: 64 KiB at most."""

    def __init__(self) -> None:
        # Until the version is set, only a hello is accepted.
        self.version: int | None = None
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Message]:
        self._buffer += data
        while len(self._buffer) >= _HEADER.size:
            version, kind, length, xid = _HEADER.unpack_from(self._buffer)
            if length < _HEADER.size or (version != self.version and kind != HELLO):
                expected = "an OpenFlow hello" if self.version is None else "the agreed version"
                raise ProtocolError(f"not {expected}: {self._buffer[:8].hex()}")
            if len(self._buffer) < length:
                return
            body = bytes(self._buffer[_HEADER.size : length])
            del self._buffer[:length]
            yield Message(version, kind, xid, body)


def frame(version: int, kind: int, xid: int, body: bytes = b"") -> bytes:
    return _HEADER.pack(version, kind, _HEADER.size + len(body), xid) + body


def hello(versions: Collection[int]) -> bytes:
    """Encode a hello that lists these versions. os-ken's own hello leaves the list out."""
    bitmap = struct.pack("!HHI", _VERSION_BITMAP, 8, sum(1 << version for version in versions))
    return frame(max(versions), HELLO, 0, bitmap)


def agree(theirs: Message, ours: Collection[int]) -> int | None:
    """Return the version that a peer's hello settles on, or None if it is not one of ours."""
    # In OpenFlow 1.0 the body of a hello has no meaning.
    for kind, value in tlvs(theirs.body if theirs.version > 1 else b""):
        if kind == _VERSION_BITMAP:
            (bitmap,) = unpack("!I", value)
            return max((version for version in ours if bitmap >> version & 1), default=None)
    version = min(theirs.version, max(ours))
    return version if version in ours else None


def unpack(layout: struct.Struct | str, data: bytes, offset: int = 0) -> tuple[Any, ...]:
    """Unpack a peer's bytes, and raise `ProtocolError` if there are too few."""
    try:
        if isinstance(layout, str):
            return struct.unpack_from(layout, data, offset)
        return layout.unpack_from(data, offset)
    except struct.error:
        raise ProtocolError("a message is cut short") from None


def padded(length: int) -> int:
    return (length + 7) // 8 * 8


def tlvs(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the type and value of each element in a list such as an entry's actions."""
    offset = 0
    while offset < len(data):
        kind, length = unpack(TLV, data, offset)
        if length < TLV.size:
            raise ProtocolError("an element has an impossible length")
        yield kind, data[offset + TLV.size : offset + length]
        offset += padded(length)


EVERY_BIT = 2**64 - 1
_PORT_DELETED = 1
_MORE_PARTS = 1


def counter(value: int) -> int | None:
    """Return None for a counter that the switch lacks, which it reports as all ones."""
    return None if value == EVERY_BIT else value


class SwitchError(NamedTuple):
    """Why a change did not take effect in the switch."""

    text: str
    table_full: bool

    def __str__(self) -> str:
        return self.text


class Port(NamedTuple):
    """A port as the switch describes it. The fields from `config` on are OpenFlow's bitmaps."""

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
        """Bit 0 means switched off in `config`, and no link in `state`."""
        return not (self.config | self.state) & 1


class Slice(NamedTuple):
    """A request for the entries whose cookies have these bits under this mask."""

    request: Callable[[int], bytes]
    bits: int
    mask: int


class Codec(ABC):
    """Encodes and parses one version of OpenFlow. Each connection has its own codec."""

    version: ClassVar[int]
    name: ClassVar[str]
    # Whether it matches IPv6 and TCP flags, and keeps the counters of an entry that is added again.
    modern: ClassVar[bool]
    # The features that do not work in this version, in the words that status shows.
    lost: ClassVar[tuple[str, ...]] = ()
    highest_port: ClassVar[int]
    # The message types whose numbers differ between versions.
    barrier_request: ClassVar[int]
    barrier_reply: ClassVar[int]
    read_reply: ClassVar[int]
    ports_reply: ClassVar[int]
    _port: ClassVar[struct.Struct]

    def __init__(self) -> None:
        # The table to use. OpenFlow 1.0 leaves that to the switch.
        self.table = 0
        self._datapath = ofproto_protocol.ProtocolDesc(self.version)
        self._parser = self._datapath.ofproto_parser

    def features_request(self, xid: int) -> bytes:
        return self._encode(self._parser.OFPFeaturesRequest(self._datapath), xid)

    def echo_reply(self, xid: int, data: bytes) -> bytes:
        return self._encode(self._parser.OFPEchoReply(self._datapath, data), xid)

    def config_request(self, xid: int) -> bytes:
        return self._encode(self._parser.OFPGetConfigRequest(self._datapath), xid)

    def set_config(self, xid: int, flags: int, packet_in_length: int) -> bytes:
        return self._encode(self._parser.OFPSetConfig(self._datapath, flags, packet_in_length), xid)

    def barrier(self, xid: int) -> bytes:
        """Every batch ends with a barrier. It is a bare header, so os-ken is not needed."""
        return frame(self.version, self.barrier_request, xid)

    def can_hold(self, entry: Entry) -> bool:
        """Whether this version can express the entry."""
        return True

    def has_more_parts(self, kind: int, body: bytes) -> bool:
        return kind == self.read_reply and bool(unpack(TLV, body)[1] & _MORE_PARTS)

    def parse_port_status(self, body: bytes) -> tuple[int, Port | None]:
        """Return the port's number, and the port itself unless it has been removed."""
        port = self._parse_port(body, 8)
        return port.number, None if body[0] == _PORT_DELETED else port

    @abstractmethod
    def add(self, xid: int, entry: Entry, hard_timeout: int) -> bytes:
        """Encode the addition of an entry. If the entry exists, its timeout starts again.

        There is no idle timeout, which would end one direction of a shunt without the other.
        """

    @abstractmethod
    def delete(self, xid: int, cookie: int, place: Place) -> bytes:
        """Encode a strict delete. It takes one entry at most, even if the cookie is ignored."""

    @abstractmethod
    def read_request(self, xid: int, entry: Entry, mask: int = EVERY_BIT) -> bytes:
        """Ask for an entry by these bits of its cookie. The reply may list other entries too."""

    @abstractmethod
    def slices(self, entries: int) -> list[Slice]:
        """Return requests that together read a whole table of about this size."""

    @abstractmethod
    def ports_request(self, xid: int) -> bytes: ...

    @abstractmethod
    def parse_rows(self, body: bytes) -> Iterator[Row]:
        """Yield the entries in one part of the reply to `read_request`."""

    @abstractmethod
    def parse_ports(self, body: bytes) -> list[Port]: ...

    @abstractmethod
    def parse_packet_in(self, body: bytes) -> tuple[int, bytes]:
        """Return the port by which a copied packet entered, and the start of its frame."""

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
