"""The replicas that have come while a member catches up. Any other that it has is stale."""

import asyncio

from spillway_firewall.connections import Key
from spillway_firewall.conntrack import Events, Overflow


class Arrivals:
    def __init__(self) -> None:
        # Conntrack's own limit bounds it.
        self.keys: set[Key] = set()
        self.complete = True
        self._events = Events()
        asyncio.get_running_loop().add_reader(self._events.fileno(), self.read)

    def read(self) -> bool:
        """Take in some events, and say if there were any."""
        try:
            events = list(self._events.read())
        except Overflow:
            self.complete = False
            return True
        for entry, gone, _ in events:
            (self.keys.discard if gone else self.keys.add)(entry.key)
        return bool(events)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._events.fileno())
        self._events.close()
