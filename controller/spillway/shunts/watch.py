"""Watched shunts last only while a stream of their client vouches for them."""

import asyncio
from collections.abc import Callable, Hashable

from spillway.model.shunt import Key


class Watches:
    """Which stream vouches for each watched shunt.

    When a stream closes, or the controller restarts, its shunts are orphans. The client has
    `grace` seconds to come back and ask for them again, so that a restart of the bridge or
    the controller does not throw running transfers back at the firewall.
    """

    def __init__(self, grace: float, end: Callable[[Key, str], None]) -> None:
        self._grace = grace
        self._end = end
        self._watchers: dict[Key, Hashable] = {}
        self._orphans: dict[Key, asyncio.TimerHandle] = {}

    def reconfigure(self, grace: float, end: Callable[[Key, str], None]) -> None:
        """Orphans keep the time that they had."""
        self._grace, self._end = grace, end

    def adopt(self, key: Key, stream: Hashable) -> None:
        self.forget(key)
        self._watchers[key] = stream

    def orphan(self, key: Key) -> None:
        self.forget(key)
        reason = f"its client was away for {self._grace:g} s"
        self._orphans[key] = asyncio.get_running_loop().call_later(
            self._grace, lambda: self._end(key, reason)
        )

    def forget(self, key: Key) -> None:
        self._watchers.pop(key, None)
        if timer := self._orphans.pop(key, None):
            timer.cancel()

    def stream_closed(self, stream: Hashable) -> None:
        for key in [key for key, watcher in self._watchers.items() if watcher == stream]:
            self.orphan(key)

    def client_synced(self, client: str) -> None:
        """The client has asked again for all that it still watches."""
        for key in [key for key in self._orphans if key.client == client]:
            self.forget(key)
            self._end(key, "its client no longer watches it")
