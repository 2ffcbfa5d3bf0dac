"""Sends data over the lab's sockets, and captures frames on its cables."""

import itertools
import os
import socket
import struct
import threading
import zlib
from contextlib import nullcontext, suppress

from spillway_lab.sockets import connect, make_socket, on_host

__all__ = ["Tap", "connect", "fresh_port", "make_socket", "on_host", "send_checked"]

_ETH_P_ALL, _SOL_PACKET, _PACKET_AUXDATA = 3, 263, 8
_TAGGED, _IPV4 = b"\x81\0", b"\x08\0"
# These ports are above those that the kernel chooses from.
_ports = itertools.count(61_000)


def fresh_port():
    """Return an unused port. The kernel might choose one that is in a log already, or open."""
    return next(_ports)


def send_checked(source, sink, size):
    """Send this many bytes over a connection, and check that they all arrive."""
    data = os.urandom(size)

    def send():
        # The receiver's assertions report a failure.
        with suppress(OSError):
            source.sendall(data)

    sender = threading.Thread(target=send)
    sender.start()
    received = bytearray()
    while len(received) < size and (chunk := sink.recv(1 << 20)):
        received += chunk
    sender.join()
    assert len(received) == size
    assert zlib.crc32(received) == zlib.crc32(data)


class Tap:
    """Captures the frames on an interface of a host, or on one beside the switch."""

    def __init__(self, interface, host=None):
        with on_host(host.name) if host else nullcontext():
            self.socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ETH_P_ALL))
        self.socket.bind((interface, 0))
        self.socket.setsockopt(_SOL_PACKET, _PACKET_AUXDATA, 1)
        self._frames = []
        # The kernel takes a frame's tag off, and reports it on the side.
        self.vlans = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def has(self, marker):
        with suppress(BlockingIOError):
            while True:
                frame, [(_, _, aux)], _, _ = self.socket.recvmsg(65536, 64, socket.MSG_DONTWAIT)
                self._frames.append(frame)
                if marker in frame:
                    self.vlans.add(struct.unpack_from("H", aux, 16)[0])
        return any(marker in frame for frame in self._frames)

    def headers(self, marker):
        """Return the MAC addresses, the VLAN and the TTL of the frame that `has` found."""
        frame, [vlan] = next(frame for frame in self._frames if marker in frame), self.vlans
        if frame[12:14] == _TAGGED:
            frame, vlan = frame[:12] + frame[16:], int.from_bytes(frame[14:16])
        ttl = frame[22] if frame[12:14] == _IPV4 else frame[21]
        return frame[:6].hex(":"), frame[6:12].hex(":"), vlan, ttl
