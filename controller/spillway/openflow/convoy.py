"""Changes that are made in one round of the loop share a write and a barrier."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from spillway.openflow.connection import Pending


@dataclass
class _Load:
    cookies: dict[int, None] = field(default_factory=dict)
    sent: Pending | None = None
    closed: asyncio.Event = field(default_factory=asyncio.Event)


class Convoy:
    """The first of a round goes at once, so a lone change waits for nothing."""

    def __init__(self, push: Callable[[Collection[int]], Pending]) -> None:
        self._push = push
        self._load: _Load | None = None

    async def send(self, cookies: Collection[int]) -> Pending:
        """The reply's errors may be of others' cookies too."""
        if (load := self._load) is None:
            sent = self._push(cookies)
            self._load = load = _Load()
            asyncio.get_running_loop().call_soon(self._close, load)
            return sent
        load.cookies |= dict.fromkeys(cookies)
        # Not `sleep(0)`, which waits for the client's next turn: a reading of the table could
        # come and go meanwhile, and take these entries for lost.
        await load.closed.wait()
        if load.sent is None:
            load.sent = self._push(load.cookies)
        return load.sent.share()

    def _close(self, load: _Load) -> None:
        self._load = None
        load.closed.set()
