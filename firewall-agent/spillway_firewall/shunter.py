"""Request a shunt for each connection that the firewall's rules have marked.

The conntrack table is the record of which shunts are wanted. Listing its marked entries again
therefore repairs every fault: a lost event, a full queue, or a lost stream to the controller.
"""

import asyncio
import hashlib
import logging
from collections import Counter, OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from time import monotonic
from typing import NoReturn

from spillway.api import messages as m
from spillway.api.client import Stream, Unreachable
from spillway.api.values import printable
from spillway.util.race import race
from spillway_firewall import marks
from spillway_firewall.config import Config, Verdict
from spillway_firewall.connections import CLOSED, PROTOCOLS, Entry, Key, State
from spillway_firewall.conntrack import Conntrack
from spillway_firewall.owned_prefixes import OwnedPrefixes
from spillway_firewall.tasks import in_batches

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 100_000
MAX_IN_FLIGHT = 128
# A periodic listing also finds entries that raise no events, as with nf_conntrack_events=2.
_LIST_EVERY = 30.0
_RETRY_AFTER = 1.0
_TEMPORARY_REFUSALS = (
    m.Code.RATE_LIMITED,
    m.Code.TABLE_FULL,
    m.Code.UNAVAILABLE,
    m.Code.SWITCH_ERROR,
)


class ShuntState(Enum):
    # The connection has no shunt, and is remembered only to give its next shunt a new id.
    IDLE = auto()
    REQUESTED = auto()
    INSTALLED = auto()
    DECLINED = auto()


@dataclass
class _Connection:
    entry_id: int
    mark: int = 0
    action: m.Action | None = None
    state: ShuntState = ShuntState.IDLE
    # This counts the shunts that the connection has had before.
    shunt_count: int = 0
    # After an operator's hold has refused the shunt, the agent waits until then to ask again.
    held_until: float = 0.0

    @property
    def has_shunt(self) -> bool:
        return self.state in (ShuntState.REQUESTED, ShuntState.INSTALLED)

    def is_served(self, entry: Entry) -> bool:
        return self.has_shunt and (self.entry_id, self.mark) == (entry.id, entry.mark)

    def shunt_id(self, key: Key) -> str:
        """Return the shunt's id. It survives a restart, so a new request finds the old shunt."""
        name = f"{tuple(key)} {self.entry_id} {self.action}".encode()
        return f"{hashlib.blake2b(name, digest_size=6).hexdigest()}-{self.shunt_count}"


class Shunter:
    """Keeps the controller's shunts in line with the marks in the conntrack table."""

    def __init__(self, config: Config, conntrack: Conntrack, owned: OwnedPrefixes) -> None:
        self._owned = owned
        self._config = config
        self._conntrack = conntrack
        self._connections: dict[Key, _Connection] = {}
        # This maps a shunt's id to its connection, which has at most two ids.
        self._keys: dict[str, Key] = {}
        # A plain dict gets ever slower at finding its first key while it is emptied from the front.
        self._outbox = OrderedDict[str, m.RequestOp | m.RevokeOp]()
        self._in_flight: Counter[str] = Counter()
        self._name = ""
        # This is the longest lifetime that the controller allows, or None while it is disconnected.
        self._lifetime: float | None = None
        self._can_send, self._must_list = asyncio.Event(), asyncio.Event()
        self._last_warning = ""

    def handle_event(self, event: Entry, gone: bool) -> None:
        if self._lifetime is None:
            return
        if event.mark & marks.ACTION.flag and not gone and self._is_premature(event):
            return
        if event.mark & marks.ACTION.flag or (self._connections and event.key in self._connections):
            self._review(
                event.key, None if gone and not event.has_unique_key else self._reread(event)
            )

    def rescan(self) -> None:
        self._must_list.set()

    async def serve(self, stream: Stream) -> NoReturn:
        """Exchange requests and outcomes with the controller until `Unreachable` is raised."""
        if not isinstance(welcome := await stream.receive(), m.Welcome):
            raise Unreachable("the controller's stream did not begin with a welcome")
        self._name, self._lifetime = welcome.client, welcome.max_lifetime
        # Any shunt may have ended while the stream was down. A repeated request finds that out.
        for key, connection in self._connections.items():
            if connection.has_shunt:
                self._request(key, connection)
        try:
            await race(self._send(stream), self._receive(stream), self._list())
        finally:
            self._lifetime = None
            revokes = (m.RevokeOp(id=i) for i in self._in_flight if i not in self._keys)
            self._outbox = OrderedDict(
                (op.id, op) for op in (*revokes, *self._outbox.values()) if op.op == "revoke"
            )
            self._in_flight.clear()

    def _is_premature(self, event: Entry) -> bool:
        """Return whether this event comes from the handshake of a connection marked for bypass.

        The bypass must wait for the handshake, and work on these events would only delay it.
        """
        verdict = self._config.mark_actions.get(marks.ACTION.read(event.mark) or 0)
        return verdict is Verdict.SHUNT and event.state in (State.SYN_SENT, State.SYN_RECEIVED)

    def _reread(self, entry: Entry) -> Entry | None:
        """Read an entry from the kernel again.

        An event or a listing may be stale, and the event for a new mark lacks the TCP state.
        """
        return self._conntrack.get(entry.key) if entry.has_unique_key else entry

    def _review(self, key: Key, entry: Entry | None) -> None:
        """Request or revoke a connection's shunt, to match its entry.

        `entry` is None if it is gone.
        """
        connection = self._connections.get(key)
        if connection and (
            entry is None or entry.id != connection.entry_id or entry.state in CLOSED
        ):
            # A block is not revoked, since its entry times out precisely because it works.
            if connection.action is m.Action.BYPASS:
                self._revoke(key, connection, "the firewall has closed its connection")
            self._keys.pop(connection.shunt_id(key), None)
            del self._connections[key]
            connection = None
        if entry is None or entry.state in CLOSED or entry.key != key:
            return
        if key not in self._owned and not (connection and connection.has_shunt):
            self._connections.pop(key, None)
            return
        if connection and connection.state is ShuntState.DECLINED and connection.mark == entry.mark:
            return
        try:
            action = marks.asked_for(entry.mark, self._config)
            if connection and connection.has_shunt:
                if action is connection.action:
                    return
                self._revoke(key, connection, "its mark has changed")
            if connection and action is connection.action and monotonic() < connection.held_until:
                return
            if (
                action
                and marks.is_due(entry, action, self._config)
                and (connection := self._track(entry))
            ):
                connection.action, connection.held_until = action, 0.0
                self._request(key, connection)
        except (marks.Declined, ValueError) as why:
            if connection := self._track(entry):
                self._revoke(key, connection, "its mark has changed")
                self._decline(key, connection, str(why))

    def _track(self, entry: Entry) -> _Connection | None:
        if entry.key not in self._connections:
            if len(self._connections) + len(self._outbox) >= MAX_CONNECTIONS:
                self._warn_once(f"more than {MAX_CONNECTIONS} connections are marked")
                return None
            self._connections[entry.key] = _Connection(entry.id)
        self._connections[entry.key].mark = entry.mark
        return self._connections[entry.key]

    def _request(self, key: Key, connection: _Connection) -> None:
        config, blocks = self._config, connection.action is m.Action.BLOCK
        assert connection.action is not None
        shunt = m.ShuntRequest(
            action=connection.action,
            match=key.flow(),
            lifetime=self._lifetime,
            idle_timeout=config.block_idle_timeout if blocks else config.shunt_idle_timeout,
            policy="netfilter",
            note=f"mark {connection.mark:#010x}",
        )
        if connection.state is not ShuntState.INSTALLED:
            connection.state = ShuntState.REQUESTED
        self._keys[shunt_id := connection.shunt_id(key)] = key
        self._queue(m.RequestOp(id=shunt_id, shunt=shunt))

    def _revoke(self, key: Key, connection: _Connection, reason: str) -> None:
        if connection.has_shunt:
            self._queue(m.RevokeOp(id=connection.shunt_id(key), reason=reason))
            self._reset(key, connection)

    def _reset(self, key: Key, connection: _Connection) -> None:
        self._keys.pop(connection.shunt_id(key), None)
        connection.state, connection.shunt_count = ShuntState.IDLE, connection.shunt_count + 1

    def _decline(self, key: Key, connection: _Connection, why: str) -> None:
        connection.state = ShuntState.DECLINED
        log.warning("declined %s: %s", key, printable(why))

    def _queue(self, op: m.RequestOp | m.RevokeOp) -> None:
        self._outbox[op.id] = op
        self._can_send.set()

    async def _send(self, stream: Stream) -> NoReturn:
        while True:
            while self._outbox and len(self._in_flight) < MAX_IN_FLIGHT:
                _, op = self._outbox.popitem(last=False)
                self._in_flight[op.id] += 1
                await stream.send(op)
            self._can_send.clear()
            await self._can_send.wait()

    async def _receive(self, stream: Stream) -> NoReturn:
        while True:
            event = await stream.receive()
            if isinstance(event, m.Outcome | m.Refused) and event.id is not None:
                self._in_flight -= Counter([event.id])
                self._can_send.set()
                if isinstance(event, m.Outcome):
                    self._handle_outcome(event)
                elif key := self._keys.pop(event.id, None):
                    self._handle_refusal(key, event)

    def _handle_refusal(self, key: Key, refusal: m.Refused) -> None:
        connection = self._connections[key]
        if refusal.code == m.Code.HELD:
            # The mark stays, so the first listing after the hold ends requests the shunt again.
            connection.state, connection.held_until = ShuntState.IDLE, monotonic() + _LIST_EVERY
            self._warn_once(f"marked connections stay on the firewall: {refusal.reason}")
            return
        if refusal.code == m.Code.OBSERVED:
            connection.state = ShuntState.DECLINED
            log.info("observed %s %s: %s", connection.action, key, printable(refusal.reason))
            return
        if refusal.code not in _TEMPORARY_REFUSALS:
            self._decline(key, connection, f"the controller says: {refusal.reason}")
            return
        self._warn_once(f"marked connections wait: {refusal.reason}")
        # Drop the queued requests too, because they would be refused for the same reason.
        queued = [
            op.id for op in self._outbox.values() if op.op == "request" and op.id in self._keys
        ]
        connection.state = ShuntState.IDLE
        for shunt_id in queued:
            if (waiting := self._connections[self._keys[shunt_id]]).state is ShuntState.REQUESTED:
                waiting.state = ShuntState.IDLE
                del self._outbox[shunt_id], self._keys[shunt_id]
        self.rescan()

    def _handle_outcome(self, outcome: m.Outcome) -> None:
        key = self._keys.get(outcome.id)
        connection = self._connections[key] if key else None
        if key and connection and outcome.status == "installed":
            if connection.state is ShuntState.REQUESTED:
                log.info("installed %s %s as %s", connection.action, key, outcome.id)
            connection.state, self._last_warning = ShuntState.INSTALLED, ""
        elif outcome.status == "ended":
            # If the shunt was never installed, its id is from before a restart and it ended
            # earlier.
            old = connection is not None and connection.state is ShuntState.REQUESTED
            if not old:
                _log_end(outcome)
            if key and connection:
                self._reset(key, connection)
                self._after_end(key, outcome, again=old)

    def _after_end(self, key: Key, outcome: m.Outcome, *, again: bool) -> None:
        """Update a connection's mark, or request a new shunt, after its shunt has ended."""
        if outcome.revoked_by not in (None, self._name):
            ignore = self._config.number_of(Verdict.IGNORE)
            self._conntrack.set_mark(key, marks.ACTION.bits(ignore or 0), marks.ACTION.mask)
        elif again:
            self._review(key, self._conntrack.get(key))
        else:
            # Clear the mark. The policy marks the next packet again, and that raises an event.
            self._conntrack.set_mark(key, 0, marks.ACTION.mask)

    async def _list(self) -> NoReturn:
        while True:
            self._must_list.clear()
            listed = {entry.key: entry for entry in await self._conntrack.marked(marks.ACTION.flag)}
            async for key in in_batches(listed.keys() | self._connections.keys()):
                known, entry = self._connections.get(key), listed.get(key)
                if entry is not None:
                    if not (known and known.is_served(entry)):
                        self._review(key, self._reread(entry))
                elif known is not None:
                    self._review(key, self._conntrack.get(key) if key.proto in PROTOCOLS else None)
            await asyncio.sleep(_RETRY_AFTER)
            with suppress(TimeoutError):
                async with asyncio.timeout(_LIST_EVERY):
                    await self._must_list.wait()

    def _warn_once(self, message: str) -> None:
        if message != self._last_warning:
            self._last_warning = message
            log.warning("%s", printable(message))


def _log_end(outcome: m.Outcome) -> None:
    if shunt := outcome.shunt:
        log.info(
            "ended %s %s as %s: bytes_out=%d bytes_in=%d bytes_complete=%s reason=%s",
            shunt.action,
            shunt.match,
            outcome.id,
            shunt.bytes_out,
            shunt.bytes_in,
            str(shunt.bytes_complete).lower(),
            printable(outcome.reason),
        )
