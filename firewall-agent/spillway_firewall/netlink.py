"""A small client for Netfilter's netlink.

It uses `struct` directly, because pyroute2 decodes too slowly for a busy table.
"""

import array
import errno
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

REQUEST, ACK, DUMP, EXCLUSIVE, CREATE = 0x1, 0x4, 0x300, 0x200, 0x400

_NETLINK_NETFILTER = 12
_SO_ATTACH_FILTER, _SO_RCVBUFFORCE = 26, 33
# This classic BPF program loads the header's sender, and keeps the message only if that is 0.
_ONLY_SENDER_0 = (0x20, 0, 0, 12), (0x15, 0, 1, 0), (0x06, 0, 0, 0xFFFFFFFF), (0x06, 0, 0, 0)
_ERROR, _DONE = 2, 3
_NESTED = 0x8000
_KIND_MASK = 0x3FFF
_DATAGRAM = 1 << 16
_TIMEOUT = 10.0
# A message begins with its length, kind, flags, sequence number and sender. Netfilter adds a
# family, a version and a resource.
_HEADER = struct.Struct("=IHHII")
_NETFILTER_HEADER = struct.Struct("!BBH")
_ATTRIBUTE = struct.Struct("=HH")


class Message(NamedTuple):
    kind: int
    # This is the socket whose request caused the message, or 0 if a packet or a timer did.
    sender: int
    attributes: dict[int, bytes]


def attribute(kind: int, value: bytes) -> bytes:
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value + bytes(-len(value) % 4)


def nested(kind: int, *attributes: bytes) -> bytes:
    return attribute(kind | _NESTED, b"".join(attributes))


def number(kind: int, value: int, size: int = 4) -> bytes:
    return attribute(kind, value.to_bytes(size))


def attributes(data: bytes, start: int = 0, end: int | None = None) -> dict[int, bytes]:
    found, end = {}, len(data) if end is None else end
    while start < end:
        length, kind = _ATTRIBUTE.unpack_from(data, start)
        found[kind & _KIND_MASK] = data[start + 4 : start + length]
        start += max(4, (length + 3) & ~3)
    return found


class Socket:
    """A netlink socket to Netfilter. Its methods raise `OSError` for every fault."""

    def __init__(self, groups: int = 0, buffer: int = 0) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)
        try:
            if buffer:
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
                # A container may not exceed the host's limit.
                with suppress(PermissionError):
                    self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, buffer)
            self._socket.bind((0, groups))
        except OSError:
            self._socket.close()
            raise
        self._socket.settimeout(_TIMEOUT)
        self.id: int = self._socket.getsockname()[0]
        self.fileno = self._socket.fileno
        self.close = self._socket.close

    def send(self, kind: int, flags: int, family: int, body: bytes, resource: int = 0) -> None:
        body = _NETFILTER_HEADER.pack(family, 0, resource) + body
        self._socket.send(
            _HEADER.pack(_HEADER.size + len(body), kind, REQUEST | flags, 0, 0) + body
        )

    def ask(
        self, kind: int, flags: int, family: int, body: bytes, resource: int = 0
    ) -> Iterator[Message]:
        """Send a request and yield its answers. Read them all before sending another request."""
        self.send(kind, flags if flags & DUMP == DUMP else flags | ACK, family, body, resource)
        while True:
            for message in _messages(self._socket.recv(_DATAGRAM)):
                if message is None:
                    return
                yield message

    def set_nonblocking(self) -> None:
        self._socket.setblocking(False)

    def ignore_requests(self) -> None:
        """Make the kernel drop the events that are caused by any program's requests."""
        program = array.array("B", b"".join(struct.pack("HBBI", *step) for step in _ONLY_SENDER_0))
        where = struct.pack("HP", len(_ONLY_SENDER_0), program.buffer_info()[0])
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, where)

    def receive(self, limit: int) -> Iterator[Message]:
        """Yield the messages that have arrived, from at most `limit` datagrams.

        Call `set_nonblocking` first. This raises ENOBUFS if messages were lost.
        """
        with suppress(BlockingIOError):
            for _ in range(limit):
                yield from filter(None, _messages(self._socket.recv(_DATAGRAM)))


def _messages(data: bytes) -> Iterator[Message | None]:
    """Yield the messages in a datagram, and None for the end of an answer."""
    start = 0
    while start < len(data):
        length, kind, _, _, sender = _HEADER.unpack_from(data, start)
        if length < _HEADER.size:
            raise OSError(errno.EPROTO, "a netlink message has an impossible length")
        body = start + _HEADER.size
        if kind not in (_ERROR, _DONE):
            yield Message(
                kind, sender, attributes(data, body + _NETFILTER_HEADER.size, start + length)
            )
        elif code := -struct.unpack_from("=i", data, body)[0]:
            raise OSError(code, os.strerror(code))
        else:
            yield None
        start += (length + 3) & ~3
