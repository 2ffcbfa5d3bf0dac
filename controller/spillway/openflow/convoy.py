"""Changes that are made in one round of the loop share a write and a barrier."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from spillway.openflow.connection import Pending


@dataclass
class _Load:
    cookies: dict[int, None] = field(default_factory=dict)
    sent: Pending | None = None


class Convoy:
    """The first of a round goes at once, so a lone change waits for nothing."""

    def __init__(self, push: Callable[[Collection[int]], Pending]) -> None:
        self._push = push
        self._load: _Load | None = None

    async def send(self, cookies: Collection[int]) -> Pending:
        """The reply's errors may be of others' cookies too."""
        if (load := self._load) is None:
            self._load = _Load()
            asyncio.get_running_loop().call_soon(self._close)
            return self._push(cookies)
        load.cookies |= dict.fromkeys(cookies)
        await asyncio.sleep(0)
        if load.sent is None:
            # Under a client's share the round may not be over, and none may join what has gone.
            if self._load is load:
                self._close()
            load.sent = self._push(load.cookies)
        return load.sent.share()

    def _close(self) -> None:
        self._load = None
