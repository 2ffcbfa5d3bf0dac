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
from support.proxy import ADD, NOT_PERMITTED, flow_mod, reconnect
from support.rig import SETTINGS, eventually
from support.sites import block, bypass, flow, with_standing

pytestmark = pytest.mark.lab

ALL = HoldRequest(target="all", duration=600)


async def hold_is_confirmed(rig):
    return (await rig.admin.holds()).holds[0].confirmed


def border(rig):
    return rig.controller.status().switches[0]


async def test_a_revoke_is_not_confirmed_while_the_switch_refuses_its_deletes(rig, proxy):
    await rig.start()
    await reconnect(rig)
    await rig.zeek.request("a", bypass())
    proxy.refuse(NOT_PERMITTED, lambda mod: mod.command != ADD)
    assert not (await rig.zeek.revoke("a")).confirmed
    assert not (await rig.zeek.revoke("a")).confirmed
    await rig.until_state("degraded")
    assert not (await rig.zeek.get("a")).confirmed
    proxy.refuse(NOT_PERMITTED, lambda _: False)
    await rig.until_state("ready")
    assert (await rig.zeek.get("a")).confirmed
    assert not rig.shunt_flows()


async def test_the_revoke_of_an_unknown_id_waits_for_the_switch_too(rig):
    """A controller that dies between the switch's answer and the store's forgets the shunt."""
    await rig.start()
    await rig.zeek.request("a", bypass())
    rig.point_switch_at(1)
    await rig.stop()
    with closing(sqlite3.connect(rig.folder / "spillway.db")) as store, store:
        store.execute("DELETE FROM shunts")
    await rig.start(state=None)
    assert rig.shunt_flows()
    assert not (await rig.zeek.revoke("a")).confirmed
    assert not (await rig.zeek.get("a")).confirmed
    rig.point_switch_at(6653)
    await rig.until_state("ready")
    assert (await rig.zeek.revoke("a")).confirmed
    assert not rig.shunt_flows()


@pytest.mark.parametrize("standing", [False, True], ids=["shunt", "standing bypass"])
async def test_nor_is_a_hold_even_after_a_restart(rig, proxy, standing):
    toml = with_standing() if standing else sites.TOML
    await rig.start(toml)
    await reconnect(rig)
    if not standing:
        await rig.zeek.request("a", bypass())
    proxy.refuse(NOT_PERMITTED, lambda mod: mod.command != ADD and mod.priority != 1)
    assert not (await rig.admin.hold("h", ALL)).confirmed
    await rig.stop()
    await rig.start(toml, state="degraded")
    assert not await hold_is_confirmed(rig)
    proxy.refuse(NOT_PERMITTED, lambda _: False)
    await eventually(lambda: hold_is_confirmed(rig))
    assert not any("tp_src=40000" in entry or "tp_dst=520" in entry for entry in rig.flows())


async def test_a_hold_is_not_confirmed_once_the_switch_is_seen_to_ignore_deletes(rig, proxy):
    await rig.start()
    await reconnect(rig)
    await rig.zeek.request("a", bypass())
    proxy.to_switch = lambda m: b"" if (mod := flow_mod(m)) and mod.command != ADD else m
    await rig.admin.hold("h", ALL)
    await rig.until_state("degraded")
    assert "told to delete" in border(rig).problem
    assert not await hold_is_confirmed(rig)


async def test_a_bypass_is_not_installed_while_its_guard_cannot_be_deleted(rig, proxy):
    await rig.start()
    await reconnect(rig)
    proxy.refuse(NOT_PERMITTED, lambda mod: mod.command != ADD)
    with pytest.raises(Refusal, match="refused"):
        await rig.zeek.request("a", bypass())


async def let_a_spare_take_the_session(rig, restart):
    rig.point_switch_at(1)
    await rig.until_state("disconnected")
    if restart:
        await rig.stop()
    rig.bridges.append("spare")
    await asyncio.to_thread(rig.ovs.add_bridge, "spare", 1, {}, "127.0.0.1:6653")
    if restart:
        await rig.start(state=None)
    await eventually(lambda: any("priority=1000" in entry for entry in rig.flows("spare")))
    await eventually(lambda: border(rig).state != "reconciling")


@pytest.mark.parametrize("restart", [False, True], ids=["session drops", "controller restarts"])
async def test_a_spare_with_the_borders_id_confirms_nothing_and_gives_way(rig, cables, restart):
    await rig.start()
    await rig.zeek.request("a", bypass())
    await let_a_spare_take_the_session(rig, restart)
    assert not (await rig.admin.hold("h", ALL)).confirmed
    assert rig.shunt_flows()
    with pytest.raises(Refusal, match="spillway adopt border"):
        await rig.admin.request("stop", block())

    rig.point_switch_at(6653)
    await eventually(lambda: hold_is_confirmed(rig))
    assert not rig.shunt_flows()
    await eventually(lambda: "with its datapath id" in (border(rig).problem or ""))
    assert (await rig.admin.request("stop", block())).status == "installed"


async def test_a_replacement_forwards_and_blocks_at_once_and_bypasses_once_adopted(rig, cables):
    await rig.start()
    await rig.zeek.request("a", bypass())
    await rig.admin.request("stop", block(permanent=True))
    await let_a_spare_take_the_session(rig, restart=False)
    assert border(rig).state == "disputed"
    await eventually(lambda: len(rig.shunt_flows("spare")) >= 6)
    assert [e.endswith("actions=drop") for e in rig.shunt_flows("spare")] == [True] * 6
    assert "operator" in await spillway("adopt border", sites.token_of("zeek"), status=1)
    assert "ready" in await spillway("adopt border")
    assert len(rig.shunt_flows("spare")) == 10
    assert "adopted" in await spillway("audit")
    await rig.stop()
    await rig.start()
    assert (await rig.zeek.request("b", bypass(flow(1)))).status == "installed"


@pytest.mark.parametrize("late", [False, True], ids=["before it returns", "afterwards"])
async def test_a_switch_whose_ports_go_and_come_back_is_not_taken_for_a_spare(rig, cables, late):
    def add_ports():
        for name, number in rig.ports.items():
            step = f"add-port border {name} -- set interface {name} ofport_request={number}"
            run("ovs-vsctl", *step.split())

    await rig.start()
    run("ovs-vsctl", *" -- ".join(f"del-port border {name}" for name in rig.ports).split())
    run("ovs-vsctl", "set", "bridge", "border", "other-config:hwaddr=02:00:00:00:00:01")
    await eventually(
        lambda: "02:00:00:00:00:01" in (rig.folder / "spillway.db.identity").read_text()
    )
    rig.point_switch_at(1)
    await rig.until_state("disconnected")
    if late:
        run("ovs-vsctl", "set", "bridge", "border", "other-config:hwaddr=02:00:00:00:00:02")
        rig.point_switch_at(6653)
        await rig.until_state("disputed")
    add_ports()
    rig.point_switch_at(6653)
    await rig.until_state("ready")


async def test_a_controller_that_cannot_save_its_id_does_not_lock_itself_out(rig):
    (rig.folder / "spillway.db.identity.new").mkdir()
    await rig.start(state="degraded")
    assert "cannot write" in border(rig).problem
    await rig.stop()
    (rig.folder / "spillway.db.identity.new").rmdir()
    await rig.start()
    assert len(rig.flows()) == len(rig.packet_flows()) + 1


@asynccontextmanager
async def second_controller(rig):
    folder = rig.folder / "second"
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


async def test_a_second_controller_changes_nothing_and_both_say_so(rig):
    await rig.start()
    await rig.admin.request("stop", block(permanent=True))
    before = rig.shunt_flows()
    await rig.stop()
    async with second_controller(rig) as second:
        assert rig.shunt_flows() == before
        assert "another controller" in (await second.status()).switches[0].problem
        with pytest.raises(Refusal, match="another controller"):
            await second.request("a", bypass())
        await rig.start(state="degraded")
        assert "another controller" in border(rig).problem
        assert (await rig.zeek.request("a", bypass())).status == "installed"

        # A switch that has lost its table is still the first one's.
        await rig.stop()
        rig.ovs.ofctl("del-flows", "border")
        await eventually(rig.flows)
        assert (await second.status()).switches[0].state == "disputed"
        assert len(rig.flows()) == 1


async def test_a_controller_that_adopts_a_switch_takes_it_from_the_other(rig):
    await rig.start()
    await rig.admin.request("stop", block(permanent=True))
    async with second_controller(rig) as second:
        assert (await second.adopt("border")).state != "disputed"
        await rig.until_state("disputed")
        await eventually(lambda: not rig.shunt_flows())
        assert "border is disputed, and may not hold" in await spillway("shunts list")
        assert (await second.request("a", bypass())).status == "installed"
