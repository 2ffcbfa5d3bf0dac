"""Read the kernel's statistics of a host's TCP connections, as `ss -ti` does but more cheaply."""

import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from spillway_lab.requirements import LabError
from spillway_lab.sockets import on_host

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP = 4, 20, 0x301
_NLMSG_ERROR, _NLMSG_DONE = 2, 3
_INFO, _CONGESTION = 2, 4
_ESTABLISHED = 1 << 1
_HEADER = struct.Struct("IHH8x")
_DIAG_MSG_BYTES = 72
# This reads total_retrans, bytes_acked, busy_time and bytes_sent from struct tcp_info.
_TCP_INFO = struct.Struct("=100xI16xQ40xQ24xQ")


class Connection(NamedTuple):
    local_port: int
    remote_port: int
    congestion: str
    retransmitted: int
    bytes_acked: int
    # This is how long the connection has had data to send or in flight.
    busy_us: int
    bytes_sent: int


def established(host: str) -> list[Connection]:
    with on_host(host):
        link = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG)
    with link:
        link.settimeout(10)
        # A server that listens on both families has its IPv4 connections among the IPv6 ones.
        families = socket.AF_INET, socket.AF_INET6
        return [_parse(message) for family in families for message in _dump(link, family)]


def _dump(link: socket.socket, family: int) -> Iterator[bytes]:
    wanted = 1 << _INFO - 1 | 1 << _CONGESTION - 1
    request = struct.pack("BBBxI48x", family, socket.IPPROTO_TCP, wanted, _ESTABLISHED)
    link.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP) + request)
    while True:
        data = link.recv(65536)
        while data:
            length, kind, _ = _HEADER.unpack_from(data)
            body, data = data[_HEADER.size : length], data[length:]
            if kind in (_NLMSG_ERROR, _NLMSG_DONE):
                if error := -struct.unpack_from("i", body)[0]:
                    raise LabError(f"the kernel does not list connections: {os.strerror(error)}")
                return
            yield body


def _parse(message: bytes) -> Connection:
    attributes, rest = {}, message[_DIAG_MSG_BYTES:]
    while rest:
        length, kind = struct.unpack_from("HH", rest)
        attributes[kind], rest = rest[4:length], rest[(length + 3) & ~3 :]
    local_port, remote_port = struct.unpack_from("!4xHH", message)
    congestion = attributes[_CONGESTION].rstrip(b"\0").decode()
    counts = _TCP_INFO.unpack_from(attributes[_INFO])
    return Connection(local_port, remote_port, congestion, *counts)
