"""Carry the shunts over a restart or a reload."""

import asyncio
import time
from dataclasses import replace
from time import monotonic

from spillway.config.load import Site
from spillway.config.schema import Config
from spillway.model.shunt import ShuntRecord
from spillway.shunts import sweep, upkeep
from spillway.shunts.drafts import Draft
from spillway.shunts.readmission import (
    check_blocks_have_domains,
    check_room,
    why_not_restored,
)
from spillway.shunts.service import OUT_OF_SIGHT, ShuntService
from spillway.storage.journal import Journal
from spillway.util import clock

_FREED_AT_ONCE = 100


def restore(shunts: ShuntService, config: Config, journal: Journal) -> None:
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
            journal.end(ShuntRecord(shunt.key, shunt, meter, time.time(), reason), None)
            continue
        shunts.resume(shunts.enter(shunt, monotonic() - max(0.0, age), record.meter))
        if shunt.request.watched:
            shunts.watches.orphan(shunt.key)


def check_config(shunts: ShuntService, site: Site, draft: Draft) -> None:
    """Raise `StoreError` if a reload would cost a block or a default path."""
    check_blocks_have_domains(site.config, (live.shunt for live in shunts.live.values()))
    check_room(site, draft.new.switches, shunts.switches)


async def end_forbidden(shunts: ShuntService, draft: Draft) -> None:
    """Before a reload, while their firewalls and their counters are still at hand."""
    sweep.end_all(shunts, draft.why_forbidden, None)
    # A hold may come meanwhile, and this waits for its ends too.
    await shunts.tasks.drain()


def succeed(new: ShuntService, old: ShuntService, config: Config) -> None:
    """After a reload, the same streams and feeds vouch for the same shunts."""
    retire(old)
    new.watches, new.feeds = old.watches, old.feeds
    new.watches.reconfigure(config.api.watch_grace, new.end_soon)
    new.feeds.reconfigure(config, new.end_unreported)
    for domain in config.domains:
        upkeep.end_unseen(new, domain)


def retire(shunts: ShuntService) -> None:
    shunts.tasks.abandon()
    for live in shunts.live.values():
        if live.timer is not None:
            live.timer.cancel()


async def dismantle(shunts: ShuntService) -> None:
    """Free what a reload has replaced, a little at a time.

    Its parts refer to each other, and the garbage collector would hold the loop to free them.
    """
    shunts.ways_back.clear()
    for count, key in enumerate(list(shunts.live), start=1):
        shunts.forget(key)
        if count % _FREED_AT_ONCE == 0:
            await asyncio.sleep(0)
