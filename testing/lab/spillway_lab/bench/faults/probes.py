"""Send real packets from the WAN, and see where they leave the switch."""

import itertools
import random
import select
import socket
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from time import monotonic

from spillway_lab.bench.faults.checks import Probe
from spillway_lab.bench.faults.expectations import LOCAL, LOCAL_PORT, REMOTE_PORT, Expectation
from spillway_lab.network import DTN, FIREWALL, REMOTE
from spillway_lab.sockets import on_host
from spillway_lab.topologies import CORE, WAN_ROUTER, Link

_ETH_P_ALL, _SO_RCVBUFFORCE, _SOL_PACKET, _PACKET_IGNORE_OUTGOING = 3, 33, 263, 23
_SYN, _ACK = 0x02, 0x10
# No host has either MAC address. The second is followed by the EtherType of IPv4.
_NOBODY, _FROM = "02:00:00:00:00:50", bytes.fromhex("020000000051 0800")
# This is the offset of the IP protocol in a frame.
_PROTOCOL = 23
_TAG, _MARK = struct.Struct("!8sQ"), b"spillway"
# This many of the latest probes are remembered, which covers several minutes.
_REMEMBERED = 1 << 17


class Probes:
    def __init__(self, links: Sequence[Link], macs: Mapping[str, str]) -> None:
        """A routed border has `links`, and `macs` has the present address of each interface."""
        self._numbers = itertools.count()
        self._sent: dict[int, Probe] = {}
        self._random, self._macs = random.Random(0), macs
        # Each way in has the firewall's interface that it leads to.
        if links:
            self._wans = {each.outside: _open(WAN_ROUTER, each.name, 0) for each in links}
            self._lans = [_open(CORE, each.name, _ETH_P_ALL) for each in links]
        else:
            self._wans = {"outside": _open(REMOTE.name, "eth0", 0)}
            self._lans = [_open(DTN.name, "eth0", _ETH_P_ALL)]
        self._ends = [*self._lans, *(_open(FIREWALL, side, _ETH_P_ALL) for side in self._wans)]

    def close(self) -> None:
        for end in (*self._wans.values(), *self._ends):
            end.close()

    def send(self, expected: Expectation, *, syn: bool = False) -> Probe:
        probe = Probe(next(self._numbers), expected, syn, monotonic())
        self._sent[probe.number % _REMEMBERED] = probe
        side = self._random.choice(list(self._wans))
        to = self._macs.get(f"{FIREWALL}/{side}", _NOBODY).replace(":", "")
        # The cable's queue fills while the switch is down, and a cut cable takes nothing.
        with suppress(OSError):
            self._wans[side].send(bytes.fromhex(to) + _FROM + _packet(probe))
        return probe

    def arrivals(self, seconds: float) -> Iterator[tuple[Probe, bool]]:
        """For `seconds`, yield each probe that arrives, and whether it reached the LAN.

        Any other probe has reached the firewall.
        """
        end = monotonic() + seconds
        while (left := end - monotonic()) > 0:
            for cable in select.select(self._ends, [], [], left)[0]:
                with suppress(BlockingIOError):
                    while frame := cable.recv(128):
                        mark, number = _TAG.unpack(frame[-_TAG.size :])
                        # An ICMP error may quote a probe.
                        if mark == _MARK and frame[_PROTOCOL] != socket.IPPROTO_ICMP:
                            yield self._sent[number % _REMEMBERED], cable in self._lans


def _open(host: str, interface: str, protocol: int) -> socket.socket:
    with on_host(host):
        end = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    end.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 25)
    end.setsockopt(_SOL_PACKET, _PACKET_IGNORE_OUTGOING, 1)
    end.bind((interface, protocol))
    end.setblocking(False)
    return end


def _packet(probe: Probe) -> bytes:
    tag, ports = _TAG.pack(_MARK, probe.number), (REMOTE_PORT, LOCAL_PORT)
    addresses = socket.inet_aton(probe.expected.remote) + socket.inet_aton(LOCAL)
    if probe.expected.proto == "udp":
        proto, body = socket.IPPROTO_UDP, struct.pack("!HHHH", *ports, 8 + len(tag), 0) + tag
    else:
        flags = _SYN if probe.syn else _ACK
        proto = socket.IPPROTO_TCP
        body = struct.pack("!HHIIBBHHH", *ports, 1, 1, 0x50, flags, 1000, 0, 0) + tag
        body = _with_checksum(body, 16, addresses + struct.pack("!HH", proto, len(body)))
    header = struct.pack("!BBHHHBBH", 0x45, 0, 20 + len(body), 1, 0, 64, proto, 0) + addresses
    return _with_checksum(header, 10) + body


def _with_checksum(data: bytes, offset: int, pseudo_header: bytes = b"") -> bytes:
    """Insert a valid checksum, so that only the firewall's rules can refuse a probe."""
    checksum = -int.from_bytes(pseudo_header + data) % 0xFFFF
    return data[:offset] + checksum.to_bytes(2) + data[offset + 2 :]
