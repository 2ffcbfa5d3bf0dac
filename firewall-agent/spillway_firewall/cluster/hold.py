"""Hold the packet that completes a handshake, until the other members have the connection.

conntrackd writes their entries, but acknowledges nothing. So the agents tell each other too, and
a peer writes the entry itself only if conntrackd's copy does not come.
"""

import asyncio
import logging
import socket
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

from spillway.api.firewall import Orders
from spillway_firewall import host
from spillway_firewall.cluster.hold_peers import PORT, Codec, Item
from spillway_firewall.cluster.hold_queue import RELEASED, Queue
from spillway_firewall.connections import Key, State
from spillway_firewall.conntrack import Conntrack

log = logging.getLogger(__name__)

MAX_AWAITED = 4096
_WRITE_AFTER = 0.2
_LOOK_EVERY = 0.001
_AT_ONCE = 64


@dataclass
class _Batch:
    keys: list[Key]
    peers: set[str]
    timer: asyncio.TimerHandle


class Hold:
    def __init__(self, orders: Orders, conntrack: Conntrack) -> None:
        self.address = orders.address
        self._conntrack = conntrack
        self._loop = asyncio.get_running_loop()
        self._timeout = host.timeouts().tcp
        self._codec = Codec(str(orders.address), orders.secret)
        # The numbers of the packets that are held. The kernel's queue bounds both.
        self._held: dict[Key, list[int]] = {}
        self._batches: dict[int, _Batch] = {}
        # Those that let a packet wait in vain. None waits for them again until they answer.
        self._slow: set[str] = set()
        self._awaited = 0
        self._closed = False
        self.follow(orders)
        with ExitStack() as stack:
            self._socket = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            self._socket.setblocking(False)
            self._socket.bind((str(orders.address), PORT))
            self._queue = stack.enter_context(closing(Queue()))
            for source, read in ((self._socket, self._read_peers), (self._queue, self._read_queue)):
                self._loop.add_reader(source.fileno(), read)
                stack.callback(self._loop.remove_reader, source.fileno())
            self._resources = stack.pop_all()

    def follow(self, orders: Orders) -> None:
        self._orders, self._codec.secret = orders, orders.secret
        self._peers = set(map(str, orders.peers))
        self._others = [str(member) for member in orders.members if member != orders.address]

    def close(self) -> None:
        """The kernel would drop what is still held."""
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
            if entry and entry.key in self._held:
                self._held[entry.key].append(packet)
            elif entry and entry.state == State.ESTABLISHED and not entry.mark & RELEASED:
                self._held[entry.key] = [packet]
                items.append((entry.key, entry.mark))
                # A held packet raises no event, so conntrackd would not hear of it.
                self._conntrack.touch(entry.key)
            else:
                if entry and not entry.mark & RELEASED:
                    self._conntrack.set_mark(entry.key, RELEASED, RELEASED)
                self._queue.release(packet)
        if items:
            number, datagram = self._codec.state(items)
            # One that is still joining is not waited for, but must not miss it.
            for peer in self._others:
                self._send(datagram, peer)
            timer = self._loop.call_later(self._orders.hold_limit, self._give_up, number)
            self._batches[number] = _Batch(
                [key for key, _ in items], self._peers - self._slow, timer
            )
            if not self._batches[number].peers:
                self._release(number)

    def _read_peers(self) -> None:
        with suppress(BlockingIOError):
            for _ in range(_AT_ONCE):
                data, (peer, _) = self._socket.recvfrom(2048)
                if (datagram := self._codec.read(data, peer)) is None:
                    continue
                if datagram.items is None:
                    self._acknowledged(datagram.number, peer)
                elif self._awaited < MAX_AWAITED:
                    self._awaited += 1
                    self._take(datagram.number, datagram.items, peer)

    def _acknowledged(self, number: int, peer: str) -> None:
        self._slow.discard(peer)
        if batch := self._batches.get(number):
            batch.peers.discard(peer)
            if not batch.peers:
                self._release(number)

    def _give_up(self, number: int) -> None:
        if late := self._batches[number].peers - self._slow:
            log.warning("a packet was held in vain for %s", ", ".join(sorted(late)))
        self._slow |= late
        self._release(number)

    def _release(self, number: int) -> None:
        batch = self._batches.pop(number)
        batch.timer.cancel()
        for key in batch.keys:
            for packet in self._held.pop(key):
                self._queue.release(packet)
            self._conntrack.set_mark(key, RELEASED, RELEASED)

    def _take(self, number: int, items: list[Item], peer: str) -> None:
        answer, due = self._codec.acknowledgement(number), self._loop.time() + _WRITE_AFTER

        def look(missing: list[Item], answer_then: bool) -> None:
            if self._closed:
                return
            missing = [(key, mark) for key, mark in missing if not self._has(key)]
            if missing and self._loop.time() < due:
                self._loop.call_later(_LOOK_EVERY, look, missing, answer_then)
                return
            self._awaited -= 1
            for key, mark in missing:
                self._conntrack.create(key, mark | RELEASED, self._timeout)
            if answer_then:
                self._send(answer, peer)

        if self._orders.hold == "written":
            look(items, True)
        else:
            self._send(answer, peer)
            self._loop.call_later(_WRITE_AFTER, look, items, False)

    def _has(self, key: Key) -> bool:
        # At level "full" even an entry that is a step behind takes the connection over.
        entry = self._conntrack.get(key)
        return entry is not None and entry.state != State.SYN_SENT

    def _send(self, datagram: bytes, peer: str) -> None:
        # A peer that cannot be reached is one that does not answer.
        with suppress(OSError):
            self._socket.sendto(datagram, (peer, PORT))
