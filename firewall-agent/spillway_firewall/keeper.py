"""The way back: keep the entries of bypassed connections, so that the firewall takes them again.

An entry is loosened as soon as its bypass is known. A return is then safe even if no one tells
of it, as when the switch ends a bypass while the controller is dead.
"""

import asyncio
import logging
import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from time import monotonic
from typing import NoReturn, cast

from spillway.api import firewall
from spillway_firewall.connections import HALF_CLOSED, SEEN_REPLY, TCP, UDP, Entry, Key, State
from spillway_firewall.conntrack import Conntrack
from spillway_firewall.host import Timeouts
from spillway_firewall.matches import Match, Standing, exact_key, in_order, match_of
from spillway_firewall.tasks import in_turns
from spillway_firewall.territory import Territory

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 262_144
# Under an open port, forged SYNs could otherwise fill the table with lasting entries.
MAX_PER_MATCH = 4096
# A standing bypass never ends and its closes are not seen, so its oldest connection makes room.
MAX_PER_STANDING = 16_384
# That one's entry then has this many seconds left, unless it has a packet.
_EVICTED = 10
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
    # The oldest first.
    connections: OrderedDict[Key, None] = field(default_factory=OrderedDict)
    standing: bool = False
    overflowed: bool = False


class Keeper:
    def __init__(
        self, conntrack: Conntrack, territory: Territory, timeouts: Timeouts, linger: float
    ) -> None:
        self._territory = territory
        self._conntrack = conntrack
        self._lingers = {TCP: min(int(linger), timeouts.tcp), UDP: min(int(linger), timeouts.udp)}
        self._covers: dict[Match, _Cover] = {}
        # Those of standing bypasses again, by host.
        self._standing: dict[bytes, list[tuple[Standing, _Cover]]] = {}
        self._count = 0
        self._unconfirmed: dict[str, Match] = {}
        self._fresh: set[Key] = set()
        self._must_look_again = False
        # Matches with an open port whose connections have not been looked for yet.
        self._unsearched: set[Match] = set()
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
                if event.state == State.SYN_RECEIVED and key in cover.connections:
                    # A new connection has taken over an old one's entry.
                    cover.connections.move_to_end(key)

    def begin_session(self) -> None:
        self._unconfirmed = {
            name: match for match, cover in self._covers.items() for name in cover.deadlines
        }

    def keep(self, bypass: firewall.Bypass) -> None:
        match, left = match_of(bypass.match), bypass.seconds_left
        if self._unconfirmed.get(bypass.key) == match:
            del self._unconfirmed[bypass.key]
        if (cover := self._covers.get(match)) is None:
            cover = self._covers[match] = _Cover(standing=isinstance(match, Standing))
            if isinstance(match, Standing):
                self._standing.setdefault(match.host, []).append((match, cover))
            self._look_for(match)
        cover.deadlines[bypass.key] = math.inf if left is None else monotonic() + left

    async def in_step(self) -> None:
        """What the controller has not named again has ended."""
        ended, self._unconfirmed = self._unconfirmed, {}
        async for name, match in in_turns(ended.items()):
            if isinstance(match, Key):
                self._release(match, [name])
            elif cover := self._covers.get(match):
                # The controller has started without it, and may have yet to reach the switch.
                cover.deadlines[name] = min(cover.deadlines[name], monotonic() + KEEP)

    async def take_back(self, event: firewall.Return) -> None:
        # The agent may have been away for the whole of the bypass.
        self.keep(firewall.Bypass(key=event.key, match=event.match, seconds_left=KEEP))
        match = match_of(event.match)
        if exact_key(match) is None:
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
                    if key in cover.connections:
                        self._adopt(cover, key)

    def _covers_of(self, key: Key) -> Iterator[_Cover]:
        proto, src, src_port, dst, dst_port = in_order(key)
        covers = cast("dict[tuple[object, ...], _Cover]", self._covers)
        for ports in ((src_port, dst_port), (src_port, 0), (0, dst_port), (0, 0)):
            # A plain tuple equals a `Key`, and is made much faster.
            if cover := covers.get((proto, src, ports[0], dst, ports[1])):
                yield cover
        for host in (src, dst):
            yield from (cover for match, cover in self._standing.get(host, ()) if match.covers(key))

    def _look_for(self, match: Match) -> None:
        if isinstance(match, Key) and match not in self._territory:
            return
        if key := exact_key(match):
            self._adopt(self._covers[match], key)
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
                keys = [match for match in matches if isinstance(match, Key)]
                likes = [like for key in keys for like in (key, key.reverse)]
                if len(likes) > _MOST_SEARCHES or len(keys) < len(matches):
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
        full = self._count >= MAX_CONNECTIONS or (
            not cover.standing and len(cover.connections) >= MAX_PER_MATCH
        )
        if full and key not in cover.connections and key.reverse not in cover.connections:
            if not cover.overflowed:
                log.warning("too many connections to keep: %s and others may stall on return", key)
            cover.overflowed = True
        elif (entry := self._loosen(key, KEEP)) is None:
            self._forget(cover, key)
        elif entry.key not in cover.connections:
            cover.connections[entry.key] = None
            self._fresh.add(entry.key)
            self._count += 1
            if len(cover.connections) > MAX_PER_STANDING:
                self._evict(cover)

    def _evict(self, cover: _Cover) -> None:
        self._forget(cover, oldest := next(iter(cover.connections)))
        if not any(oldest in other.connections for other in self._covers_of(oldest)):
            self._loosen(oldest, _EVICTED)

    def _forget(self, cover: _Cover, key: Key) -> None:
        self._count -= key in cover.connections
        cover.connections.pop(key, None)

    def _release(self, match: Match, names: Iterable[str]) -> None:
        if (cover := self._covers.get(match)) is None:
            return
        for name in names:
            cover.deadlines.pop(name, None)
        if not cover.deadlines:
            del self._covers[match]
            if isinstance(match, Standing):
                self._standing[match.host].remove((match, cover))
                if not self._standing[match.host]:
                    del self._standing[match.host]
            self._count -= len(cover.connections)
            # An exact match is looked up once more, in case its event is still in the queue.
            for key in cover.connections or filter(None, [exact_key(match)]):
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
