"""End many shunts in a hurry: for a hold, or for a reload, which every other change waits for."""

import asyncio
from collections import defaultdict
from collections.abc import Callable

from spillway.shunts.endings import BATCH, MOST_READ
from spillway.shunts.live import ActiveShunt
from spillway.shunts.service import ShuntService


def end_all(
    shunts: ShuntService, why: Callable[[ActiveShunt], str | None], actor: str | None
) -> list[asyncio.Task[None]]:
    """End those for which `why` has a reason, the busiest first. The tasks need not be awaited."""
    domains: defaultdict[str, dict[ActiveShunt, str]] = defaultdict(dict)
    for live in shunts.in_table():
        if reason := why(live):
            domains[live.shunt.domain][live] = reason

    async def sweep(reasons: dict[ActiveShunt, str]) -> None:
        lives = sorted(reasons, key=lambda live: live.rate or 0.0, reverse=True)
        failure = None
        for start in range(0, len(lives), BATCH):
            batch = {live: reasons[live] for live in lives[start : start + BATCH]}
            try:
                await shunts.end_together(batch, actor, read=start < MOST_READ)
            except Exception as error:
                # The other batches must end all the same.
                failure = failure or error
            # With the switch away, nothing above has to wait.
            await asyncio.sleep(0)
        if failure is not None:
            raise failure

    # Apart, so that a switch or a firewall that is slow delays no other.
    return [shunts.tasks.start(sweep(each)) for each in domains.values()]
