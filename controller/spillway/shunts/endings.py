"""Shunts that are due to end wait here, and are ended many at a time."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import islice
from typing import NamedTuple

from spillway.model.shunt import Key
from spillway.util.tasks import Job, Tasks

# A batch takes about 50 ms of processor time, and requests get their turn between its steps.
BATCH = 200
# A last reading of a shunt's counters costs more than its removal, so a long queue goes without.
MOST_READ = 1000


class Due(NamedTuple):
    reason: str
    # If set, the shunt ends only if no renewal has moved its deadline meanwhile.
    deadline: float | None = None


class Endings:
    """One for each domain, so that a switch or a firewall that is slow delays no other."""

    def __init__(
        self, tasks: Tasks, end: Callable[[dict[Key, Due], bool], Awaitable[None]]
    ) -> None:
        """`end` takes a batch, and whether to read its counters."""
        self._tasks = tasks
        self._end = end
        self._due: dict[Key, Due] = {}
        self._draining: asyncio.Task[None] | None = None

    def add(self, key: Key, due: Due) -> None:
        if key not in self._due or self._due[key].deadline is not None:
            self._due[key] = due
        if self._draining is None or self._draining.done():
            self._draining = self._tasks.keep(Job("ending shunts", self._drain))

    async def _drain(self) -> None:
        while batch := dict(islice(self._due.items(), BATCH)):
            await self._end(batch, len(self._due) <= MOST_READ)
            for key, due in batch.items():
                if self._due[key] is due:
                    del self._due[key]
            # With the switch away, nothing above has to wait.
            await asyncio.sleep(0)
