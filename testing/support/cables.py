"""Real ports for a test's switch. The test sends and receives at the far end of every cable."""

import asyncio
import fcntl
import socket
import struct
import time
from collections import defaultdict
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from ipaddress import ip_address
from typing import NamedTuple

from spillway_lab.processes import run
from support.model import Packet
from support.model_frames import frame_of
from support.waiting import eventually

_ETH_P_ALL, _SO_RCVBUFFORCE, _SOL_PACKET, _PACKET_IGNORE_OUTGOING = 3, 33, 263, 23
_PACKET_AUXDATA = 8
# The kernel takes a frame's tag off, and reports it here.
_AUXDATA = struct.Struct("16xH2x")
_SIOCSIFFLAGS = 0x8914
_TAG = struct.Struct("!4sQ")
_MARK = b"test"
MAX_FRAMES = 200_000


class Headers(NamedTuple):
    dst_mac: str
    src_mac: str
    vlan: int
    ttl: int


class Cables:
    """Numbers each frame that it sends. `arrivals` has the ports that each number came out of."""

    def __init__(self, numbers):
        self.ports = {f"port{n}": n for n in numbers}
        self.sent = {}
        self.arrivals = defaultdict(set)
        # These are the headers of each frame's copies, by its number and their port.
        self.headers = defaultdict(dict)
        self._sockets = {}
        run("sysctl", "-qw", "net.ipv6.conf.default.disable_ipv6=1")
        self._ip(f"link add port{n} up type veth peer name far{n}" for n in numbers)
        self._ip(f"link set far{n} up" for n in numbers)
        for n in numbers:
            self._sockets[n] = end = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
            end.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 24)
            end.setsockopt(_SOL_PACKET, _PACKET_IGNORE_OUTGOING, 1)
            end.setsockopt(_SOL_PACKET, _PACKET_AUXDATA, 1)
            end.bind((f"far{n}", _ETH_P_ALL))
            asyncio.get_running_loop().add_reader(end, self._receive, n)

    def close(self):
        for end in self._sockets.values():
            asyncio.get_running_loop().remove_reader(end)
            end.close()
        self._ip(f"link delete {port}" for port in self.ports)

    def plug(self, number, state):
        """Set a link up or down. Running `ip` would take longer than the switch does to react."""
        request = struct.pack("16sH22x", f"far{number}".encode(), state == "up")
        fcntl.ioctl(self._sockets[number], _SIOCSIFFLAGS, request)

    def send(self, packet, size=200):
        number = len(self.sent)
        assert number < MAX_FRAMES
        self.sent[number] = packet
        frame = frame_of(packet).ljust(size - _TAG.size, b"\0") + _TAG.pack(_MARK, number)
        self._sockets[packet.in_port].send(frame)
        return number

    async def until_arrival(self, number):
        await eventually(lambda: self.arrivals[number])

    async def until_it_reaches(self, packet, ports):
        """Send until a frame comes out of just these ports. The switch's cache trails its table."""
        deadline = time.monotonic() + 20
        while (fate := await self.fate(packet)) != set(ports):
            assert time.monotonic() < deadline, f"{packet} reaches {fate}, not {ports}"

    async def fate(self, packet):
        """Return the ports that a packet has come out of, once later packets have arrived."""
        number = self.send(packet)
        # The switch sends a batch port by port, and the first witness may be in the packet's batch.
        for _ in range(2):
            witness = self.send(replace(packet, src_port=1, dst_port=1))
            await self.until_arrival(witness)
        for port in self._sockets:
            self._receive(port)
        return self.arrivals[number]

    async def until_headers(self, packet, headers):
        """Send until a frame comes out of just these ports, with these headers at each."""

        async def arrives():
            number = len(self.sent)
            await self.fate(packet)
            return self.headers[number] == headers

        await eventually(arrives)

    @asynccontextmanager
    async def flowing(self, traffic):
        """Send (packet, size) pairs over and over, and yield the list of their numbers."""
        numbers = []

        async def send_rounds():
            while True:
                numbers.extend(self.send(packet, size) for packet, size in traffic)
                # Waiting keeps a busy switch from dropping, so a loss means a gap in its table.
                await self.until_arrival(numbers[-1])

        sending = asyncio.create_task(send_rounds())
        try:
            yield numbers
        finally:
            sending.cancel()
            with suppress(asyncio.CancelledError):
                await sending

    def _receive(self, port):
        # A socket on a cable that is unplugged reports that once.
        with suppress(OSError):
            while True:
                frame, [(_, _, aux)], _, _ = self._sockets[port].recvmsg(
                    2048, 64, socket.MSG_DONTWAIT
                )
                mark, number = _TAG.unpack(frame[-_TAG.size :])
                if mark == _MARK:
                    self.arrivals[number].add(port)
                    ttl = frame[22 if frame[12:14] == b"\x08\x00" else 21]
                    macs = frame[:6].hex(":"), frame[6:12].hex(":")
                    self.headers[number][port] = Headers(*macs, *_AUXDATA.unpack(aux), ttl)

    def _ip(self, commands):
        run("ip", "-batch", "-", stdin="\n".join(commands))


def conversation(host, lan_port=1):
    """Return a packet from a local host to the WAN, and its answer."""
    host = ip_address(host)
    peer = ip_address("198.51.100.20" if host.version == 4 else "2001:db8:2::20")
    out = Packet(lan_port, src=host, dst=peer)
    return out, out.answer(3)
