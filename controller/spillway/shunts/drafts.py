"""The live shunts as a new config would have them, made before a reload and a few at a time.

The reload itself holds the loop, and with it any failover. At thousands of shunts this work would
be most of it.
"""

import asyncio

from spillway.api.messages import Action
from spillway.config.schema import Config
from spillway.model.shunt import Key, Shunt
from spillway.shunts.live import ActiveShunt
from spillway.shunts.readmission import why_forbidden
from spillway.shunts.service import ShuntService

_BATCH = 50


class Draft:
    """Enters the shunts of `old` into `new`, which does nothing with them until `finish`."""

    def __init__(self, old: ShuntService, new: ShuntService, config: Config) -> None:
        self.new = new
        self._old = old
        self._config = config
        # What each was when it was drafted. A renewal or a move makes it another value.
        self._basis: dict[Key, Shunt] = {}
        self._forbidden: dict[Key, str] = {}

    async def catch_up(self) -> None:
        stale = [w for key, w in self._old.live.items() if self._basis.get(key) is not w.shunt]
        for start in range(0, len(stale), _BATCH):
            for was in stale[start : start + _BATCH]:
                self._draft(was)
            await asyncio.sleep(0)
        self._forget_ended()

    def why_forbidden(self, was: ActiveShunt) -> str | None:
        if self._basis.get(was.shunt.key) is not was.shunt:
            self._draft(was)
        return self._forbidden.get(was.shunt.key)

    def finish(self) -> None:
        """Once the forbidden ones have ended, and the new sensors and firewalls are there."""
        new, in_order = self.new, {}
        self._forget_ended()
        for key, was in self._old.live.items():
            self.why_forbidden(was)
            live = in_order[key] = new.live.get(key) or new.enter(was.shunt, was.began, was.meter)
            live.claim.active_at, live.checkpointed_at = was.claim.active_at, 0.0
            live.later_policy = was.later_policy
            new.resume(live)
        new.live = in_order

    def _draft(self, was: ActiveShunt) -> None:
        shunt, config = was.shunt, self._config
        self.new.forget(shunt.key)
        self._basis[shunt.key] = shunt
        domain = config.domains.get(shunt.domain)
        found = self.new.switches[domain.switch].found if domain else was.switch.found
        self._forbidden.pop(shunt.key, None)
        if reason := why_forbidden(config, shunt, found):
            self._forbidden[shunt.key] = reason
        # One that has lost its sensor group has to wait for the new assignment.
        elif domain and (
            shunt.action is Action.BLOCK or shunt.sensor_group in domain.sensor_groups
        ):
            self.new.enter(shunt, was.began, was.meter)

    def _forget_ended(self) -> None:
        for key in self.new.live.keys() - self._old.live.keys():
            self.new.forget(key)
