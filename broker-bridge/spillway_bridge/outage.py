"""Stop at the first fault, and tell of it once."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, NoReturn

from spillway.api.values import printable

log = logging.getLogger(__name__)


async def until_one_fails(*jobs: Coroutine[Any, Any, NoReturn]) -> None:
    # Not a TaskGroup: that loses a cancellation which comes together with a fault.
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        failed, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    failed.pop().result()


class Outage:
    """Complains once for each outage, not at each attempt."""

    def __init__(self) -> None:
        self._complaint = ""

    def note(self, fault: Exception) -> None:
        if str(fault) != self._complaint:
            self._complaint = str(fault)
            log.warning("%s; trying again", printable(self._complaint))

    def end(self) -> None:
        self._complaint = ""
