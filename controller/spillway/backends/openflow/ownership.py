"""Check that the connected device is the right switch, and that this is its controller.

A datapath id proves neither: a spare may have the same one, and a switch obeys every controller
that it is pointed at. So the controller remembers the MAC addresses of the switch's ports in the
`.identity` file beside the store, and writes its own id into the table as a marker.
"""

import hashlib
import math
import os
import secrets
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from ipaddress import ip_network
from pathlib import Path
from time import monotonic

from pydantic import BaseModel, Field, ValidationError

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
from spillway.interfaces.store import StoreError

_MACHINE_ID = Path("/etc/machine-id")


class KnownSwitch(BaseModel, frozen=True):
    # The MAC addresses of its ports tell it from another device with the same datapath id.
    macs: frozenset[str] = frozenset()
    # The ids of the groups that this controller has written to it.
    groups: frozenset[int] = frozenset()
    # The controller that it was found to belong to, if that is another one.
    owner: int | None = None


class _Contents(BaseModel):
    seed: str = Field(default_factory=secrets.token_hex)
    # The switches, by datapath id.
    switches: dict[int, KnownSwitch] = {}


class Identity:
    """The `.identity` file: who this controller is, and which switches it has met."""

    def __init__(self, store: Path) -> None:
        self._path = Path(f"{store.resolve()}.identity")
        self._saved: _Contents | None = None
        try:
            self._contents = _Contents.model_validate_json(self._path.read_bytes())
            self._saved = self._contents.model_copy(deep=True)
        except FileNotFoundError:
            self._contents = _Contents()
        except (OSError, ValidationError) as error:
            why = error.strerror if isinstance(error, OSError) else "it is damaged"
            raise StoreError(
                f"{self._path}: {why}; restore it, or delete it and run `spillway adopt`"
            ) from None
        # A copy of the files, in another folder or on another host, is another controller.
        digest = hashlib.blake2b(self._contents.seed.encode() + bytes(self._path), digest_size=6)
        with suppress(OSError):
            digest.update(_MACHINE_ID.read_bytes())
        self.controller = int.from_bytes(digest.digest())

    @property
    def is_lasting(self) -> bool:
        """Whether the controller would have the same id after a restart."""
        return self._saved is not None

    def switch(self, dpid: int) -> KnownSwitch:
        return self._contents.switches.get(dpid, KnownSwitch())

    def remember(self, dpid: int, switch: KnownSwitch) -> str | None:
        """Write the file if it is out of date. Return why that failed, if it did."""
        self._contents.switches[dpid] = switch
        if self._contents == self._saved:
            return None
        draft = Path(f"{self._path}.new")
        try:
            with draft.open("w") as file:
                file.write(self._contents.model_dump_json())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        except OSError as error:
            return f"cannot write {self._path}: {error.strerror}"
        self._saved = self._contents.model_copy(deep=True)
        return None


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
        self._waiting = _marked_by(cookies, WAITING_MARK)
        # Addresses are added and not replaced, since a switch that shuts down may drop its ports.
        macs = known.macs if self.stranger else known.macs | _macs(connection)
        self._remember(
            macs=macs if len(macs) <= MAX_PORTS else _macs(connection),
            # A switch that has restarted has no marker, and is still the other controller's.
            owner=known.owner if owner is None else None if owner == me else owner,
        )
        if self._known.owner is not None:
            waiting = _waiting_marker(me)
            await connection.change({waiting.cookie: (waiting, _REPORTED_FOR)}).reply()
            return False
        if owner is None and self._identity.is_lasting:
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
