"""Keep the conntrack entries of bypassed connections, so that they can return to the firewall.

The refresher sets an entry liberal as soon as it learns of the bypass. A return is then safe even
if it is not announced, as when the switch ends a bypass while the controller is down.
"""

import asyncio
import logging
import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from ipaddress import ip_address
from time import monotonic
from typing import NamedTuple, NoReturn, cast

from spillway.api import firewall
from spillway.api.firewall import StandingMatch
from spillway.api.messages import Flow
from spillway_firewall.connections import HALF_CLOSED, SEEN_REPLY, TCP, UDP, Entry, Key, State
from spillway_firewall.conntrack import Conntrack
from spillway_firewall.host import Timeouts
from spillway_firewall.owned_prefixes import OwnedPrefixes
from spillway_firewall.tasks import in_batches

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 262_144
# This limit stops forged SYNs under an open port from filling the table with lasting entries.
MAX_PER_MATCH = 4096
# A standing bypass never ends, and the firewall does not see its connections close. At this limit
# its oldest connection is evicted.
MAX_PER_STANDING = 16_384
# An evicted connection's entry expires after this many seconds without a packet.
_EVICTED_TIMEOUT = 10
# An entry under a bypass gets this timeout, so the agent may be down for this many seconds.
BYPASS_TIMEOUT = 3600
_REFRESH_EVERY = 30.0
# A new entry is refreshed again after this long. A packet that was still on its way to the firewall
# restores the kernel's own timeout, which may be short.
_RECHECK_AFTER = 1.0
# Each search walks the kernel's whole table, so one listing is cheaper than more searches than
# this.
_MAX_SEARCHES = 8
_ADMITTED = State.SYN_RECEIVED, State.ESTABLISHED, *HALF_CLOSED


class Standing(NamedTuple):
    """The match of a standing bypass, in the terms of conntrack's keys."""

    proto: int
    host: bytes
    match: StandingMatch

    def covers(self, key: Key) -> bool:
        proto, host, host_port, peer, peer_port = key if key.src == self.host else key.reverse
        match = self.match
        ports = {"host": [host_port], "peer": [peer_port], "either": [host_port, peer_port]}
        return (
            (proto, host) == (self.proto, self.host)
            and any(a <= port <= b for port in ports[match.side] for a, b in match.ports)
            and not any(ip_address(peer) in prefix for prefix in match.except_peers)
        )


# A shunt's match is a key with the lower address first, and 0 for an open port.
Match = Key | Standing


def match_of(match: Flow | StandingMatch) -> Match:
    if isinstance(match, Flow):
        return in_order(Key.of(match))
    return Standing(UDP if match.proto == "udp" else TCP, match.host.packed, match)


def in_order(key: Key) -> Key:
    return key if key.src < key.dst else key.reverse


def exact_key(match: Match) -> Key | None:
    """Return the single connection that a match covers, or None if it leaves a port open."""
    return match if isinstance(match, Key) and match.src_port and match.dst_port else None


@dataclass
class _Group:
    """The bypasses that have the same match, and the connections that the match covers."""

    deadlines: dict[str, float] = field(default_factory=dict)
    # The oldest connection comes first.
    connections: OrderedDict[Key, None] = field(default_factory=OrderedDict)
    standing: bool = False
    overflowed: bool = False


class ConntrackRefresher:
    """Keeps the entries under each bypass liberal, and renews their timeouts until it ends."""

    def __init__(
        self, conntrack: Conntrack, owned: OwnedPrefixes, timeouts: Timeouts, linger: float
    ) -> None:
        self._owned = owned
        self._conntrack = conntrack
        self._lingers = {TCP: min(int(linger), timeouts.tcp), UDP: min(int(linger), timeouts.udp)}
        self._groups: dict[Match, _Group] = {}
        # This indexes the groups of standing bypasses by host.
        self._standing: dict[bytes, list[tuple[Standing, _Group]]] = {}
        self._count = 0
        self._unconfirmed: dict[str, Match] = {}
        self._new_keys: set[Key] = set()
        self._must_rescan = False
        # These matches have an open port, and their connections have not been searched for yet.
        self._unsearched: set[Match] = set()
        self._must_search, self._searching = asyncio.Event(), asyncio.Lock()

    def handle_event(self, event: Entry, gone: bool) -> None:
        if not self._groups or event.zone:
            return
        key = event.key
        for group in self._groups_of(key):
            if gone:
                self._untrack(group, key)
            elif key not in group.connections or event.state is not None:
                self._track(group, key)
                if event.state == State.SYN_RECEIVED and key in group.connections:
                    # A new connection has taken over an old one's entry.
                    group.connections.move_to_end(key)

    def begin_sync(self) -> None:
        """Mark every bypass as unconfirmed, until the controller names it on its new stream."""
        self._unconfirmed = {
            name: match for match, group in self._groups.items() for name in group.deadlines
        }

    def keep(self, bypass: firewall.Bypass) -> None:
        match, left = match_of(bypass.match), bypass.seconds_left
        if self._unconfirmed.get(bypass.key) == match:
            del self._unconfirmed[bypass.key]
        if (group := self._groups.get(match)) is None:
            group = self._groups[match] = _Group(standing=isinstance(match, Standing))
            if isinstance(match, Standing):
                self._standing.setdefault(match.host, []).append((match, group))
            self._find_connections(match)
        group.deadlines[bypass.key] = math.inf if left is None else monotonic() + left

    async def finish_sync(self) -> None:
        """End the bypasses that the controller has not named since `begin_sync`."""
        ended, self._unconfirmed = self._unconfirmed, {}
        async for name, match in in_batches(ended.items()):
            if isinstance(match, Key):
                self._release(match, [name])
            elif group := self._groups.get(match):
                # A standing bypass gets more time. The controller has started without it, but may
                # not have removed it from the switch yet.
                group.deadlines[name] = min(group.deadlines[name], monotonic() + BYPASS_TIMEOUT)

    async def hand_back(self, event: firewall.Return) -> None:
        """Prepare the entries of a bypass that is ending, so that the firewall accepts them."""
        # Register the bypass first, because the agent may have been down for all of it.
        self.keep(firewall.Bypass(key=event.key, match=event.match, seconds_left=BYPASS_TIMEOUT))
        match = match_of(event.match)
        if exact_key(match) is None:
            await self._search()
        self._release(match, [event.key])

    def rescan(self) -> None:
        self._must_rescan = True

    async def search(self) -> NoReturn:
        while True:
            await self._must_search.wait()
            await self._search()

    async def refresh(self) -> NoReturn:
        due = monotonic() + _REFRESH_EVERY
        while True:
            keys, self._new_keys = self._new_keys, set()
            await asyncio.sleep(_RECHECK_AFTER)
            if self._must_rescan:
                self._must_rescan = False
                async for match in in_batches(self._groups):
                    if match in self._groups:
                        self._find_connections(match)
            if (now := monotonic()) >= due:
                due = now + _REFRESH_EVERY
                async for match, group in in_batches(self._groups.items()):
                    self._release(match, [name for name, at in group.deadlines.items() if at < now])
                keys.update(*(group.connections for group in self._groups.values()))
            async for key in in_batches(keys):
                for group in self._groups_of(key):
                    if key in group.connections:
                        self._track(group, key)

    def _groups_of(self, key: Key) -> Iterator[_Group]:
        proto, src, src_port, dst, dst_port = in_order(key)
        groups = cast("dict[tuple[object, ...], _Group]", self._groups)
        for ports in ((src_port, dst_port), (src_port, 0), (0, dst_port), (0, 0)):
            # A plain tuple equals a `Key`, and is much faster to build.
            if group := groups.get((proto, src, ports[0], dst, ports[1])):
                yield group
        for host in (src, dst):
            yield from (group for match, group in self._standing.get(host, ()) if match.covers(key))

    def _find_connections(self, match: Match) -> None:
        if isinstance(match, Key) and match not in self._owned:
            return
        if key := exact_key(match):
            self._track(self._groups[match], key)
        else:
            self._unsearched.add(match)
            self._must_search.set()

    async def _search(self) -> None:
        def covered(entry: Entry) -> bool:
            return not entry.zone and any(self._groups_of(entry.key))

        async with self._searching:
            self._must_search.clear()
            matches, self._unsearched = self._unsearched, set()
            try:
                # A match does not say which end opened a connection.
                keys = [match for match in matches if isinstance(match, Key)]
                likes = [like for key in keys for like in (key, key.reverse)]
                if len(likes) > _MAX_SEARCHES or len(keys) < len(matches):
                    found = await self._conntrack.all(covered)
                else:
                    found = [e for like in likes for e in await self._conntrack.find(like, covered)]
            except asyncio.CancelledError:
                self._unsearched |= matches
                self._must_search.set()
                raise
            async for entry in in_batches(found):
                self.handle_event(entry, gone=False)

    def _track(self, group: _Group, key: Key) -> None:
        full = self._count >= MAX_CONNECTIONS or (
            not group.standing and len(group.connections) >= MAX_PER_MATCH
        )
        if full and key not in group.connections and key.reverse not in group.connections:
            if not group.overflowed:
                log.warning(
                    "there are too many connections to keep; %s and others may stall on return", key
                )
            group.overflowed = True
        elif (entry := self._set_liberal(key, BYPASS_TIMEOUT)) is None:
            self._untrack(group, key)
        elif entry.key not in group.connections:
            group.connections[entry.key] = None
            self._new_keys.add(entry.key)
            self._count += 1
            if len(group.connections) > MAX_PER_STANDING:
                self._evict(group)

    def _evict(self, group: _Group) -> None:
        self._untrack(group, oldest := next(iter(group.connections)))
        if not any(oldest in other.connections for other in self._groups_of(oldest)):
            self._set_liberal(oldest, _EVICTED_TIMEOUT)

    def _untrack(self, group: _Group, key: Key) -> None:
        self._count -= key in group.connections
        group.connections.pop(key, None)

    def _release(self, match: Match, names: Iterable[str]) -> None:
        if (group := self._groups.get(match)) is None:
            return
        for name in names:
            group.deadlines.pop(name, None)
        if not group.deadlines:
            del self._groups[match]
            if isinstance(match, Standing):
                self._standing[match.host].remove((match, group))
                if not self._standing[match.host]:
                    del self._standing[match.host]
            self._count -= len(group.connections)
            # An exact match is looked up once more, in case its event is still in the queue.
            for key in group.connections or filter(None, [exact_key(match)]):
                # The entry lingers, because the firewall cannot know whether the connection closed.
                self._set_liberal(
                    key, BYPASS_TIMEOUT if any(self._groups_of(key)) else self._lingers[key.proto]
                )

    def _set_liberal(self, key: Key, timeout: int) -> Entry | None:
        """Set an entry liberal and return it, if its connection was admitted and is open."""
        # In a cluster only the owner changes the entry, and conntrackd replicates the change.
        entry = self._conntrack.get(key) if key in self._owned else None
        if entry is None:
            return None
        if key.proto == TCP and not (entry.state in _ADMITTED and entry.status & SEEN_REPLY):
            return None
        self._conntrack.set_liberal(entry, timeout)
        return entry
