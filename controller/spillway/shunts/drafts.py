"""What a new config means for each live shunt, worked out before a reload and a little at a time.

The reload itself holds the loop, and at thousands of shunts this work would be most of it.
"""

import asyncio
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from spillway.api.messages import Action
from spillway.config.schema import Config
from spillway.core.capabilities import Capabilities
from spillway.core.entries import Entry
from spillway.core.shunts import Key, Shunt, action_in, shunt_entries
from spillway.shunts.live import Live
from spillway.shunts.readmission import why_forbidden

_BATCH = 50


class Draft(NamedTuple):
    # It holds for this very value, and not for one that has been renewed or moved since.
    shunt: Shunt
    forbidden: str | None
    # What its switch was found to do when the entries were made.
    found: Capabilities
    # None if the shunt itself has to change first.
    entries: dict[int, Entry] | None = None


Drafts = Mapping[Key, Draft]


async def draft_all(lives: Iterable[Live], config: Config) -> Drafts:
    drafts = {}
    for count, live in enumerate(list(lives), start=1):
        drafts[live.shunt.key] = _draft(live, config)
        if count % _BATCH == 0:
            await asyncio.sleep(0)
    return drafts


def draft_of(live: Live, config: Config, drafts: Drafts) -> Draft:
    draft = drafts.get(live.shunt.key)
    current = draft and draft.shunt is live.shunt and draft.found is live.switch.found
    return draft if draft and current else _draft(live, config)


def _draft(live: Live, config: Config) -> Draft:
    shunt, found = live.shunt, live.switch.found
    if reason := why_forbidden(config, shunt, found):
        return Draft(shunt, reason, found)
    domain = config.domains[shunt.domain]
    switch = config.switches[domain.switch]
    if shunt.action is not Action.BLOCK and (
        shunt.sensor_group not in domain.sensor_groups
        or action_in(domain, shunt.action) is not shunt.action
        or switch.dpid != live.switch.config.dpid
    ):
        return Draft(shunt, None, found)
    entries = shunt_entries(shunt, domain, tcp_flags=found.allowed_by(switch).tcp_flags)
    return Draft(shunt, None, found, {entry.cookie: entry for entry in entries})
