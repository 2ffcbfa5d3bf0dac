"""Read and change the kernel's conntrack table, and follow its events."""

import asyncio
import errno
import logging
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import closing

from spillway_firewall import netlink, port_reuse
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
# These flags select the parts of a tuple that a filtered listing compares.
_FILTER_ORIGINAL = 1
_FILTER_BITS = {PROTOCOL: 1 << 3, SOURCE_PORT: 1 << 4, DESTINATION_PORT: 1 << 5}


class Conntrack:
    """The conntrack table.

    A request for one entry takes microseconds, so it runs on the event loop. A listing runs in a
    thread.
    """

    def __init__(self) -> None:
        self._socket = netlink.Socket()
        self.socket_id = self._socket.id
        self.close = self._socket.close

    def get(self, key: Key) -> Entry | None:
        answers = self._request(_GET, key, b"")
        return Entry(answers[0].attributes) if answers else None

    def set_mark(self, key: Key, value: int, mask: int) -> None:
        self._request(
            _NEW, key, netlink.number(Field.MARK, value) + netlink.number(Field.MARK_MASK, mask)
        )

    def set_liberal(self, entry: Entry, timeout: int) -> None:
        """Make an entry accept any sequence number, and set its timeout."""
        changes = netlink.number(Field.TIMEOUT, timeout)
        if entry.key.proto == TCP:
            # An entry in SYN_RECEIVED means that the bypass took the handshake's last packet.
            changes += _liberal(State.ESTABLISHED if entry.state == State.SYN_RECEIVED else None)
        # A full table evicts entries that are not assured first. The kernel refuses a status that
        # lacks a bit which it has set meanwhile, so this waits until it has seen a reply.
        if entry.status & SEEN_REPLY:
            changes += netlink.number(Field.STATUS, entry.status | ASSURED)
        self._request(_NEW, entry.key, changes)

    def delete(self, key: Key) -> None:
        self._request(_DELETE, key, b"")

    def touch(self, key: Key) -> None:
        """Update an entry without changing it.

        The kernel raises an event anyway, and conntrackd replicates the entry.
        """
        self._request(_NEW, key, b"")

    def create(self, key: Key, mark: int, timeout: int) -> None:
        """Create an established, liberal TCP entry.

        Use this only for a connection that another member has admitted and seen established.
        """
        fields = key.reverse.encode(Field.REPLY) + _liberal(State.ESTABLISHED)
        fields += netlink.number(Field.STATUS, CONFIRMED | SEEN_REPLY | ASSURED)
        fields += netlink.number(Field.TIMEOUT, timeout) + netlink.number(Field.MARK, mark)
        self._request(_NEW, key, fields, netlink.CREATE | netlink.EXCLUSIVE)

    def put(self, key: Key, mark: int, timeout: int) -> None:
        """Create or update a UDP entry that has seen no reply."""
        fields = key.reverse.encode(Field.REPLY) + netlink.number(Field.STATUS, CONFIRMED)
        fields += netlink.number(Field.TIMEOUT, timeout) + netlink.number(Field.MARK, mark)
        self._request(_NEW, key, fields, netlink.CREATE)

    async def marked(self, mask: int) -> list[Entry]:
        """Return the entries whose marks have all the bits of `mask`."""
        query = netlink.number(Field.MARK, mask) + netlink.number(Field.MARK_MASK, mask)
        return await _list_in_thread(
            socket.AF_UNSPEC, query, lambda entry: entry.mark & mask == mask
        )

    async def find(self, like: Key, wanted: Callable[[Entry], bool]) -> list[Entry]:
        """Return the wanted entries with the protocol and the nonzero ports of `like`.

        The kernel filters by those. `wanted` must check the addresses, because many kernels compare
        IPv6 addresses wrongly.
        """
        values = {PROTOCOL: like.proto, SOURCE_PORT: like.src_port, DESTINATION_PORT: like.dst_port}
        parts = {part: value for part, value in values.items() if value}
        transport = (
            netlink.number(p, value, 1 if p == PROTOCOL else 2) for p, value in parts.items()
        )
        bits = struct.pack("=I", sum(_FILTER_BITS[part] for part in parts))
        query = netlink.nested(Field.ORIGINAL, netlink.nested(TRANSPORT, *transport))
        query += netlink.nested(Field.FILTER, netlink.attribute(_FILTER_ORIGINAL, bits))
        return await _list_in_thread(like.family, query, wanted)

    async def all(self, wanted: Callable[[Entry], bool]) -> list[Entry]:
        return await _list_in_thread(socket.AF_UNSPEC, b"", wanted)

    async def keys(self, wanted: Callable[[Entry], bool]) -> list[Key]:
        """Return only the keys of the wanted entries, which saves memory in a large listing."""
        entries = filter(wanted, _dump(socket.AF_UNSPEC, b""))
        return await asyncio.to_thread(list, (entry.key for entry in entries))

    def _request(self, kind: int, key: Key, fields: bytes, flags: int = 0) -> list[netlink.Message]:
        """Send a request about one entry, and return its answers.

        Errors are not raised: entries come and go at any moment, and one entry must not stop the
        agent.
        """
        try:
            return list(self._socket.ask(kind, flags, key.family, key.encode() + fields))
        except (FileNotFoundError, FileExistsError):
            pass
        except OSError as error:
            log.warning("conntrack refused a request for %s: %s", key, error)
        return []


def _liberal(state: State | None) -> bytes:
    # A bypass leaves two more flags stale, so they are cleared. One would cut the timeout to five
    # minutes, and the other would make the kernel drop an RST.
    flags = bytes([LIBERAL, LIBERAL | UNACKNOWLEDGED | HIGHEST_ACK_KNOWN])
    info = [netlink.attribute(direction, flags) for direction in TCP_FLAGS]
    info += [] if state is None else [netlink.number(TCP_STATE, state, 1)]
    return netlink.nested(Field.PROTOCOL_INFO, netlink.nested(TCP_INFO, *info))


def _dump(family: int, query: bytes) -> Iterator[Entry]:
    with closing(netlink.Socket()) as own:
        entries = (Entry(m.attributes) for m in own.ask(_GET, netlink.DUMP, family, query))
        # An entry in the port reuse zone has the key of a real entry, and existed only so that the
        # rules could check a SYN.
        yield from (entry for entry in entries if entry.zone != port_reuse.ZONE)


async def _list_in_thread(
    family: int, query: bytes, wanted: Callable[[Entry], bool]
) -> list[Entry]:
    return await asyncio.to_thread(list, filter(wanted, _dump(family, query)))


class Overflow(Exception):
    """The socket's buffer overflowed, and events were lost."""


class Events:
    """A subscription to the creation, update and deletion of entries."""

    def __init__(self, buffer: int = EVENT_BUFFER) -> None:
        self._socket = netlink.Socket(_NEW_UPDATE_AND_DESTROY, buffer)
        self._socket.set_nonblocking()
        self.fileno = self._socket.fileno
        self.ignore_requests = self._socket.ignore_requests
        self.close = self._socket.close

    def read(self) -> Iterator[tuple[Entry, bool, int]]:
        """Yield some pending events, each as (entry, whether it was deleted, sending socket)."""
        try:
            for kind, sender, fields in self._socket.receive(_EVENTS_AT_ONCE):
                yield Entry(fields), kind == _DELETE, sender
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            raise Overflow from None
