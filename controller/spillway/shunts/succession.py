"""Carry the shunts over a restart or a reload."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from time import monotonic

from spillway import clock
from spillway.api.messages import Action
from spillway.config.load import Site
from spillway.config.schema import Config
from spillway.shunts import sweep, upkeep
from spillway.shunts.drafts import Drafts, draft_of
from spillway.shunts.readmission import (
    check_blocks_have_domains,
    check_room,
    shortages,
    why_not_restored,
)
from spillway.shunts.service import OUT_OF_SIGHT, Shunts
from spillway.store.database import Record
from spillway.store.journal import Journal


def restore(shunts: Shunts, config: Config, journal: Journal) -> None:
    """Take up the stored shunts, less those that are overdue or that the config now forbids."""
    records = journal.live()
    check_blocks_have_domains(config, (record.shunt for record in records if record.shunt))
    shunts.holds.restore()
    for record in records:
        assert record.shunt is not None
        shunt = record.shunt
        age = clock.since(shunt.requested_at, shunt.requested_uptime)
        reason = why_not_restored(config, shunt, age) or shunts.holds.why_held(shunt)
        if reason is None and not shunts.in_sight(shunt, monotonic()):
            reason = OUT_OF_SIGHT
        if reason:
            meter = replace(record.meter, complete=False)
            journal.end(Record(shunt.key, shunt, meter, time.time(), reason), None)
            continue
        shunts.take_up(shunt, monotonic() - max(0.0, age), record.meter)
        if shunt.request.watched:
            shunts.watches.orphan(shunt.key)


def check_config(shunts: Shunts, old: Site, new: Site, drafts: Drafts) -> None:
    """Raise `StoreError` if a reload would cost a block or a default path."""
    blocks = [live for live in shunts.live.values() if live.shunt.action is Action.BLOCK]
    check_blocks_have_domains(new.config, (live.shunt for live in blocks))
    after = block_entries(
        (new.config.domains[live.shunt.domain].switch, draft_of(live, new.config, drafts).entries)
        for live in blocks
    )
    before = block_entries((live.switch.name, live.claim.entries) for live in blocks)
    check_room(new, after, shortages(old, before))


def block_entries(blocks: Iterable[tuple[str, Iterable[int] | None]]) -> dict[str, int]:
    """How many entries each switch needs, given each block's switch and cookies."""
    cookies: defaultdict[str, set[int]] = defaultdict(set)
    for switch, some in blocks:
        cookies[switch].update(some or ())
    return {switch: len(found) for switch, found in cookies.items()}


async def end_forbidden(shunts: Shunts, config: Config, drafts: Drafts) -> None:
    """Before a reload, while their firewalls and their counters are still at hand."""
    sweep.end_all(shunts, lambda live: draft_of(live, config, drafts).forbidden, None)
    # A hold may come meanwhile, and this waits for its ends too.
    await shunts.tasks.drain()


def take_over(new: Shunts, old: Shunts, config: Config, drafts: Drafts) -> None:
    """On a reload, `old` knows the shunts better than the store and the wall clock do."""
    for was in old.live.values():
        entries = draft_of(was, config, drafts).entries
        live = new.take_up(was.shunt, was.began, was.meter, entries)
        live.claim.active_at, live.checkpointed_at = was.claim.active_at, 0.0
        live.later_policy = was.later_policy


def succeed(new: Shunts, old: Shunts, config: Config) -> None:
    """After a reload, the same streams and feeds vouch for the same shunts."""
    retire(old)
    new.watches, new.feeds = old.watches, old.feeds
    new.watches.reconfigure(config.api.watch_grace, new.end_soon)
    new.feeds.reconfigure(config, new.end_unreported)
    for domain in config.domains:
        upkeep.end_unseen(new, domain)


def retire(shunts: Shunts) -> None:
    shunts.tasks.abandon()
    for live in shunts.live.values():
        if live.timer is not None:
            live.timer.cancel()
