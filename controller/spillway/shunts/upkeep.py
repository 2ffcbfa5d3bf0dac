"""Keep the live shunts in step with what changes around them: the sensors, and the switch."""

import asyncio
import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from time import monotonic

from spillway.api.messages import Action, Refusal
from spillway.api.values import format_duration
from spillway.backends.openflow.codec import SwitchError
from spillway.backends.openflow.connection import Disconnected
from spillway.backends.openflow.switch import Switch
from spillway.model.assignment import Assignment
from spillway.shunts.live import homed
from spillway.shunts.service import OUT_OF_SIGHT, ShuntService

log = logging.getLogger(__name__)

_SHUNTS_AT_ONCE = 500


def end_unseen(shunts: ShuntService, domain: str) -> None:
    """Prefixes are moving: end the watched shunts whose control channel goes with them."""
    now = monotonic()
    for key, live in shunts.live.items():
        if live.shunt.domain == domain and not shunts.in_sight(live.shunt, now):
            shunts.end_soon(key, OUT_OF_SIGHT)


def rehome(
    shunts: ShuntService, domain: str, assignment: Assignment, serving: Collection[str]
) -> None:
    """Shunts that copy to a group that is out of service follow their local host."""
    strays = [
        live
        for live in shunts.live.values()
        if live.shunt.sensor_group not in serving and live.shunt.domain == domain
    ]
    cookies = []
    # Mirrored ones first: the others copy only a close.
    for live in sorted(strays, key=lambda live: not live.shunt.request.mirror):
        if (shunt := homed(live.shunt, live.domain, assignment)) != live.shunt:
            live.shunt, live.checkpointed_at = shunt, 0.0
            cookies += live.rewire()

    async def send() -> None:
        with suppress(Disconnected):
            await strays[0].switch.sync(cookies)

    if cookies:
        shunts.tasks.start(send())


def refit(shunts: ShuntService, switch: Switch) -> None:
    """Fit the shunts to a switch that can do more, or less, than was thought."""
    for key, live in shunts.live.items():
        if live.switch is not switch:
            continue
        blocks = live.shunt.action is Action.BLOCK
        try:
            live.check_switch()
            if not blocks:
                live.rewire()
        except Refusal as refusal:
            if blocks:
                log.error("block %s is not in force: %s", key, refusal.reason)
            else:
                switch.table.rewire(live.claim, {})
                shunts.end_soon(key, refusal.reason)


def reconciled(
    shunts: ShuntService, switch: Switch, began: float, refused: Mapping[int, SwitchError]
) -> None:
    """The switch's counters are fresh as of `began`: end what is idle, or only half there."""
    shunts.tasks.start(_end_idle(shunts, switch, began))
    for cookie, error in refused.items():
        for claim in switch.table.claims_on(cookie):
            # A block is tried again and again, and status shows that the switch refuses it.
            owner = shunts.live.get(claim.key)
            if owner and owner.shunt.request.action is not Action.BLOCK:
                shunts.end_soon(claim.key, f"the switch refused it: {error}")


async def _end_idle(shunts: ShuntService, switch: Switch, read_at: float) -> None:
    for count, live in enumerate(list(shunts.live.values()), start=1):
        timeout = live.shunt.idle_timeout
        if live.switch is switch and timeout and read_at - live.claim.active_at >= timeout:
            shunts.end_soon(live.shunt.key, f"idle for {format_duration(timeout)}")
        if count % _SHUNTS_AT_ONCE == 0:
            await asyncio.sleep(0)
