"""Check that the connected device is the right switch, and that this is its controller.

A datapath id proves neither: a spare may have the same one, and a switch obeys every controller
that it is pointed at. So the controller remembers the MAC addresses of the switch's ports in the
`.identity` file beside the store, and writes its own id into the table as a marker.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from ipaddress import ip_network
from time import monotonic

from spillway.api.values import IPAddress
from spillway.backends.openflow.actions import GroupPorts
from spillway.backends.openflow.connection import MAX_PORTS, Connection
from spillway.backends.openflow.entries import (
    COOKIE_MARK_MASK,
    MARKER_MASK,
    OWNER_MARK,
    UNREACHED,
    WAITING_MARK,
    Entry,
    Match,
    with_cookie,
)
from spillway.backends.openflow.identity import Identity, KnownSwitch

# A second controller or switch is reported for this long after it was last seen. Open vSwitch
# tries to connect at least every 8 s.
_REPORTED_FOR = 15
_NO_MAC = "00:00:00:00:00:00"
_MARKER_MATCH = Match(None, dst=ip_network("240.0.0.2/32"))


class Ownership:
    """Decides whether one switch of the config is in dispute."""

    def __init__(self, dpid: int, identity: Identity) -> None:
        # The switch's name in the config, and the ports that the config uses.
        self.name = ""
        self.ports: Collection[int] = ()
        # Whether the connected device is not the one that was met before.
        self.stranger = False
        self._dpid = dpid
        self._identity = identity
        # The id of another controller that has left a waiting marker.
        self._waiting: int | None = None
        # Where and when another device with this datapath id last tried to connect.
        self._duplicate: tuple[IPAddress | None, float] = None, -math.inf
        self._save_error: str | None = None

    @property
    def dispute(self) -> str | None:
        """Why the connected device's confirmations cannot be trusted, or None if they can."""
        if (owner := self._known.owner) is not None:
            return (
                f"it belongs to another controller ({owner:012x}), so this one changes nothing; "
                f"if that one is gone for good, run `spillway adopt {self.name}`"
            )
        if self.stranger:
            return (
                "its ports have other MAC addresses than before, so it may be a spare, and gets no "
                f"bypass; if it has replaced the old one, run `spillway adopt {self.name}`"
            )
        return None

    @property
    def warning(self) -> str | None:
        """A problem that status should show, but that does not stop the controller."""
        address, seen_at = self._duplicate
        if self._waiting is not None:
            return f"another controller ({self._waiting:012x}) is connected too; remove one of them"
        if monotonic() - seen_at < _REPORTED_FOR:
            return f"another device, at {address}, is trying to connect with its datapath id"
        return self._save_error

    def note_duplicate(self, address: IPAddress) -> None:
        self._duplicate = address, monotonic()

    def recognises(self, connection: Connection) -> bool:
        """Whether the device has a known MAC address, or is the first that was ever met.

        Only the config's ports count if it has any, since a spare may copy the bridge's own MAC.
        """
        macs, known = _macs(connection, self.ports) or _macs(connection), self._known.macs
        return not known or not known.isdisjoint(macs)

    def meet(self, connection: Connection) -> None:
        self.stranger = not self.recognises(connection)

    def others_among(self, groups: Mapping[int, GroupPorts | None]) -> dict[int, GroupPorts | None]:
        """Return those of the switch's groups that this controller has never written."""
        return {group: port for group, port in groups.items() if group not in self._known.groups}

    def note_groups(self, groups: Iterable[int]) -> None:
        self._remember(groups=self._known.groups.union(groups))

    async def claim(self, connection: Connection) -> bool:
        """Mark the table as this controller's if it is not another's, and return whether it is."""
        me = self._identity.controller
        marker = _owner_marker(me)
        cookies = [row.cookie for row in await connection.read(marker, MARKER_MASK)]
        known, owner = self._known, _marked_by(cookies, OWNER_MARK)
        is_own = owner in (me, self._identity.former)
        self._waiting = _marked_by(cookies, WAITING_MARK)
        # Addresses are added and not replaced, since a switch that shuts down may drop its ports.
        macs = known.macs if self.stranger else known.macs | _macs(connection)
        self._remember(
            macs=macs if len(macs) <= MAX_PORTS else _macs(connection),
            # A switch that has restarted has no marker, and is still the other controller's.
            owner=known.owner if owner is None else None if is_own else owner,
        )
        if self._known.owner is not None:
            waiting = _waiting_marker(me)
            await connection.change({waiting.cookie: (waiting, _REPORTED_FOR)}).reply()
            return False
        if owner != me and self._identity.is_lasting:
            # A switch that refuses the marker refuses other entries too, and status shows that.
            await connection.change({marker.cookie: (marker, 0)}).reply()
        return True

    async def adopt(self, connection: Connection) -> None:
        """Accept the operator's word that this device is the switch, and this its controller."""
        me = self._identity.controller
        marker, waiting = _owner_marker(me), _waiting_marker(me)
        await connection.change({marker.cookie: (marker, 0), waiting.cookie: waiting.place}).reply()
        self.stranger = False
        self._remember(macs=_macs(connection), owner=None)

    @property
    def _known(self) -> KnownSwitch:
        return self._identity.switch(self._dpid)

    def _remember(self, **changes: object) -> None:
        self._save_error = self._identity.remember(
            self._dpid, self._known.model_copy(update=changes)
        )


def _macs(connection: Connection, only: Collection[int] | None = None) -> frozenset[str]:
    ports = (port for port in connection.ports.values() if port and port.mac != _NO_MAC)
    return frozenset(port.mac for port in ports if only is None or port.number in only)


def _owner_marker(controller: int) -> Entry:
    """Make the marker of the table's owner. Any other controller's would replace it."""
    return with_cookie(Entry(UNREACHED, _MARKER_MATCH, ()), OWNER_MARK | controller)


def _waiting_marker(controller: int) -> Entry:
    """Make the marker of a controller that is connected too, and leaves the table to its owner."""
    return with_cookie(Entry(UNREACHED + 1, _MARKER_MATCH, ()), WAITING_MARK | controller)


def _marked_by(cookies: list[int], kind: int) -> int | None:
    """Return the id of the controller that has a marker of this kind among the cookies."""
    return next((c & ~COOKIE_MARK_MASK for c in cookies if c & COOKIE_MARK_MASK == kind), None)
