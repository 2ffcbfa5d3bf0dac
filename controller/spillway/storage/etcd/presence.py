"""`Presence`: a controller's lease in etcd, and the profiles that the controllers publish."""

import asyncio
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic

from pydantic import BaseModel

from spillway.interfaces.leadership import Profile
from spillway.storage.etcd.gateway import Entry, EtcdError, Gateway
from spillway.storage.etcd.keys import CONTROLLERS

RENEWALS_IN_A_LEASE = 4
# A profile is written again at this interval, so that the others can compare their clocks.
_CLOCK_INTERVAL = 10.0
# A profile's clock counts only if the last look, which lacked it, began this recently.
_FRESH = 1.0


class _Published(BaseModel):
    profile: Profile
    # The writer's wall clock.
    at: float


class Presence:
    def __init__(self, etcd: Gateway, name: str, seconds: float) -> None:
        # A new length applies from the next lease.
        self.seconds = seconds
        # The lease's id. It is 0 until there is one, and changes if one expires.
        self.lease = 0
        self.profiles: dict[str, Profile] = {}
        self.leases: dict[str, int] = {}
        self.clocks_ahead: dict[str, float] = {}
        self._etcd, self._key = etcd, CONTROLLERS + name
        self._granted = seconds
        self._valid_until = self._published_at = self._looked_at = -math.inf
        self._entries: dict[str, Entry] = {}

    @property
    def is_valid(self) -> bool:
        return monotonic() < self._valid_until

    async def keep(self) -> None:
        while True:
            began, interval = monotonic(), self._granted / RENEWALS_IN_A_LEASE
            with suppress(EtcdError):
                if not (self.lease and await self._etcd.keep_alive(self.lease, interval)):
                    self._granted = seconds = self.seconds
                    self.lease = await self._etcd.grant(seconds)
                self._valid_until = began + self._granted
            await asyncio.sleep(began + interval - monotonic())

    async def give_up(self) -> None:
        """End the lease, and with it the profile and the lead."""
        self._valid_until = -math.inf
        if self.lease:
            await self._etcd.revoke(self.lease)

    def read(self, entries: Mapping[str, Entry], began: float) -> None:
        """Take in the profiles from a look that began at this monotonic time."""
        found = {k.removeprefix(CONTROLLERS): e for k, e in entries.items() if CONTROLLERS in k}
        is_fresh, self._looked_at = monotonic() - self._looked_at < _FRESH, began
        for name, entry in found.items():
            if entry != self._entries.get(name):
                published = _Published.model_validate_json(entry.value)
                self.profiles[name] = published.profile
                if is_fresh:
                    self.clocks_ahead[name] = published.at - time.time()
        for name in self._entries.keys() - found.keys():
            del self.profiles[name]
            self.clocks_ahead.pop(name, None)
        self._entries, self.leases = found, {name: e.lease for name, e in found.items()}

    async def publish(self, profile: Profile) -> bool:
        """Write this controller's profile if that is due. Return whether its name is its own."""
        name = self._key.removeprefix(CONTROLLERS)
        if (old := self._entries.get(name)) and old.lease != self.lease:
            return False
        is_due = monotonic() > self._published_at + _CLOCK_INTERVAL
        if old and self.profiles[name] == profile and not is_due:
            return True
        self._published_at = monotonic()
        value = _Published(profile=profile, at=time.time()).model_dump_json().encode()
        expected = {self._key: old.value if old else None}
        written = await self._etcd.write(expected, {self._key: value}, {self._key: self.lease})
        return written or old is not None
