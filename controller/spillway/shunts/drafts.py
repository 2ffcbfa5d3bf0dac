"""What a new config means for each live shunt, worked out before a reload and a little at a time.

The reload itself holds the loop, and at thousands of shunts this work would be most of it.
"""

import asyncio
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from spillway.api.messages import Action
from spillway.config.schema import Config
from spillway.core.entries import Entry
from spillway.core.shunts import Key, Shunt, action_in, shunt_entries
from spillway.shunts.live import Live
from spillway.shunts.readmission import why_forbidden

_BATCH = 50


class Draft(NamedTuple):
    # It holds for this very value, and not for one that has been renewed or moved since.
    shunt: Shunt
    forbidden: str | None
    # None if the shunt itself has to change first.
    entries: dict[int, Entry] | None = None


Drafts = Mapping[Key, Draft]


async def draft_all(lives: Iterable[Live], config: Config) -> Drafts:
    drafts = {}
    for count, live in enumerate(list(lives), start=1):
        drafts[live.shunt.key] = _draft(live.shunt, config)
        if count % _BATCH == 0:
            await asyncio.sleep(0)
    return drafts


def draft_of(shunt: Shunt, config: Config, drafts: Drafts) -> Draft:
    draft = drafts.get(shunt.key)
    return draft if draft and draft.shunt is shunt else _draft(shunt, config)


def _draft(shunt: Shunt, config: Config) -> Draft:
    if reason := why_forbidden(config, shunt):
        return Draft(shunt, reason)
    domain = config.domains[shunt.domain]
    has_home = shunt.sensor_group in domain.sensor_groups or shunt.action is Action.BLOCK
    if not has_home or action_in(domain, shunt.action) is not shunt.action:
        return Draft(shunt, None)
    entries = shunt_entries(shunt, domain, tcp_flags=config.switches[domain.switch].tcp_flags)
    return Draft(shunt, None, {entry.cookie: entry for entry in entries})
