"""NFQUEUE: the kernel holds a connection's packets, from the one that ends its handshake."""

import errno
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

from spillway_firewall import host, netlink
from spillway_firewall.connections import TCP, Key

# In the connection's mark: it has been held, and need not be again.
RELEASED = 1 << 31
# Beyond this many, packets pass without a hold. That bounds the harm that a hung agent does.
MAX_HELD = 512

_NUMBER = 3781
_PACKET, _VERDICT, _CONFIGURE = 0x300, 0x301, 0x302
_COMMAND, _COPY, _LENGTH, _FLAG_MASK, _FLAGS = 1, 2, 3, 4, 5
_PACKET_HEADER, _VERDICT_HEADER, _PAYLOAD = 1, 2, 10
_BIND, _COPY_PACKET, _ACCEPT = 1, 2, 1
_FAIL_OPEN, _UNSEGMENTED = 1, 4
_HEADERS = 80
_AT_ONCE = 30

# With no agent bound to the queue, --queue-bypass lets packets pass.
_RULE = (
    "POSTROUTING -p tcp -m physdev --physdev-is-bridged -m conntrack --ctstatus ASSURED "
    f"-m connmark --mark 0/{RELEASED:#x} -j NFQUEUE --queue-num {_NUMBER} --queue-bypass"
)


def set_rule(present: bool) -> None:
    """Through iptables, since many kernels have no queue statement for nftables."""
    for name in ("iptables", "ip6tables"):
        command = host.find_program(name, "iptables"), "-w", "-t", "mangle"
        try:
            host.run(*command, "-C", *_RULE.split())
        except host.HostError:
            if present:
                host.run(*command, "-A", *_RULE.split())
        else:
            if not present:
                host.run(*command, "-D", *_RULE.split())


class Queue:
    def __init__(self) -> None:
        self._socket = netlink.Socket(buffer=4 * 1024 * 1024)
        self.fileno = self._socket.fileno
        self.close = self._socket.close
        flags = _FAIL_OPEN | _UNSEGMENTED
        settings = (
            netlink.attribute(_COMMAND, struct.pack("!BxH", _BIND, 0))
            + netlink.attribute(_COPY, struct.pack("!IB", _HEADERS, _COPY_PACKET))
            + netlink.number(_LENGTH, MAX_HELD)
            + netlink.number(_FLAG_MASK, flags)
            + netlink.number(_FLAGS, flags)
        )
        try:
            # A packet may come before the answer does.
            early = list(self._socket.ask(_CONFIGURE, 0, socket.AF_UNSPEC, settings, _NUMBER))
        except OSError:
            self.close()
            raise
        self._socket.stop_waiting()
        for message in early:
            self.release(_number_of(message))

    def read(self) -> Iterator[tuple[int, Key | None]]:
        """Some held packets: each one's number, and its connection if that is plain to see."""
        try:
            for message in self._socket.receive(_AT_ONCE):
                if message.kind == _PACKET:
                    yield _number_of(message), _key_of(message.attributes.get(_PAYLOAD, b""))
        except OSError as error:
            # Packets that did not fit have passed, and one whose link has gone is no longer held.
            if error.errno not in (errno.ENOBUFS, errno.ENOENT):
                raise

    def release(self, number: int) -> None:
        verdict = netlink.attribute(_VERDICT_HEADER, struct.pack("!II", _ACCEPT, number))
        self._socket.send(_VERDICT, 0, socket.AF_UNSPEC, verdict, _NUMBER)


def _number_of(message: netlink.Message) -> int:
    return int.from_bytes(message.attributes[_PACKET_HEADER][:4])


def _key_of(packet: bytes) -> Key | None:
    with suppress(IndexError, struct.error):
        if packet[0] >> 4 == 4:
            src, dst, start = packet[12:16], packet[16:20], 4 * (packet[0] & 15)
        elif packet[6] == TCP:
            src, dst, start = packet[8:24], packet[24:40], 40
        else:
            return None
        src_port, dst_port = struct.unpack_from("!HH", packet, start)
        return Key(TCP, src, src_port, dst, dst_port)
    return None
