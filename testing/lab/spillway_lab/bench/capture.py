"""Capture TCP segments with the kernel's timestamps, to time Spillway's parts from outside."""

import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

_ETH_P_IP, _SO_RCVBUFFORCE, _SO_TIMESTAMPNS = 0x0800, 33, 35
_BUFFER_BYTES = 32 * 1024 * 1024
_SNAP_BYTES = 512


class Segment(NamedTuple):
    at: float
    src_port: int
    dst_port: int
    # This is only the beginning of the payload.
    payload: bytes


class Capture:
    """A packet capture.

    Packets wait in the kernel until `take`, so no reader disturbs the timing.
    """

    def __init__(self, interface: str) -> None:
        self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        self._socket.bind((interface, _ETH_P_IP))
        self._socket.setblocking(False)

    def close(self) -> None:
        self._socket.close()

    def take(self) -> list[Segment]:
        """Return the IPv4 segments with a payload that have arrived since the last call."""
        return [segment for segment in self._segments() if segment.payload]

    def _segments(self) -> Iterator[Segment]:
        with suppress(BlockingIOError):
            while True:
                packet, [(_, _, stamp)], _, _ = self._socket.recvmsg(_SNAP_BYTES, 64)
                if packet[9] == socket.IPPROTO_TCP:
                    tcp = packet[4 * (packet[0] & 15) :]
                    src_port, dst_port, offset = struct.unpack_from("!HH8xB", tcp)
                    seconds, nanos = struct.unpack("ll", stamp)
                    yield Segment(
                        seconds + nanos / 1e9, src_port, dst_port, tcp[offset // 16 * 4 :]
                    )
