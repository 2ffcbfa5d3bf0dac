"""What all versions of OpenFlow share: the framing, and the hello that chooses among them."""

import struct
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

HELLO, ERROR, ECHO_REQUEST, FEATURES_REPLY, CONFIG_REPLY, PORT_STATUS = 0, 1, 2, 6, 8, 12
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
