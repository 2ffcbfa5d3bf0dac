"""Holds and revokes during a reload or a store failure, together, and at their limits."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from spillway.api.holds import HoldRequest
from spillway.api.messages import Refusal
from spillway.shunts import domain, hold_service
from spillway.shunts import holds as register
from spillway.storage.sqlite import SqliteStore
from support import sites
from support.commands import spillway
from support.sites import bypass, flow
from support.waiting import eventually

pytestmark = pytest.mark.lab

ALL = HoldRequest(target="all", duration=3600.0)
ANNEX = (
    sites.with_keys(sites.TOML, "clients.other", 'role = "operator"\ndomains = ["annex"]')
    + sites.SECOND_DOMAIN
)


async def install(harness, count):
    await asyncio.gather(
        *(harness.zeek.request(f"s{n}", bypass(flow(n + 1))) for n in range(count))
    )


def stall_returns(harness, monkeypatch):
    """Delay ends as a slow agent would. One event shows a waiting end; the other frees it."""
    handback, waiting, go_on = harness.campus.firewalls.handback, asyncio.Event(), asyncio.Event()
    prepare = handback.prepare

    async def slowly(*lives):
        waiting.set()
        await asyncio.wait_for(go_on.wait(), 30)
        return await prepare(*lives)

    monkeypatch.setattr(handback, "prepare", slowly)
    return waiting, go_on


@pytest.mark.parametrize("by", ["hold", "reload"])
async def test_many_ends_share_their_writes_and_each_is_recorded(harness, monkeypatch, by):
    await harness.start()
    await install(harness, 50)
    writes, begin = [], SqliteStore.begin_ends
    monkeypatch.setattr(domain, "BATCH", 30)
    monkeypatch.setattr(
        SqliteStore, "begin_ends", lambda s, e: writes.append(len(e)) or begin(s, e)
    )
    if by == "hold":
        assert (await harness.admin.hold("h", ALL)).confirmed
    else:
        assert await harness.reload(
            sites.with_keys(sites.TOML, "clients.zeek", 'actions = ["block"]')
        )
    monkeypatch.undo()
    assert writes == [30, 20]
    assert harness.shunt_flows() == []
    assert {(await harness.zeek.get(f"s{n}")).status for n in range(50)} == {"ended"}


async def test_holds_and_revokes_at_once_end_each_shunt_once(harness, monkeypatch, caplog):
    monkeypatch.setattr(domain, "BATCH", 7)
    await harness.start()
    await install(harness, 30)
    caplog.set_level("INFO", "spillway.audit")
    revokes = (harness.zeek.revoke(f"s{n}") for n in range(0, 30, 3))
    await asyncio.gather(harness.admin.hold("a", ALL), *revokes, harness.admin.hold("b", ALL))
    await eventually(lambda: all(hold.confirmed for hold in harness.controller.status().holds))
    assert harness.shunt_flows() == []
    assert caplog.text.count("ended zeek/") == 30


async def test_a_hold_is_not_confirmed_while_an_ended_shunt_is_in_the_switch(harness, monkeypatch):
    monkeypatch.setattr(hold_service, "_ANSWER_WAIT", 0.1)
    await harness.start()
    await install(harness, 1)
    waiting, go_on = stall_returns(harness, monkeypatch)
    await harness.admin.hold("h", ALL)
    await eventually(waiting.is_set)
    # A client that has lost the first answer asks again like this.
    assert not (await harness.admin.hold("h", ALL)).confirmed
    go_on.set()
    await eventually(lambda: harness.controller.status().holds[0].confirmed)
    assert harness.shunt_flows() == []


async def test_a_hold_does_not_wait_for_a_reload(harness):
    toml = sites.with_standing(ports=["5201"])
    await harness.start(toml)
    await install(harness, 3)
    # A probe or a drain that is under way would do the same.
    async with harness.controller.reload_lock:
        reloading = asyncio.create_task(harness.reload(toml))
        await eventually(harness.controller.reload_lock.shut().locked)
        assert (await asyncio.wait_for(harness.admin.hold("h", ALL), 10)).confirmed
        assert harness.shunt_flows() == []
    assert await reloading
    await harness.until_state("ready")
    assert not any("=5201" in each for each in harness.flows())


async def test_a_reload_lets_a_hold_finish_that_came_in_the_middle_of_it(harness, monkeypatch):
    monkeypatch.setattr(hold_service, "_ANSWER_WAIT", 0)
    await harness.start()
    await install(harness, 3)
    await harness.other.request("forbidden", bypass())
    waiting, go_on = stall_returns(harness, monkeypatch)
    reloading = asyncio.create_task(
        harness.reload(sites.TOML.replace('"bypass", "block"', '"block"'))
    )
    await eventually(waiting.is_set)
    await asyncio.wait_for(harness.admin.hold("h", ALL), 10)
    go_on.set()
    assert await reloading
    assert await harness.admin.shunts() == harness.shunt_flows() == []


async def test_a_store_that_fails_is_tried_for_each_batch_and_the_ends_last(harness, caplog):
    await harness.start()
    await install(harness, 30)
    with closing(sqlite3.connect(harness.folder / "spillway.db")) as rival:
        rival.execute("BEGIN IMMEDIATE")
        await harness.admin.hold("h", ALL.model_copy(update={"duration": 0.1}))
        await eventually(lambda: not (harness.shunt_flows() or harness.controller.status().holds))
        await harness.stop()
    assert caplog.text.count("the end of") == 1
    await harness.start()
    assert await harness.admin.shunts() == harness.shunt_flows() == []


async def test_a_hold_of_one_domain_cannot_take_the_room_for_holding_all(harness, monkeypatch):
    monkeypatch.setattr(register, "MAX_HOLDS", 1)
    await harness.start(ANNEX)
    await harness.other.hold("a", HoldRequest(target="physics", duration=60.0))
    await harness.other.hold("b", ALL)
    assert (await harness.admin.hold("c", ALL)).confirmed
    for client in (harness.admin, harness.other):
        with pytest.raises(Refusal, match="release one"):
            await client.hold("d", ALL)


async def test_the_oldest_revoke_lapses_beyond_the_limit(harness, monkeypatch):
    monkeypatch.setattr(register, "MAX_REVOKES", 2)
    await harness.start()
    await install(harness, 3)
    for n in range(3):
        await harness.admin.revoke(f"s{n}", client="zeek")
    await harness.stop()
    await harness.start()
    assert [r.target[:7] for r in (await harness.admin.holds()).revokes] == ["zeek/s2", "zeek/s1"]
    await harness.zeek.request("again", bypass(flow(1)))
    with pytest.raises(Refusal, match="admin revoked zeek/s1"):
        await harness.zeek.request("not-again", bypass(flow(2)))


async def test_the_preview_warns_that_a_standing_bypasss_connections_may_stall(harness):
    toml = sites.with_standing(sites.with_standing(), "owamp", proto="udp")
    await harness.start(toml)
    [warning] = (await harness.viewer.preview_hold("all")).warnings
    assert "campus/perfsonar" in warning
    assert warning in await spillway("hold all --dry-run")
    assert (await harness.viewer.preview_hold("genomics")).warnings == []
    assert await harness.reload(sites.with_keys(toml, "domains.campus", "survives_return = true"))
    assert (await harness.viewer.preview_hold("all")).warnings == []
