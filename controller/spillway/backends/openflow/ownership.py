"""Check that the connected device is the right switch, and that this is its controller.

A datapath id proves neither: a spare may have the same one, and a switch obeys every controller
that it is pointed at.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from time import monotonic

from spillway.api.values import IPAddress
from spillway.backends.openflow import markers as ownership
from spillway.backends.openflow.connection import MAX_PORTS, Connection
from spillway.backends.openflow.identity import Identity, KnownSwitch

# A second controller or switch is reported for this long after it was last seen. Open vSwitch
# tries to connect at least every 8 s.
_REPORTED_FOR = 15
_NO_MAC = "00:00:00:00:00:00"


class Ownership:
    def __init__(self, name: str, dpid: int, ports: Collection[int], identity: Identity) -> None:
        """`ports` are those that the config uses."""
        # Whether the connected device is not the one that was met before.
        self.stranger = False
        self._name = name
        self._dpid = dpid
        self._ports = ports
        self._identity = identity
        self._waiting: int | None = None
        self._twin: tuple[IPAddress | None, float] = None, -math.inf
        self._unsaved: str | None = None

    @property
    def dispute(self) -> str | None:
        """Why nothing that the connected device confirms can be trusted, if that is so."""
        if (owner := self._known.owner) is not None:
            return (
                f"it belongs to another controller ({owner:012x}), so this one changes nothing; "
                f"if that one is gone for good, run `spillway adopt {self._name}`"
            )
        if self.stranger:
            return (
                "its ports have other MAC addresses than before, so it may be a spare, and gets no "
                f"bypass; if it has replaced the old one, run `spillway adopt {self._name}`"
            )
        return None

    @property
    def warning(self) -> str | None:
        address, seen_at = self._twin
        if self._waiting is not None:
            return f"another controller ({self._waiting:012x}) is connected too; remove one of them"
        if monotonic() - seen_at < _REPORTED_FOR:
            return f"another device, at {address}, is trying to connect with its datapath id"
        return self._unsaved

    def note_twin(self, address: IPAddress) -> None:
        self._twin = address, monotonic()

    def recognises(self, connection: Connection) -> bool:
        """By the ports that the config uses, since a spare may copy the bridge's own MAC."""
        macs, known = _macs(connection, self._ports) or _macs(connection), self._known.macs
        return not known or not known.isdisjoint(macs)

    def meet(self, connection: Connection) -> None:
        self.stranger = not self.recognises(connection)

    def others_among(self, groups: Mapping[int, int | None]) -> dict[int, int | None]:
        """Those of the switch's groups that this controller has never written."""
        return {group: port for group, port in groups.items() if group not in self._known.groups}

    def note_groups(self, groups: Iterable[int]) -> None:
        self._remember(groups=self._known.groups.union(groups))

    async def claim(self, connection: Connection) -> bool:
        """Mark the table as this controller's, unless it is another's. Say whether it may write."""
        me = self._identity.controller
        marker = ownership.owner_marker(me)
        cookies = [row.cookie for row in await connection.read(marker, ownership.MARKER_MASK)]
        known, owner = self._known, ownership.owner_in(cookies)
        self._waiting = ownership.waiting_in(cookies)
        # Addresses are added and not replaced, since a switch that shuts down may drop its ports.
        macs = known.macs if self.stranger else known.macs | _macs(connection)
        self._remember(
            macs=macs if len(macs) <= MAX_PORTS else _macs(connection),
            # A switch that has restarted has no marker, and is still the other controller's.
            owner=known.owner if owner is None else None if owner == me else owner,
        )
        if self._known.owner is not None:
            waiting = ownership.waiting_marker(me)
            await connection.change({waiting.cookie: (waiting, _REPORTED_FOR)}).reply()
            return False
        if owner is None and self._identity.is_lasting:
            # If the switch refuses it, it refuses other entries too, and status shows that.
            await connection.change({marker.cookie: (marker, 0)}).reply()
        return True

    async def adopt(self, connection: Connection) -> None:
        """Take the operator's word that this device is the switch, and this its controller."""
        me = self._identity.controller
        marker, waiting = ownership.owner_marker(me), ownership.waiting_marker(me)
        await connection.change({marker.cookie: (marker, 0), waiting.cookie: waiting.place}).reply()
        self.stranger = False
        self._remember(macs=_macs(connection), owner=None)

    @property
    def _known(self) -> KnownSwitch:
        return self._identity.switch(self._dpid)

    def _remember(self, **changes: object) -> None:
        self._unsaved = self._identity.remember(self._dpid, self._known.model_copy(update=changes))


def _macs(connection: Connection, only: Collection[int] | None = None) -> frozenset[str]:
    ports = (port for port in connection.ports.values() if port and port.mac != _NO_MAC)
    return frozenset(port.mac for port in ports if only is None or port.number in only)
