"""The way back: keep the entries of bypassed connections, so that the firewall takes them again.

An entry is loosened as soon as its bypass is known. A return is then safe even if no one tells
of it, as when the switch ends a bypass while the controller is dead.
"""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from time import monotonic
from typing import NoReturn, cast

from spillway.api import firewall
from spillway_firewall.connections import HALF_CLOSED, SEEN_REPLY, TCP, UDP, Entry, Key, State
from spillway_firewall.conntrack import Conntrack
from spillway_firewall.host import Timeouts
from spillway_firewall.tasks import in_turns
from spillway_firewall.territory import Territory

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 262_144
# Under an open port, forged SYNs could otherwise fill the table with lasting entries.
MAX_PER_MATCH = 4096
# The timeout of an entry under a bypass, and so how long the agent may be down.
KEEP = 3600
_REFRESH_EVERY = 30.0
# A packet that still reaches the firewall puts the kernel's own timeout back, which may be short.
_SECOND_LOOK = 1.0
# Each search walks the kernel's whole table, so beyond this many, one listing is cheaper.
_MOST_SEARCHES = 8
_ADMITTED = State.SYN_RECEIVED, State.ESTABLISHED, *HALF_CLOSED


@dataclass
class _Cover:
    """The bypasses that have one match, and the connections that it covers."""

    deadlines: dict[str, float] = field(default_factory=dict)
    connections: set[Key] = field(default_factory=set)
    overflowed: bool = False


class Keeper:
    def __init__(
        self, conntrack: Conntrack, territory: Territory, timeouts: Timeouts, linger: float
    ) -> None:
        self._territory = territory
        self._conntrack = conntrack
        self._lingers = {TCP: min(int(linger), timeouts.tcp), UDP: min(int(linger), timeouts.udp)}
        # By match, with the lower address first and 0 for an open port.
        self._covers: dict[Key, _Cover] = {}
        self._count = 0
        self._unconfirmed: set[str] = set()
        self._fresh: set[Key] = set()
        self._must_look_again = False
        # Matches with an open port whose connections have not been looked for yet.
        self._unsearched: set[Key] = set()
        self._must_search, self._searching = asyncio.Event(), asyncio.Lock()

    def see(self, event: Entry, gone: bool) -> None:
        if not self._covers or event.zone:
            return
        key = event.key
        for cover in self._covers_of(key):
            if gone:
                self._forget(cover, key)
            elif key not in cover.connections or event.state is not None:
                self._adopt(cover, key)

    def begin_session(self) -> None:
        self._unconfirmed = {name for cover in self._covers.values() for name in cover.deadlines}

    def keep(self, bypass: firewall.Bypass) -> None:
        match = _in_order(Key.of(bypass.match))
        self._unconfirmed.discard(bypass.key)
        new = match not in self._covers
        cover = self._covers.setdefault(match, _Cover())
        cover.deadlines[bypass.key] = monotonic() + bypass.seconds_left
        if new:
            self._look_for(match)

    async def in_step(self) -> None:
        """What the controller has not named again has ended."""
        async for match, cover in in_turns(self._covers.items()):
            self._release(match, cover.deadlines.keys() & self._unconfirmed)

    async def take_back(self, event: firewall.Return) -> None:
        # The agent may have been away for the whole of the bypass.
        self.keep(firewall.Bypass(key=event.key, match=event.match, seconds_left=KEEP))
        match = _in_order(Key.of(event.match))
        if not _is_exact(match):
            await self._search()
        self._release(match, [event.key])

    def look_again(self) -> None:
        self._must_look_again = True

    async def search(self) -> NoReturn:
        while True:
            await self._must_search.wait()
            await self._search()

    async def refresh(self) -> NoReturn:
        due = monotonic() + _REFRESH_EVERY
        while True:
            keys, self._fresh = self._fresh, set()
            await asyncio.sleep(_SECOND_LOOK)
            if self._must_look_again:
                self._must_look_again = False
                async for match in in_turns(self._covers):
                    if match in self._covers:
                        self._look_for(match)
            if (now := monotonic()) >= due:
                due = now + _REFRESH_EVERY
                async for match, cover in in_turns(self._covers.items()):
                    self._release(match, [name for name, at in cover.deadlines.items() if at < now])
                keys.update(*(cover.connections for cover in self._covers.values()))
            async for key in in_turns(keys):
                for cover in self._covers_of(key):
                    self._adopt(cover, key)

    def _covers_of(self, key: Key) -> Iterator[_Cover]:
        proto, src, src_port, dst, dst_port = _in_order(key)
        covers = cast("dict[tuple[object, ...], _Cover]", self._covers)
        for ports in ((src_port, dst_port), (src_port, 0), (0, dst_port), (0, 0)):
            # A plain tuple equals a `Key`, and is made much faster.
            if cover := covers.get((proto, src, ports[0], dst, ports[1])):
                yield cover

    def _look_for(self, match: Key) -> None:
        if match not in self._territory:
            return
        if _is_exact(match):
            self._adopt(self._covers[match], match)
        else:
            self._unsearched.add(match)
            self._must_search.set()

    async def _search(self) -> None:
        def covered(entry: Entry) -> bool:
            return not entry.zone and any(self._covers_of(entry.key))

        async with self._searching:
            self._must_search.clear()
            matches, self._unsearched = self._unsearched, set()
            try:
                # A match does not say which end opened a connection.
                likes = [like for match in matches for like in (match, match.reverse)]
                if len(likes) > _MOST_SEARCHES:
                    found = await self._conntrack.all(covered)
                else:
                    found = [e for like in likes for e in await self._conntrack.find(like, covered)]
            except asyncio.CancelledError:
                self._unsearched |= matches
                self._must_search.set()
                raise
            async for entry in in_turns(found):
                self.see(entry, gone=False)

    def _adopt(self, cover: _Cover, key: Key) -> None:
        full = self._count >= MAX_CONNECTIONS or len(cover.connections) >= MAX_PER_MATCH
        if full and not {key, key.reverse} & cover.connections:
            if not cover.overflowed:
                log.warning("too many connections to keep: %s and others may stall on return", key)
            cover.overflowed = True
        elif (entry := self._loosen(key, KEEP)) is None:
            self._forget(cover, key)
        elif entry.key not in cover.connections:
            cover.connections.add(entry.key)
            self._fresh.add(entry.key)
            self._count += 1

    def _forget(self, cover: _Cover, key: Key) -> None:
        self._count -= key in cover.connections
        cover.connections.discard(key)

    def _release(self, match: Key, names: Iterable[str]) -> None:
        if (cover := self._covers.get(match)) is None:
            return
        for name in names:
            cover.deadlines.pop(name, None)
        if not cover.deadlines:
            del self._covers[match]
            self._count -= len(cover.connections)
            # An exact match is looked up once more, in case its event is still in the queue.
            for key in cover.connections or [match] * _is_exact(match):
                # The firewall has not seen the close, if there was one.
                self._loosen(key, KEEP if any(self._covers_of(key)) else self._lingers[key.proto])

    def _loosen(self, key: Key, timeout: int) -> Entry | None:
        """Only an entry of a connection that the firewall has let through, and not seen end."""
        # In a cluster, the member that serves it does this, and the change is replicated.
        entry = self._conntrack.get(key) if key in self._territory else None
        if entry is None:
            return None
        if key.proto == TCP and not (entry.state in _ADMITTED and entry.status & SEEN_REPLY):
            return None
        self._conntrack.loosen(entry, timeout)
        return entry


def _in_order(key: Key) -> Key:
    return key if key.src < key.dst else key.reverse


def _is_exact(match: Key) -> bool:
    return bool(match.src_port and match.dst_port)
