"""The last step of an install. Shunts that the switch confirms together share one transaction."""

import asyncio
from collections.abc import Callable

from spillway.api.messages import Refusal
from spillway.shunts.live import ActiveShunt
from spillway.storage.journal import Journal


class Grants:
    """Nothing else runs between a shunt's `check`, its storing and its `begin`."""

    def __init__(
        self,
        journal: Journal,
        check: Callable[[ActiveShunt], None],
        begin: Callable[[ActiveShunt], None],
    ) -> None:
        self._journal = journal
        self._check = check
        self._begin = begin
        self._waiting: dict[ActiveShunt, asyncio.Future[None]] = {}

    def grant(self, live: ActiveShunt) -> asyncio.Future[None]:
        """Done in the loop's next round. It raises `Refusal` if the shunt is not stored."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._settle)
        self._waiting[live] = done = loop.create_future()
        return done

    def _settle(self) -> None:
        waiting, self._waiting = self._waiting, {}
        try:
            passed = [live for live, done in waiting.items() if self._passes(live, done)]
            self._journal.install([live.record for live in passed])
            for live in passed:
                self._begin(live)
                waiting[live].set_result(None)
        except Exception as error:
            for done in waiting.values():
                if not done.done():
                    done.set_exception(error)

    def _passes(self, live: ActiveShunt, done: asyncio.Future[None]) -> bool:
        try:
            if not done.cancelled():
                self._check(live)
        except Refusal as refusal:
            done.set_exception(refusal)
        return not done.done()
