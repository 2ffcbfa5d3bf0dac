"""Delay the packet that completes a handshake, until the other members have the connection.

This implements the cluster's `hold` setting. The kernel keeps the packet in an NFQUEUE. conntrackd
writes the other members' entries but acknowledges nothing, so the agents also send each other the
connection, and acknowledge it. A peer writes the entry itself only if conntrackd's copy does not
arrive.
"""

import asyncio
import errno
import hmac
import logging
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import NamedTuple

from spillway.api.firewall import MemberConfig
from spillway_firewall import host, netlink
from spillway_firewall.connections import TCP, Key, State
from spillway_firewall.conntrack import Conntrack

log = logging.getLogger(__name__)

MAX_AWAITED = 4096
_WRITE_AFTER = 0.2
_POLL_INTERVAL = 0.001
_DATAGRAMS_AT_ONCE = 64


# This bit of the connection's mark says that its handshake has been delayed and released.
RELEASED = 1 << 31
# Packets pass at once while this many are queued, which limits the harm from a hung agent.
MAX_QUEUED = 512

_QUEUE_NUMBER = 3781
_PACKET, _VERDICT, _CONFIGURE = 0x300, 0x301, 0x302
_COMMAND, _COPY, _LENGTH, _FLAG_MASK, _FLAGS = 1, 2, 3, 4, 5
_PACKET_HEADER, _VERDICT_HEADER, _PAYLOAD = 1, 2, 10
_BIND, _COPY_PACKET, _ACCEPT = 1, 2, 1
_FAIL_OPEN, _UNSEGMENTED = 1, 4
_COPIED_BYTES = 80
_PACKETS_AT_ONCE = 30

# With no agent bound to the queue, --queue-bypass lets packets pass.
_RULE = (
    "POSTROUTING -p tcp -m physdev --physdev-is-bridged -m conntrack --ctstatus ASSURED "
    f"-m connmark --mark 0/{RELEASED:#x} -j NFQUEUE --queue-num {_QUEUE_NUMBER} --queue-bypass"
)


PORT = 3781

_STATE, _ACKNOWLEDGEMENT = 1, 2
_HEAD = struct.Struct("!BQ")
# The key is the length of an address, which is also an item's first byte.
_ITEMS = {size: struct.Struct(f"!B{size}sH{size}sHI") for size in (4, 16)}
_HMAC_SIZE = 16

# An item is a connection and its mark.
Item = tuple[Key, int]


def set_rule(present: bool) -> None:
    """Add or remove the rule that queues packets.

    It uses iptables, because many kernels have no queue statement for nftables.
    """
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


class PacketQueue:
    """The NFQUEUE in which the kernel keeps packets until the agent releases them."""

    def __init__(self) -> None:
        self._socket = netlink.Socket(buffer=4 * 1024 * 1024)
        self.fileno = self._socket.fileno
        self.close = self._socket.close
        flags = _FAIL_OPEN | _UNSEGMENTED
        settings = (
            netlink.attribute(_COMMAND, struct.pack("!BxH", _BIND, 0))
            + netlink.attribute(_COPY, struct.pack("!IB", _COPIED_BYTES, _COPY_PACKET))
            + netlink.number(_LENGTH, MAX_QUEUED)
            + netlink.number(_FLAG_MASK, flags)
            + netlink.number(_FLAGS, flags)
        )
        try:
            # A packet may arrive before the kernel's answer.
            early = list(self._socket.ask(_CONFIGURE, 0, socket.AF_UNSPEC, settings, _QUEUE_NUMBER))
        except OSError:
            self.close()
            raise
        self._socket.set_nonblocking()
        for message in early:
            self.release(_number_of(message))

    def read(self) -> Iterator[tuple[int, Key | None]]:
        """Yield some queued packets, each as its number and its connection, if that is readable."""
        try:
            for message in self._socket.receive(_PACKETS_AT_ONCE):
                if message.kind == _PACKET:
                    yield _number_of(message), _key_of(message.attributes.get(_PAYLOAD, b""))
        except OSError as error:
            # Both are harmless. Packets that did not fit have passed, and a packet whose link has
            # gone is no longer queued.
            if error.errno not in (errno.ENOBUFS, errno.ENOENT):
                raise

    def release(self, number: int) -> None:
        verdict = netlink.attribute(_VERDICT_HEADER, struct.pack("!II", _ACCEPT, number))
        self._socket.send(_VERDICT, 0, socket.AF_UNSPEC, verdict, _QUEUE_NUMBER)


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


class Datagram(NamedTuple):
    number: int
    # This is None if the datagram acknowledges the one with the same number.
    items: list[Item] | None


class PeerCodec:
    """Encodes and decodes the datagrams between members, each of which has an HMAC."""

    def __init__(self, address: str, secret: str) -> None:
        self.secret = secret
        self._address = address
        # The numbers start from the clock, so that they go on rising after a restart.
        self._number = time.time_ns()
        self._latest: dict[str, int] = {}

    def state(self, items: Sequence[Item]) -> tuple[int, bytes]:
        self._number += 1
        body = (_ITEMS[len(key.src)].pack(len(key.src), *key[1:], mark) for key, mark in items)
        return self._number, self._sign(_HEAD.pack(_STATE, self._number) + b"".join(body))

    def acknowledgement(self, number: int) -> bytes:
        return self._sign(_HEAD.pack(_ACKNOWLEDGEMENT, number))

    def read(self, data: bytes, sender: str) -> Datagram | None:
        """Decode a datagram. Return None if it is forged, malformed or replayed."""
        body, signature = data[:-_HMAC_SIZE], data[-_HMAC_SIZE:]
        if not hmac.compare_digest(signature, self._hmac(sender, body)):
            return None
        try:
            kind, number = _HEAD.unpack_from(body)
            if kind == _ACKNOWLEDGEMENT:
                return Datagram(number, None)
            items, at = [], _HEAD.size
            while at < len(body):
                size, src, src_port, dst, dst_port, mark = _ITEMS[body[at]].unpack_from(body, at)
                items.append((Key(TCP, src, src_port, dst, dst_port), mark))
                at += _ITEMS[size].size
        except (struct.error, KeyError):
            return None
        if number <= self._latest.get(sender, 0):
            return None
        self._latest[sender] = number
        return Datagram(number, items)

    def _sign(self, body: bytes) -> bytes:
        return body + self._hmac(self._address, body)

    def _hmac(self, sender: str, body: bytes) -> bytes:
        return hmac.digest(self.secret.encode(), f"{sender} ".encode() + body, "sha256")[
            :_HMAC_SIZE
        ]


@dataclass
class _Batch:
    keys: list[Key]
    peers: set[str]
    timer: asyncio.TimerHandle


class HandshakeDelay:
    """Releases each queued packet when every peer has acknowledged it, or at `hold_limit`."""

    def __init__(self, config: MemberConfig, conntrack: Conntrack) -> None:
        self.address = config.address
        self._conntrack = conntrack
        self._loop = asyncio.get_running_loop()
        self._timeout = host.timeouts().tcp
        self._codec = PeerCodec(str(config.address), config.secret)
        # This has the numbers of each connection's queued packets. The length of the kernel's queue
        # bounds both tables.
        self._queued: dict[Key, list[int]] = {}
        self._batches: dict[int, _Batch] = {}
        # These peers have missed a deadline. No packet waits for them until they answer again.
        self._slow: set[str] = set()
        self._awaited = 0
        self._closed = False
        self.reconfigure(config)
        with ExitStack() as stack:
            self._socket = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            self._socket.setblocking(False)
            self._socket.bind((str(config.address), PORT))
            self._queue = stack.enter_context(closing(PacketQueue()))
            for source, read in ((self._socket, self._read_peers), (self._queue, self._read_queue)):
                self._loop.add_reader(source.fileno(), read)
                stack.callback(self._loop.remove_reader, source.fileno())
            self._resources = stack.pop_all()

    def reconfigure(self, config: MemberConfig) -> None:
        self._config, self._codec.secret = config, config.secret
        self._peers = set(map(str, config.peers))
        self._others = [str(member) for member in config.members if member != config.address]

    def close(self) -> None:
        """Release every queued packet and close the queue. The kernel would otherwise drop them."""
        self._closed = True
        for number in list(self._batches):
            self._release(number)
        for packet, _ in self._queue.read():
            self._queue.release(packet)
        self._resources.close()

    def _read_queue(self) -> None:
        items: list[Item] = []
        for packet, key in self._queue.read():
            entry = self._conntrack.get(key) if key else None
            if entry and entry.key in self._queued:
                self._queued[entry.key].append(packet)
            elif entry and entry.state == State.ESTABLISHED and not entry.mark & RELEASED:
                self._queued[entry.key] = [packet]
                items.append((entry.key, entry.mark))
                # A queued packet raises no event, so conntrackd needs this to replicate the entry.
                self._conntrack.touch(entry.key)
            else:
                if entry and not entry.mark & RELEASED:
                    self._conntrack.set_mark(entry.key, RELEASED, RELEASED)
                self._queue.release(packet)
        if items:
            number, datagram = self._codec.state(items)
            # A member that is still joining gets the datagram too, but is not waited for.
            for peer in self._others:
                self._send(datagram, peer)
            timer = self._loop.call_later(self._config.hold_limit, self._give_up, number)
            self._batches[number] = _Batch(
                [key for key, _ in items], self._peers - self._slow, timer
            )
            if not self._batches[number].peers:
                self._release(number)

    def _read_peers(self) -> None:
        with suppress(BlockingIOError):
            for _ in range(_DATAGRAMS_AT_ONCE):
                data, (peer, _) = self._socket.recvfrom(2048)
                if (datagram := self._codec.read(data, peer)) is None:
                    continue
                if datagram.items is None:
                    self._acknowledged(datagram.number, peer)
                elif self._awaited < MAX_AWAITED:
                    self._awaited += 1
                    self._await_replicas(datagram.number, datagram.items, peer)

    def _acknowledged(self, number: int, peer: str) -> None:
        self._slow.discard(peer)
        if batch := self._batches.get(number):
            batch.peers.discard(peer)
            if not batch.peers:
                self._release(number)

    def _give_up(self, number: int) -> None:
        if late := self._batches[number].peers - self._slow:
            log.warning("a handshake got no acknowledgement from %s", ", ".join(sorted(late)))
        self._slow |= late
        self._release(number)

    def _release(self, number: int) -> None:
        batch = self._batches.pop(number)
        batch.timer.cancel()
        for key in batch.keys:
            for packet in self._queued.pop(key):
                self._queue.release(packet)
            self._conntrack.set_mark(key, RELEASED, RELEASED)

    def _await_replicas(self, number: int, items: list[Item], peer: str) -> None:
        """Acknowledge a peer's connections, and create those that conntrackd does not deliver."""
        answer, due = self._codec.acknowledgement(number), self._loop.time() + _WRITE_AFTER

        def check(missing: list[Item], must_answer: bool) -> None:
            if self._closed:
                return
            missing = [(key, mark) for key, mark in missing if not self._has(key)]
            if missing and self._loop.time() < due:
                self._loop.call_later(_POLL_INTERVAL, check, missing, must_answer)
                return
            self._awaited -= 1
            for key, mark in missing:
                self._conntrack.create(key, mark | RELEASED, self._timeout)
            if must_answer:
                self._send(answer, peer)

        if self._config.hold == "written":
            check(items, True)
        else:
            self._send(answer, peer)
            self._loop.call_later(_WRITE_AFTER, check, items, False)

    def _has(self, key: Key) -> bool:
        # At level "full", even an entry that is one state behind can take the connection over.
        entry = self._conntrack.get(key)
        return entry is not None and entry.state != State.SYN_SENT

    def _send(self, datagram: bytes, peer: str) -> None:
        # An unreachable peer is handled like one that does not answer.
        with suppress(OSError):
            self._socket.sendto(datagram, (peer, PORT))
