"""What all versions of OpenFlow share: the framing, and the hello that chooses among them."""

import struct
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

HELLO, ERROR, ECHO_REQUEST, FEATURES_REPLY, CONFIG_REPLY, PORT_STATUS = 0, 1, 2, 6, 8, 12
TLV = struct.Struct("!HH")

_HEADER = struct.Struct("!BBHI")
_VERSION_BITMAP = 1


class ProtocolError(Exception):
    """The peer does not speak OpenFlow as we do."""


class Message(NamedTuple):
    version: int
    kind: int
    xid: int
    body: bytes


class Framer:
    """Cuts a byte stream into messages. Holds at most one unfinished message, so 64 KiB."""

    def __init__(self) -> None:
        # Until this is set, only a hello is in order.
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


def hello(versions: Collection[int]) -> bytes:
    """os-ken leaves out the list of versions."""
    bitmap = struct.pack("!HHI", _VERSION_BITMAP, 8, sum(1 << version for version in versions))
    return _HEADER.pack(max(versions), HELLO, _HEADER.size + len(bitmap), 0) + bitmap


def agree(theirs: Message, ours: Collection[int]) -> int | None:
    """The version that a peer's hello settles on, if it is one of ours."""
    # In 1.0 the body has no meaning.
    for kind, value in tlvs(theirs.body if theirs.version > 1 else b""):
        if kind == _VERSION_BITMAP:
            (bitmap,) = unpack("!I", value)
            return max((version for version in ours if bitmap >> version & 1), default=None)
    version = min(theirs.version, max(ours))
    return version if version in ours else None


def unpack(layout: struct.Struct | str, data: bytes, offset: int = 0) -> tuple[Any, ...]:
    try:
        if isinstance(layout, str):
            return struct.unpack_from(layout, data, offset)
        return layout.unpack_from(data, offset)
    except struct.error:
        raise ProtocolError("a message is cut short") from None


def padded(length: int) -> int:
    return (length + 7) // 8 * 8


def tlvs(data: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < len(data):
        kind, length = unpack(TLV, data, offset)
        if length < TLV.size:
            raise ProtocolError("an element has an impossible length")
        yield kind, data[offset + TLV.size : offset + length]
        offset += padded(length)
