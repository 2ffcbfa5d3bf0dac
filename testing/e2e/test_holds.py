"""Holds, lasting revokes and observe-only domains, on a real switch."""

import asyncio
import json
import os
import sqlite3
import sys
from contextlib import closing
from time import monotonic

import pytest

from spillway.api.holds import HoldRequest
from spillway.api.messages import Refusal
from spillway.api.queries import AuditQuery, HistoryQuery
from spillway.shunts import domain, hold_service
from spillway.shunts import holds as register
from support import sites
from support.cables import conversation
from support.commands import ADMIN, spillway
from support.rig import eventually
from support.sites import block, bypass, flow, whitelist

pytestmark = pytest.mark.lab

OBSERVING = sites.with_keys(sites.TOML, "domains.campus", "observe_only = true")


def hold(target="all", duration=3600.0, reason="incident"):
    return HoldRequest(target=target, duration=duration, reason=reason)


async def refusal_of(call):
    with pytest.raises(Refusal) as caught:
        await call
    return caught.value


async def live_ids(rig):
    return {shunt.id for shunt in await rig.admin.shunts()}


async def events(rig, **filters):
    found = [(e.actor, e.event) async for e in rig.admin.audit(AuditQuery(**filters))]
    return found[::-1]


async def restart(rig, toml=sites.TOML):
    await rig.stop()
    await rig.start(toml)


@pytest.mark.parametrize(
    ("target", "held"),
    [("all", "abc"), ("192.0.2.0/25", "ac"), ("198.51.100.99", "c"), ("genomics", "ab")],
)
async def test_a_hold_ends_and_refuses_what_it_covers_and_no_block(rig, target, held):
    await rig.start()
    asked = {
        "a": bypass(policy="genomics"),
        "b": whitelist(flow(orig_h="192.0.2.200"), policy="genomics"),
        "c": bypass(flow(resp_h="198.51.100.99"), policy="physics"),
        "d": block(flow(1, 2, resp_h="198.51.100.99"), policy="genomics"),
    }
    for name, request in asked.items():
        await rig.admin.request(name, request)
    assert (await rig.viewer.preview_hold(target)).shunts == len(held)
    before = len(rig.shunt_flows())

    assert (await rig.admin.hold("h", hold(target))).confirmed
    assert len(rig.shunt_flows()) == before - 4 * len(held)
    assert await live_ids(rig) == set(asked) - set(held)
    for name, request in asked.items():
        if name in held:
            assert (await rig.admin.get(name)).reason.startswith("held by admin (hold h, ")
            refusal = await refusal_of(rig.admin.request(f"{name}2", request))
            assert (refusal.code, refusal.reason[-10:]) == ("held", ": incident")
        else:
            await rig.admin.request(f"{name}2", request)

    await rig.admin.release_hold("h")
    await rig.admin.request(f"{held[0]}2", asked[held[0]])


async def test_a_large_hold_skips_last_readings_and_marks_those_counts(rig, monkeypatch):
    monkeypatch.setattr(domain, "BATCH", 15)
    monkeypatch.setattr(domain, "MOST_READ", 30)
    monkeypatch.setattr(hold_service, "_ANSWER_WAIT", 0)
    monkeypatch.setattr("spillway.backends.openflow.enforcer._COUNTER_LAG", 0)
    await rig.start()
    await asyncio.gather(*(rig.zeek.request(f"s{n}", bypass(flow(n + 1))) for n in range(100)))
    assert "and 80 more" in await spillway("hold all")
    assert rig.shunt_flows() == []
    past = [s.bytes_complete async for s in rig.admin.history(HistoryQuery(state="ended"))]
    assert (past.count(True), past.count(False)) == (30, 70)


async def test_a_hold_outlasts_a_restart_and_then_expires(rig):
    await rig.start()
    placed = await rig.admin.hold("h", hold())
    await restart(rig)
    assert (await rig.zeek.status()).holds == (await rig.zeek.holds()).holds == [placed]
    assert (await refusal_of(rig.zeek.request("a", bypass()))).code == "held"
    assert (await refusal_of(rig.admin.hold("h", hold("physics")))).code == "conflict"

    await rig.admin.hold("h", hold(duration=0.2))
    await eventually(lambda: not rig.controller.status().holds)
    await rig.zeek.request("a", bypass())
    trail = [event for event in await events(rig) if event[1] != "refused"]
    assert trail[:3] == [("admin", "held"), ("admin", "held"), (None, "expired")]
    await restart(rig)
    assert (await rig.admin.holds()).holds == []


async def test_a_hold_that_was_cut_short_by_a_crash_is_finished_at_start(rig):
    await rig.start()
    await rig.zeek.request("a", bypass())
    rig.controller.shunts.holds.place("h", hold(), "admin", None)
    assert (await refusal_of(rig.zeek.renew("a", 60))).code == "held"
    await restart(rig)
    assert (await rig.zeek.get("a")).reason.startswith("held by admin")
    assert rig.shunt_flows() == []


async def test_a_hold_waits_for_an_install_in_flight_and_undoes_it(rig, monkeypatch):
    await rig.start()
    enforcer, sent, go_on = rig.campus.shunts.enforcer, asyncio.Event(), asyncio.Event()
    install = enforcer.install

    async def slow_install(*arguments):
        await install(*arguments)
        sent.set()
        await go_on.wait()

    monkeypatch.setattr(enforcer, "install", slow_install)
    monkeypatch.setattr(hold_service, "_ANSWER_WAIT", 0.1)
    asking = asyncio.create_task(refusal_of(rig.zeek.request("a", bypass())))
    await eventually(sent.is_set)
    assert not (await rig.admin.hold("h", hold())).confirmed
    go_on.set()
    await eventually(lambda: rig.controller.status().holds[0].confirmed)
    assert rig.shunt_flows() == []
    assert (await asking).code == "held"


async def test_a_shunt_that_has_passed_to_another_policy_is_held_by_that(rig):
    await rig.start()
    for name, port in (("a", 1), ("b", 2)):
        await rig.zeek.request(name, bypass(flow(port), policy="day"))
    await rig.zeek.request("a", bypass(flow(1), policy="night"))
    await rig.admin.hold("h", hold("night"))
    assert await live_ids(rig) == {"b"}
    await refusal_of(rig.zeek.request("b", bypass(flow(2), policy="night")))
    assert rig.shunt_flows() == []


async def test_only_operators_hold_and_only_in_their_domains(rig):
    annex = sites.with_keys(sites.TOML, "clients.other", 'role = "operator"\ndomains = ["annex"]')
    await rig.start(annex + sites.SECOND_DOMAIN)
    await rig.zeek.request("campus", bypass())
    await rig.zeek.request("annex", bypass(flow(orig_h="203.0.113.5")))
    assert (await rig.other.preview_hold("all")).shunts == 1
    assert (await rig.other.hold("theirs", hold())).domains == ["annex"]
    assert await live_ids(rig) == {"campus"}
    await rig.zeek.request("more", bypass(flow(1)))

    await rig.admin.hold("h", hold())
    for call in (
        *(c.hold("x", hold()) for c in (rig.zeek, rig.viewer)),
        *(c.release_hold("h") for c in (rig.zeek, rig.viewer, rig.other)),
        rig.zeek.preview_hold("all"),
    ):
        assert (await refusal_of(call)).code == "forbidden"
    assert (await refusal_of(rig.other.hold("h", hold(duration=1.0)))).code == "conflict"
    await rig.other.release_hold("theirs")


async def test_holds_are_bounded_but_everything_can_always_be_held(rig, monkeypatch):
    monkeypatch.setattr(register, "MAX_HOLDS", 1)
    await rig.start()
    await rig.admin.hold("a", hold("physics"))
    assert "release one" in (await refusal_of(rig.admin.hold("b", hold("genomics")))).reason
    await rig.admin.hold("c", hold("all"))
    assert (await refusal_of(rig.admin.hold("d", hold("all")))).code == "conflict"


async def test_a_hold_works_while_the_store_fails_and_a_release_does_not(rig):
    await rig.start()
    await rig.zeek.request("a", bypass())
    with closing(sqlite3.connect(rig.folder / "spillway.db")) as rival:
        rival.execute("BEGIN IMMEDIATE")
        assert not (await rig.admin.hold("h", hold())).confirmed
        await eventually(lambda: not rig.shunt_flows())
        assert (await refusal_of(rig.admin.release_hold("h"))).code == "unavailable"
    await restart(rig)
    assert [each.id for each in (await rig.admin.holds()).holds] == ["h"]
    assert await events(rig, event="held") == [("admin", "held")]


async def test_the_command(rig):
    await rig.start()
    await rig.zeek.request("a", bypass(policy="genomics", path="/data/\x1b[2J"))
    shown = await spillway("hold 192.0.2.0/24 --dry-run")
    assert "/data/\\x1b[2J" in shown
    assert "This ends 1 shunt: 0 b/s will return to the firewall" in shown
    assert "live ones have: genomics" in await spillway("hold genomic --dry-run")
    assert "host bits" in await spillway("hold 192.0.2.1/24", status=2)
    assert "No holds" in await spillway("hold list")

    made = json.loads(await spillway("hold --json all --for 4h --reason 'ticket 7'"))
    assert made["preview"]["shunts"] == 1
    assert made["hold"]["until"] - made["hold"]["since"] == pytest.approx(4 * 3600)
    assert rig.shunt_flows() == []
    await spillway("hold genomics --id g")
    assert "ticket 7" in await spillway("status")
    assert "no hold of 10.0.0.0/8" in await spillway("hold release 10.0.0.0/8", status=1)
    assert "Still in force" in await spillway("hold release all")
    assert "Released g: genomics" in await spillway("hold release g")
    assert "no hold g" in await spillway("hold release g", status=1)
    assert "Holding lsit until" in await spillway("hold policy:lsit --id typo")
    assert "Released typo: lsit" in await spillway("hold release lsit")


@pytest.mark.parametrize(("answer", "status"), [(b"n\n", 1), (b"y\n", 0)])
async def test_a_terminal_is_asked_first(rig, answer, status):
    await rig.start()
    keyboard, terminal = os.openpty()
    os.write(keyboard, answer)
    command = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "spillway", "hold", "all"),
        stdin=terminal,
        env=os.environ | {"SPILLWAY_TOKEN": ADMIN},
    )
    assert await asyncio.wait_for(command.wait(), 60) == status
    os.close(keyboard)
    os.close(terminal)
    assert len((await rig.admin.holds()).holds) == 1 - status


async def test_an_operators_revoke_stands_until_it_is_released(rig):
    await rig.start(sites.EARLY)
    labels = {"policy": "genomics", "user": "alice", "path": "/data/a"}
    await rig.zeek.request("early", bypass(flow(None), **labels))
    await rig.admin.revoke("early", client="zeek", reason="wrong directory")
    await restart(rig, sites.EARLY)
    for client, request in (
        (rig.zeek, bypass(flow(None), **labels)),
        (rig.zeek, whitelist(flow(), policy="another")),
        (rig.zeek, bypass(flow(40001, 50001), **labels | {"path": "/data/b"})),
        (rig.other, bypass(flow(50000, 40000, "198.51.100.20", "192.0.2.10"))),
    ):
        refusal = await refusal_of(client.request("again", request))
        assert refusal.code == "held"
        assert refusal.reason.startswith("admin revoked zeek/early")
    await rig.zeek.request("bob", bypass(flow(1, 2), **labels | {"user": "bob"}))
    await rig.zeek.request("elsewhere", bypass(flow(resp_h="198.51.100.21"), **labels))
    await rig.other.request("block", block(flow()))
    await rig.admin.request("mine", bypass(flow(), **labels))

    assert (await rig.zeek.holds()).revokes == []
    [revoke] = (await rig.viewer.holds()).revokes
    assert "wrong directory" in await spillway("hold list")
    await spillway(f"hold release {revoke.id}")
    await rig.zeek.request("again", bypass(flow(None), **labels))


async def test_a_clients_own_revoke_does_not_stand_and_a_lifted_block_does(rig):
    await rig.start()
    await rig.other.request("a", block())
    await rig.other.revoke("a")
    await rig.other.request("b", block())
    await rig.admin.revoke("b", client="other")
    assert (await refusal_of(rig.other.request("c", block()))).code == "held"
    await rig.other.request("d", block("198.51.100.67"))


async def test_observe_only_ends_bypasses_keeps_blocks_and_installs_nothing(rig):
    await rig.start()
    await rig.other.request("old-block", block())
    blocking = rig.shunt_flows()
    await rig.other.request("old", bypass())
    await restart(rig, OBSERVING)
    assert "observe-only" in (await rig.other.get("old")).reason

    for name, request in (("a", bypass(policy="genomics")), ("b", block("198.51.100.67"))):
        assert (await refusal_of(rig.other.request(name, request))).code == "observed"
    assert (await refusal_of(rig.other.request("c", whitelist()))).code == "forbidden"
    assert [f.split()[0] for f in rig.shunt_flows()] == [f.split()[0] for f in blocking]
    past = {s.id: s.observed async for s in rig.admin.history(HistoryQuery())}
    assert past == {"b": True, "a": True, "old": False, "old-block": False}
    assert await events(rig, id="a") == [("other", "observed")]
    assert "OBSERVE-ONLY: no shunt is installed in campus" in await spillway("status")
    table = await spillway("shunts history")
    assert "would bypass" in table
    assert "observed: 2, never installed" in table


async def test_a_hold_suspends_standing_bypasses_until_it_ends(rig):
    toml = sites.with_standing(ports=["5201"])
    await rig.start(toml)
    whole = rig.flows()
    for target, covered in (
        ("all", True),
        ("192.0.2.8/29", True),
        ("198.51.100.0/24", True),
        ("192.0.2.0/23", True),
        ("192.0.2.128/25", False),
        ("2001:db8::/32", False),
        ("genomics", False),
    ):
        assert (await rig.admin.preview_hold(target)).standing == ["campus/perfsonar"] * covered
        assert (await rig.admin.hold("h", hold(target))).confirmed
        assert any("=5201" in each for each in rig.flows()) != covered, target
        await rig.admin.release_hold("h")
        await eventually(lambda: rig.flows() == whole)

    assert "suspends campus/perfsonar" in await spillway("hold all --id h")
    await restart(rig, toml)
    assert not any("=5201" in each for each in rig.flows())
    await rig.admin.hold("h", hold(duration=0.1))
    await eventually(lambda: rig.flows() == whole)

    await restart(rig, sites.with_keys(toml, "domains.campus", "observe_only = true"))
    assert not any("=5201" in each for each in rig.flows())
    assert "observe-only" in (await rig.admin.status()).domains[0].standing_bypasses[0].suspended


async def test_a_shunts_rate_is_that_of_its_packets_and_a_hold_shows_it(rig, cables):
    async def rates():
        return {shunt.id: shunt.rate for shunt in await rig.viewer.shunts()}

    await rig.start()
    out, back = conversation("192.0.2.10")
    match = flow(out.src_port, out.dst_port)
    # Two shunts with the same entries carry the traffic once.
    await rig.zeek.request("a", bypass(match, policy="genomics"))
    await rig.other.request("twin", bypass(match))
    await rig.zeek.request("quiet", bypass(flow(1, 2)))
    assert (await rates())["a"] is None

    began = monotonic()
    while (await rates())["a"] is None or monotonic() - began < 4.5:
        # The clock paces the frames, so a late turn makes up for what it has missed.
        while len(cables.sent) < 200 * (monotonic() - began):
            cables.send(out, 1000)
            cables.send(back, 250)
        await asyncio.sleep(0.01)
    found, preview = await rates(), await rig.viewer.preview_hold("all")
    assert (found["a"], found["quiet"]) == (pytest.approx(1e6, rel=0.45), 0)
    assert preview.rate == preview.sensor_rate == pytest.approx(1e6, rel=0.45)
    assert preview.busiest[-1].id == "quiet"
    assert (await rig.viewer.preview_hold("genomics")).rate == 0
    rig.point_switch_at(9)
    await rig.until_state("disconnected")
    assert set((await rates()).values()) == {None}
    assert not (await rig.admin.hold("h", hold())).confirmed
    rig.point_switch_at(6653)
    await eventually(lambda: rig.controller.status().holds[0].confirmed)
    assert rig.shunt_flows() == []


async def test_a_reload_keeps_holds_and_turns_observe_only_on_and_off(rig):
    toml = sites.with_standing(ports=["5201"])
    await rig.start(toml)
    whole = rig.flows()
    await rig.admin.hold("h", hold())
    assert await rig.reload(toml)
    assert (await refusal_of(rig.zeek.request("a", bypass()))).code == "held"
    assert not any("=5201" in each for each in rig.flows())
    await rig.admin.release_hold("h")
    await eventually(lambda: rig.flows() == whole)

    await rig.zeek.request("a", bypass())
    assert await rig.reload(sites.with_keys(toml, "domains.campus", "observe_only = true"))
    assert "observe-only" in (await rig.zeek.get("a")).reason
    await eventually(lambda: not any("=5201" in each or "=40000" in each for each in rig.flows()))
    assert await rig.reload(toml)
    await eventually(lambda: rig.flows() == whole)
    assert await events(rig, event="reloaded") == [(None, "reloaded")] * 3
