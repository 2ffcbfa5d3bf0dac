"""Only the border switch itself confirms, and only to the one controller that it belongs to."""

import asyncio
import sqlite3
import sys
from contextlib import asynccontextmanager, closing

import pytest

from spillway.api.client import Client, Unreachable
from spillway.api.holds import HoldRequest
from spillway.api.messages import Refusal
from spillway_lab.processes import Daemon, run
from support import sites
from support.commands import spillway
from support.harness import SETTINGS
from support.proxy import ADD, NOT_PERMITTED, flow_mod, reconnect
from support.sites import block, bypass, flow, with_standing
from support.waiting import eventually

pytestmark = pytest.mark.lab

ALL = HoldRequest(target="all", duration=600)


async def hold_is_confirmed(harness):
    return (await harness.admin.holds()).holds[0].confirmed


def border(harness):
    return harness.controller.status().switches[0]


async def test_a_revoke_is_not_confirmed_while_the_switch_refuses_its_deletes(harness, proxy):
    await harness.start()
    await reconnect(harness)
    await harness.zeek.request("a", bypass())
    proxy.refuse(NOT_PERMITTED, lambda mod: mod.command != ADD)
    assert not (await harness.zeek.revoke("a")).confirmed
    assert not (await harness.zeek.revoke("a")).confirmed
    await harness.until_state("degraded")
    assert not (await harness.zeek.get("a")).confirmed
    proxy.refuse(NOT_PERMITTED, lambda _: False)
    await harness.until_state("ready")
    assert (await harness.zeek.get("a")).confirmed
    assert not harness.shunt_flows()


async def test_the_revoke_of_an_unknown_id_waits_for_the_switch_too(harness):
    """A controller that dies between the switch's answer and the store's forgets the shunt."""
    await harness.start()
    await harness.zeek.request("a", bypass())
    harness.point_switch_at(1)
    await harness.stop()
    with closing(sqlite3.connect(harness.folder / "spillway.db")) as store, store:
        store.execute("DELETE FROM shunts")
    await harness.start(state=None)
    assert harness.shunt_flows()
    assert not (await harness.zeek.revoke("a")).confirmed
    assert not (await harness.zeek.get("a")).confirmed
    harness.point_switch_at(6653)
    await harness.until_state("ready")
    assert (await harness.zeek.revoke("a")).confirmed
    assert not harness.shunt_flows()


@pytest.mark.parametrize("standing", [False, True], ids=["shunt", "standing bypass"])
async def test_nor_is_a_hold_even_after_a_restart(harness, proxy, standing):
    toml = with_standing() if standing else sites.TOML
    await harness.start(toml)
    await reconnect(harness)
    if not standing:
        await harness.zeek.request("a", bypass())
    proxy.refuse(NOT_PERMITTED, lambda mod: mod.command != ADD and mod.priority != 1)
    assert not (await harness.admin.hold("h", ALL)).confirmed
    await harness.stop()
    await harness.start(toml, state="degraded")
    assert not await hold_is_confirmed(harness)
    proxy.refuse(NOT_PERMITTED, lambda _: False)
    await eventually(lambda: hold_is_confirmed(harness))
    assert not any("tp_src=40000" in entry or "tp_dst=520" in entry for entry in harness.flows())


async def test_a_hold_is_not_confirmed_once_the_switch_is_seen_to_ignore_deletes(harness, proxy):
    await harness.start()
    await reconnect(harness)
    await harness.zeek.request("a", bypass())
    proxy.to_switch = lambda m: b"" if (mod := flow_mod(m)) and mod.command != ADD else m
    await harness.admin.hold("h", ALL)
    await harness.until_state("degraded")
    assert "told to delete" in border(harness).problem
    assert not await hold_is_confirmed(harness)


async def test_a_bypass_is_not_installed_while_its_guard_cannot_be_deleted(harness, proxy):
    await harness.start()
    await reconnect(harness)
    proxy.refuse(NOT_PERMITTED, lambda mod: mod.command != ADD)
    with pytest.raises(Refusal, match="refused"):
        await harness.zeek.request("a", bypass())


async def let_a_spare_take_the_session(harness, restart):
    harness.point_switch_at(1)
    await harness.until_state("disconnected")
    if restart:
        await harness.stop()
    harness.bridges.append("spare")
    await asyncio.to_thread(harness.ovs.add_bridge, "spare", 1, {}, "127.0.0.1:6653")
    if restart:
        await harness.start(state=None)
    await eventually(lambda: any("priority=1000" in entry for entry in harness.flows("spare")))
    await eventually(lambda: border(harness).state != "reconciling")


@pytest.mark.parametrize("restart", [False, True], ids=["session drops", "controller restarts"])
async def test_a_spare_with_the_borders_id_confirms_nothing_and_gives_way(harness, cables, restart):
    await harness.start()
    await harness.zeek.request("a", bypass())
    await let_a_spare_take_the_session(harness, restart)
    assert not (await harness.admin.hold("h", ALL)).confirmed
    assert harness.shunt_flows()
    with pytest.raises(Refusal, match="spillway adopt border"):
        await harness.admin.request("stop", block())

    harness.point_switch_at(6653)
    await eventually(lambda: hold_is_confirmed(harness))
    assert not harness.shunt_flows()
    await eventually(lambda: "with its datapath id" in (border(harness).problem or ""))
    assert (await harness.admin.request("stop", block())).status == "installed"


async def test_a_replacement_forwards_and_blocks_at_once_and_bypasses_once_adopted(harness, cables):
    await harness.start()
    await harness.zeek.request("a", bypass())
    await harness.admin.request("stop", block(permanent=True))
    await let_a_spare_take_the_session(harness, restart=False)
    assert border(harness).state == "disputed"
    await eventually(lambda: len(harness.shunt_flows("spare")) >= 6)
    assert [e.endswith("actions=drop") for e in harness.shunt_flows("spare")] == [True] * 6
    assert "operator" in await spillway("adopt border", sites.token_of("zeek"), status=1)
    assert "ready" in await spillway("adopt border")
    assert len(harness.shunt_flows("spare")) == 10
    assert "adopted" in await spillway("audit")
    await harness.stop()
    await harness.start()
    assert (await harness.zeek.request("b", bypass(flow(1)))).status == "installed"


@pytest.mark.parametrize("late", [False, True], ids=["before it returns", "afterwards"])
async def test_a_switch_whose_ports_go_and_come_back_is_not_taken_for_a_spare(
    harness, cables, late
):
    def add_ports():
        for name, number in harness.ports.items():
            step = f"add-port border {name} -- set interface {name} ofport_request={number}"
            run("ovs-vsctl", *step.split())

    await harness.start()
    run("ovs-vsctl", *" -- ".join(f"del-port border {name}" for name in harness.ports).split())
    run("ovs-vsctl", "set", "bridge", "border", "other-config:hwaddr=02:00:00:00:00:01")
    await eventually(
        lambda: "02:00:00:00:00:01" in (harness.folder / "spillway.db.identity").read_text()
    )
    harness.point_switch_at(1)
    await harness.until_state("disconnected")
    if late:
        run("ovs-vsctl", "set", "bridge", "border", "other-config:hwaddr=02:00:00:00:00:02")
        harness.point_switch_at(6653)
        await harness.until_state("disputed")
    add_ports()
    harness.point_switch_at(6653)
    await harness.until_state("ready")


async def test_a_controller_that_cannot_save_its_id_does_not_lock_itself_out(harness):
    (harness.folder / "spillway.db.identity.new").mkdir()
    await harness.start(state="degraded")
    assert "cannot write" in border(harness).problem
    await harness.stop()
    (harness.folder / "spillway.db.identity.new").rmdir()
    await harness.start()
    assert len(harness.flows()) == len(harness.packet_flows()) + 1


@asynccontextmanager
async def second_controller(harness):
    folder = harness.folder / "second"
    folder.mkdir(exist_ok=True)
    listeners = 'listen = "127.0.0.1:6656"\n[api]\nlisten = "127.0.0.1:8656"\n'
    config = sites.write_site(folder, SETTINGS + listeners + sites.TOML)
    command = [sys.executable, "-m", "spillway", "controller", "-c", config]
    daemon = Daemon(folder / "controller.log", command)

    async def has_met_the_switch():
        try:
            return (await client.status()).switches[0].state not in ("disconnected", "reconciling")
        except Unreachable:
            return False

    try:
        async with Client("http://127.0.0.1:8656", sites.token_of("admin")) as client:
            run("ovs-vsctl", "set-controller", "border", "tcp:127.0.0.1:6653", "tcp:127.0.0.1:6656")
            await eventually(has_met_the_switch, timeout=60)
            yield client
    finally:
        daemon.stop()


async def test_a_second_controller_changes_nothing_and_both_say_so(harness):
    await harness.start()
    await harness.admin.request("stop", block(permanent=True))
    before = harness.shunt_flows()
    await harness.stop()
    async with second_controller(harness) as second:
        assert harness.shunt_flows() == before
        assert "another controller" in (await second.status()).switches[0].problem
        with pytest.raises(Refusal, match="another controller"):
            await second.request("a", bypass())
        await harness.start(state="degraded")
        assert "another controller" in border(harness).problem
        assert (await harness.zeek.request("a", bypass())).status == "installed"

        # A switch that has lost its table is still the first one's.
        await harness.stop()
        harness.ovs.ofctl("del-flows", "border")
        await eventually(harness.flows)
        assert (await second.status()).switches[0].state == "disputed"
        assert len(harness.flows()) == 1


async def test_a_controller_that_adopts_a_switch_takes_it_from_the_other(harness):
    await harness.start()
    await harness.admin.request("stop", block(permanent=True))
    async with second_controller(harness) as second:
        assert (await second.adopt("border")).state != "disputed"
        await harness.until_state("disputed")
        await eventually(lambda: not harness.shunt_flows())
        assert "border is disputed, and may not hold" in await spillway("shunts list")
        assert (await second.request("a", bypass())).status == "installed"
