"""The kernel's table of connections: read it, change it and follow it."""

import asyncio
import errno
import logging
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import closing

from spillway_firewall import netlink, reopening
from spillway_firewall.connections import (
    ASSURED,
    CONFIRMED,
    DESTINATION_PORT,
    HIGHEST_ACK_KNOWN,
    LIBERAL,
    PROTOCOL,
    SEEN_REPLY,
    SOURCE_PORT,
    TCP,
    TCP_FLAGS,
    TCP_INFO,
    TCP_STATE,
    TRANSPORT,
    UNACKNOWLEDGED,
    Entry,
    Field,
    Key,
    State,
)

log = logging.getLogger(__name__)

EVENT_BUFFER = 32 * 1024 * 1024

_NEW, _GET, _DELETE = 0x100, 0x101, 0x102
_NEW_UPDATE_AND_DESTROY = 0b111
_EVENTS_AT_ONCE = 200
# Which parts of a tuple a listing compares.
_FILTER_ORIGINAL = 1
_FILTER_BITS = {PROTOCOL: 1 << 3, SOURCE_PORT: 1 << 4, DESTINATION_PORT: 1 << 5}


class Conntrack:
    """A single entry takes microseconds, and is done at once. A listing gets a thread."""

    def __init__(self) -> None:
        self._socket = netlink.Socket()
        self.socket_id = self._socket.id
        self.close = self._socket.close

    def get(self, key: Key) -> Entry | None:
        answers = self._ask(_GET, key, b"")
        return Entry(answers[0].attributes) if answers else None

    def set_mark(self, key: Key, value: int, mask: int) -> None:
        self._ask(
            _NEW, key, netlink.number(Field.MARK, value) + netlink.number(Field.MARK_MASK, mask)
        )

    def loosen(self, entry: Entry, timeout: int) -> None:
        """Have an entry accept whatever follows the packets that it has not seen."""
        changes = netlink.number(Field.TIMEOUT, timeout)
        if entry.key.proto == TCP:
            # The bypass has taken the handshake's last packet.
            changes += _liberal(State.ESTABLISHED if entry.state == State.SYN_RECEIVED else None)
        # Entries that are not assured are the first to go when the table is full. The kernel
        # refuses a status that lacks a bit which it has set meanwhile, so the reply must be in.
        if entry.status & SEEN_REPLY:
            changes += netlink.number(Field.STATUS, entry.status | ASSURED)
        self._ask(_NEW, entry.key, changes)

    def delete(self, key: Key) -> None:
        self._ask(_DELETE, key, b"")

    def touch(self, key: Key) -> None:
        """Change nothing. The kernel raises an event all the same, and conntrackd passes it on."""
        self._ask(_NEW, key, b"")

    def create(self, key: Key, mark: int, timeout: int) -> None:
        """Only for a TCP connection that another member has admitted and seen established."""
        fields = key.reverse.encode(Field.REPLY) + _liberal(State.ESTABLISHED)
        fields += netlink.number(Field.STATUS, CONFIRMED | SEEN_REPLY | ASSURED)
        fields += netlink.number(Field.TIMEOUT, timeout) + netlink.number(Field.MARK, mark)
        self._ask(_NEW, key, fields, netlink.CREATE | netlink.EXCLUSIVE)

    def put(self, key: Key, mark: int, timeout: int) -> None:
        """Make a UDP entry that has seen no reply, or change it."""
        fields = key.reverse.encode(Field.REPLY) + netlink.number(Field.STATUS, CONFIRMED)
        fields += netlink.number(Field.TIMEOUT, timeout) + netlink.number(Field.MARK, mark)
        self._ask(_NEW, key, fields, netlink.CREATE)

    async def marked(self, mask: int) -> list[Entry]:
        """The entries whose marks have all of these bits."""
        query = netlink.number(Field.MARK, mask) + netlink.number(Field.MARK_MASK, mask)
        return await _listed(socket.AF_UNSPEC, query, lambda entry: entry.mark & mask == mask)

    async def find(self, like: Key, wanted: Callable[[Entry], bool]) -> list[Entry]:
        """The kernel narrows the search by the protocol and the ports of `like` that are not 0.

        Addresses are left to `wanted`, since many kernels compare IPv6 ones wrongly.
        """
        values = {PROTOCOL: like.proto, SOURCE_PORT: like.src_port, DESTINATION_PORT: like.dst_port}
        parts = {part: value for part, value in values.items() if value}
        transport = (
            netlink.number(p, value, 1 if p == PROTOCOL else 2) for p, value in parts.items()
        )
        bits = struct.pack("=I", sum(_FILTER_BITS[part] for part in parts))
        query = netlink.nested(Field.ORIGINAL, netlink.nested(TRANSPORT, *transport))
        query += netlink.nested(Field.FILTER, netlink.attribute(_FILTER_ORIGINAL, bits))
        return await _listed(like.family, query, wanted)

    async def all(self, wanted: Callable[[Entry], bool]) -> list[Entry]:
        return await _listed(socket.AF_UNSPEC, b"", wanted)

    async def keys(self, wanted: Callable[[Entry], bool]) -> list[Key]:
        """Where there may be very many."""
        entries = filter(wanted, _dump(socket.AF_UNSPEC, b""))
        return await asyncio.to_thread(list, (entry.key for entry in entries))

    def _ask(self, kind: int, key: Key, fields: bytes, flags: int = 0) -> list[netlink.Message]:
        """Entries come and go at any moment, and trouble with one must not stop the agent."""
        try:
            return list(self._socket.ask(kind, flags, key.family, key.encode() + fields))
        except (FileNotFoundError, FileExistsError):
            pass
        except OSError as error:
            log.warning("conntrack refused a request for %s: %s", key, error)
        return []


def _liberal(state: State | None) -> bytes:
    # Two more flags are stale after a bypass. One would cut the timeout to five minutes, and the
    # other would have an RST dropped.
    flags = bytes([LIBERAL, LIBERAL | UNACKNOWLEDGED | HIGHEST_ACK_KNOWN])
    info = [netlink.attribute(direction, flags) for direction in TCP_FLAGS]
    info += [] if state is None else [netlink.number(TCP_STATE, state, 1)]
    return netlink.nested(Field.PROTOCOL_INFO, netlink.nested(TCP_INFO, *info))


def _dump(family: int, query: bytes) -> Iterator[Entry]:
    with closing(netlink.Socket()) as own:
        entries = (Entry(m.attributes) for m in own.ask(_GET, netlink.DUMP, family, query))
        # One of those has the same key as a real entry, and served only to judge a SYN.
        yield from (entry for entry in entries if entry.zone != reopening.ZONE)


async def _listed(family: int, query: bytes, wanted: Callable[[Entry], bool]) -> list[Entry]:
    return await asyncio.to_thread(list, filter(wanted, _dump(family, query)))


class Overflow(Exception):
    """Events have been lost."""


class Events:
    def __init__(self, buffer: int = EVENT_BUFFER) -> None:
        self._socket = netlink.Socket(_NEW_UPDATE_AND_DESTROY, buffer)
        self._socket.stop_waiting()
        self.fileno = self._socket.fileno
        self.ignore_requests = self._socket.ignore_requests
        self.close = self._socket.close

    def read(self) -> Iterator[tuple[Entry, bool, int]]:
        """Some that wait: the entry, whether it is gone, and the socket that changed it."""
        try:
            for kind, sender, fields in self._socket.receive(_EVENTS_AT_ONCE):
                yield Entry(fields), kind == _DELETE, sender
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            raise Overflow from None
