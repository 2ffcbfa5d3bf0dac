"""A shunt's life, through the API and in a real switch's table."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from spillway.api.messages import Refusal
from spillway.model.shunt import Key
from spillway.storage.sqlite import SqliteStore
from spillway_lab.processes import run
from support import sites
from support.sites import block, bypass, flow, with_keys
from support.waiting import eventually

pytestmark = pytest.mark.lab


async def refusal_of(call):
    with pytest.raises(Refusal) as raised:
        await call
    return raised.value


async def test_installed_means_in_the_switch_and_in_the_store(harness):
    await harness.start()
    outcome = await harness.zeek.request("a", bypass(lifetime=600, policy="p", path="/data/x"))
    assert (outcome.status, outcome.shunt.domain, outcome.shunt.path) == (
        "installed",
        "campus",
        "/data/x",
    )
    assert (len(harness.shunt_flows()), harness.timeouts()) == (4, {600})
    with closing(sqlite3.connect(harness.folder / "spillway.db")) as db:
        assert db.execute("SELECT client, id, ended_at FROM shunts").fetchall() == [
            ("zeek", "a", None)
        ]

    outcome = await harness.zeek.revoke("a", reason="done")
    assert (outcome.status, outcome.reason, outcome.confirmed) == (
        "ended",
        "revoked by zeek: done",
        True,
    )
    assert harness.shunt_flows() == []


async def test_a_retry_changes_nothing_and_an_id_names_one_shunt(harness):
    await harness.start()
    first, second = await asyncio.gather(
        *(harness.zeek.request("a", bypass(lifetime=60)) for _ in "12")
    )
    assert first == second == await harness.zeek.request("a", bypass(lifetime=600))
    assert (await refusal_of(harness.zeek.request("a", bypass(flow(1))))).code == "conflict"
    assert harness.timeouts() == {60}


async def test_an_ended_id_stays_ended_even_if_its_revoke_comes_first(harness):
    await harness.start()
    await harness.zeek.revoke("late")
    await harness.stop()
    await harness.start()
    assert (await refusal_of(harness.zeek.request("late", bypass()))).code == "ended"
    assert harness.shunt_flows() == []
    assert (await harness.other.request("late", bypass())).status == "installed"


async def test_one_clients_revoke_leaves_anothers_shunt(harness):
    await harness.start()
    await harness.zeek.request("a", bypass(lifetime=900))
    await harness.other.request("a", bypass(lifetime=60))
    assert (await refusal_of(harness.other.revoke("a", client="zeek"))).code == "forbidden"
    await harness.admin.revoke("a", client="zeek")
    assert len(harness.shunt_flows()) == 4
    assert max(harness.timeouts()) <= 60
    await harness.other.revoke("a")
    assert harness.shunt_flows() == []


async def test_the_deadline_and_idleness_each_end_a_shunt(harness):
    await harness.start()
    await harness.zeek.request("brief", bypass(flow(1), lifetime=0.5))
    await harness.zeek.request("idle", bypass(flow(2), idle_timeout=1))
    assert (await harness.ended("zeek", "brief")).reason == "reached its deadline"
    assert (await harness.ended("zeek", "idle")).reason == "idle for 1s"
    await eventually(lambda: harness.shunt_flows() == [])


async def test_a_renewal_moves_the_deadline_but_not_past_the_longest_lifetime(harness):
    await harness.start(with_keys(sites.TOML, "clients.zeek", 'max_lifetime = "1h"'))
    first = await harness.zeek.request("a", bypass(lifetime=60))
    renewed = await harness.zeek.renew("a", 1800)
    assert renewed.shunt.deadline >= first.shunt.deadline + 1740
    assert harness.timeouts() == {1800}
    assert "at most 1h from install" in (await refusal_of(harness.zeek.renew("a", 3600))).reason
    assert harness.timeouts() == {1800}
    await harness.zeek.renew("a", 0.3)
    assert (await harness.ended("zeek", "a")).reason == "reached its deadline"


async def test_a_permanent_block_stays_permanent(harness):
    await harness.start()
    await harness.admin.request("a", block(permanent=True))
    assert (await refusal_of(harness.admin.renew("a", 1))).code == "conflict"
    assert (await refusal_of(harness.admin.request("a", block(lifetime=1)))).code == "conflict"
    assert harness.timeouts() == {0}


@pytest.mark.parametrize(
    ("request_", "timeout"),
    [
        (bypass(lifetime=30 * 86400), 65535),
        (block(lifetime=30 * 86400), 0),
        (block(permanent=True), 0),
    ],
)
async def test_lifetimes_beyond_16_bits(harness, request_, timeout):
    await harness.start()
    await harness.admin.request("a", request_)
    assert harness.timeouts() == {timeout}


async def test_a_full_table_refuses_a_bypass_and_still_takes_a_block(harness):
    # The default paths and the marker take 409 entries. That leaves 4 for a bypass, 6 for blocks.
    await harness.start(
        with_keys(sites.TOML, "switches.border", "max_entries = 419\nblock_reserve = 0.015")
    )
    await harness.admin.request("a", bypass())
    before = harness.flows()
    assert (await refusal_of(harness.admin.request("b", bypass(flow(2))))).code == "table_full"
    assert harness.flows() == before
    assert (await harness.admin.request("c", block())).status == "installed"


@pytest.mark.usefixtures("no_samples")
async def test_a_switchs_error_reaches_the_caller_and_no_half_stays_behind(harness):
    await harness.start()
    before = harness.flows()
    limit = f"--id=@t create Flow_Table flow_limit={len(before) + 4} overflow_policy=refuse"
    run("ovs-vsctl", "--", *limit.split(), "--", "set", "bridge", "border", "flow_tables:0=@t")
    refusal = await refusal_of(harness.zeek.request("a", bypass()))
    assert (refusal.code, "OFPFMFC_TABLE_FULL" in refusal.reason) == ("table_full", True)
    assert harness.flows() == before
    assert await harness.admin.shunts() == []
    assert (await harness.zeek.request("a", bypass(flow(proto="udp")))).status == "installed"


@pytest.mark.usefixtures("no_samples")
async def test_shunts_that_share_a_barrier_each_meet_their_own_fate(harness, monkeypatch):
    await harness.start()
    limit = (
        f"--id=@t create Flow_Table flow_limit={len(harness.flows()) + 14} overflow_policy=refuse"
    )
    run("ovs-vsctl", "--", *limit.split(), "--", "set", "bridge", "border", "flow_tables:0=@t")
    connection, sizes = harness.switches["border"].connection, []
    change = connection.change
    monkeypatch.setattr(connection, "change", lambda some: sizes.append(len(some)) or change(some))
    requests = (
        harness.controller.shunts.request(Key("zeek", str(n)), bypass(flow(40000 + n)))
        for n in range(5)
    )
    fates = await asyncio.gather(*requests, return_exceptions=True)
    # The controller sends ten guards and twenty entries, and then deletes the guards.
    assert sizes[:2] == [30, 10]
    assert [fate.status for fate in fates[:3]] == ["installed"] * 3
    assert [fate.code for fate in fates[3:]] == ["table_full"] * 2
    assert len(harness.shunt_flows()) == 12


async def test_a_shunt_that_cannot_be_stored_is_not_left_in_the_switch(harness):
    await harness.start()
    with closing(sqlite3.connect(harness.folder / "spillway.db")) as rival:
        rival.execute("BEGIN IMMEDIATE")
        assert (await refusal_of(harness.zeek.request("a", bypass()))).code == "unavailable"
    assert harness.shunt_flows() == []


async def test_an_unforeseen_error_leaves_no_shunt_and_moves_no_deadline(harness, monkeypatch):
    await harness.start()
    await harness.zeek.request("a", bypass(lifetime=600))
    monkeypatch.setattr(SqliteStore, "grant", lambda *_: 1 / 0)
    shunts = harness.controller.shunts
    with pytest.raises(ZeroDivisionError):
        await shunts.request(Key("zeek", "b"), bypass(flow(40001)))
    with pytest.raises(ZeroDivisionError):
        await shunts.renew(Key("zeek", "a"), 7200)
    monkeypatch.undo()
    await eventually(lambda: len(harness.shunt_flows()) == 4 and max(harness.timeouts()) <= 600)


async def test_a_revoke_that_cannot_be_stored_takes_effect_and_says_so(harness):
    await harness.start()
    await harness.zeek.request("a", bypass())
    with closing(sqlite3.connect(harness.folder / "spillway.db")) as rival:
        rival.execute("BEGIN IMMEDIATE")
        assert not (await harness.zeek.revoke("a")).confirmed
    assert harness.shunt_flows() == []
    await harness.stop()
    await harness.start()
    assert await harness.admin.shunts() == []


async def test_bypasses_cannot_use_up_the_rate_for_blocks(harness):
    await harness.start(with_keys(sites.TOML, "clients.other", "rate = 0.001\nburst = 1"))
    await harness.other.request("a", bypass())
    assert (await refusal_of(harness.other.request("b", bypass(flow(2))))).code == "rate_limited"
    assert (await harness.other.request("c", block())).status == "installed"


async def test_requests_are_rate_limited_and_revokes_are_not(harness):
    await harness.start(with_keys(sites.TOML, "clients.zeek", "rate = 0.001\nburst = 2"))
    for port in (1, 2):
        await harness.zeek.request(f"s{port}", bypass(flow(port)))
    assert (await refusal_of(harness.zeek.request("s3", bypass()))).code == "rate_limited"
    assert (await harness.zeek.request("s1", bypass(flow(1)))).status == "installed"
    for port in (1, 2):
        assert (await harness.zeek.revoke(f"s{port}")).confirmed


async def test_several_switches_and_domains(harness):
    third = (
        sites.SECOND_DOMAIN.replace("annex", "far")
        .replace("border", "edge")
        .replace("203.0.113", "10.9.0")
    )
    edge = '[switches.edge]\ndpid = "02"\ntcp_flags = false\nallow_syn = true\n'
    await harness.start(sites.TOML + sites.SECOND_DOMAIN + third + edge)
    for name, host in {"campus": "192.0.2.10", "annex": "203.0.113.5", "far": "10.9.0.5"}.items():
        assert (await harness.zeek.request(name, bypass(flow(orig_h=host)))).shunt.domain == name
    assert len(harness.shunt_flows("border")) == 8
    assert len(harness.shunt_flows("edge")) == 2
    assert not any("tcp_flags" in entry for entry in harness.flows("edge"))


async def test_a_long_list_comes_in_pages(harness):
    await harness.start(
        with_keys(sites.TOML, "switches.border", "max_entries = 9000").replace(
            "[clients.zeek]", "[clients.zeek]\nburst = 2000"
        )
    )
    ids = [f"s{port}" for port in range(1, 1051)]
    await asyncio.gather(
        *(harness.zeek.request(i, bypass(flow(int(i[1:]), proto="udp"))) for i in ids)
    )
    assert [shunt.id for shunt in await harness.viewer.shunts()] == sorted(ids)
    assert await harness.other.shunts() == []


@pytest.mark.parametrize(
    ("setting", "in_status", "in_revoke"),
    [
        ("survives_return = false", "do not survive", "do not survive"),
        ("survives_return = true", None, ""),
        ("", "has no agent", ""),
    ],
)
async def test_a_firewall_that_stalls_connections_is_named_in_status_and_in_each_revoke(
    harness, setting, in_status, in_revoke
):
    await harness.start(with_keys(sites.TOML, "domains.campus", setting))
    warning = (await harness.viewer.status()).domains[0].return_warning
    assert in_status in warning if in_status else warning is None
    await harness.zeek.request("a", bypass())
    for outcome in (await harness.zeek.revoke("a"), await harness.zeek.revoke("a")):
        assert in_revoke in outcome.warning if in_revoke else outcome.warning == ""
        assert outcome.revoked_by == "zeek"
    await harness.admin.request("b", block())
    assert (await harness.admin.revoke("b")).warning == ""


async def test_only_a_firewalls_token_learns_of_bypasses(harness):
    await harness.start()
    with pytest.raises(Refusal, match='role = "firewall"'):
        async with harness.zeek.firewall_stream():
            pass
