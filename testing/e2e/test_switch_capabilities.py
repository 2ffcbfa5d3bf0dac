"""The controller asks what a switch can do, and is safe on one that can do less."""

import struct
from dataclasses import replace

import pytest

from spillway.api.messages import Refusal
from spillway.backends.openflow.entries import SYN
from support import sites
from support.cables import conversation
from support.proxy import (
    ADD,
    BAD_FIELD,
    BAD_TYPE,
    DELETE,
    GROUP_MOD,
    MULTIPART_REPLY,
    NOT_PERMITTED,
    SET_CONFIG,
    flow_mod,
    reconnect,
)
from support.rig import eventually
from support.sites import block, bypass, flow, whitelist, with_keys, with_standing
from support.stored_cluster import CLUSTER, store_active_members

pytestmark = pytest.mark.lab

OUT, IN = conversation("192.0.2.10")
FIREWALL_OUTSIDE = 5


def border(rig):
    return rig.controller.status().switches[0]


async def test_by_default_a_syn_on_a_bypass_takes_the_firewall(rig, cables):
    await rig.start(sites.TOML)
    await rig.zeek.request("a", bypass())
    await cables.until_it_reaches(IN, {1})
    assert FIREWALL_OUTSIDE in await cables.fate(replace(IN, flags=SYN))


@pytest.mark.parametrize("how", ["refuses flags", "OpenFlow 1.0", "turned off"])
async def test_without_flags_a_tcp_bypass_is_refused(rig, proxy, how):
    if how == "OpenFlow 1.0":
        rig.protocols = "OpenFlow10"
    off = how == "turned off"
    await rig.start(with_keys(sites.TOML, "switches.border", "tcp_flags = false" * off))
    if how == "refuses flags":
        await rig.zeek.request("before", bypass(flow(9)))
        proxy.refuse(BAD_FIELD, lambda mod: mod.matches_flags)
        await reconnect(rig, empty=True)
        assert "TCP flags" in (await rig.ended("zeek", "before")).reason
    with pytest.raises(Refusal, match=r"TCP flags.*allow_syn"):
        await rig.zeek.request("a", bypass())
    assert not rig.shunt_flows()
    assert any("TCP bypasses" in loss for loss in border(rig).lost)
    await rig.zeek.request("udp", bypass(flow(proto="udp")))
    await rig.zeek.request("filtered", whitelist())
    assert len(rig.shunt_flows()) == 4


async def test_a_site_may_accept_syns_on_such_a_switch(rig):
    rig.protocols = "OpenFlow10"
    await rig.start(with_keys(sites.TOML, "switches.border", "allow_syn = true"))
    await rig.zeek.request("a", bypass())
    assert len(rig.shunt_flows()) == 2
    assert await rig.reload(sites.TOML)
    assert "TCP flags" in (await rig.ended("zeek", "a")).reason
    await eventually(lambda: not rig.shunt_flows())


async def test_a_standing_bypass_follows_what_the_switch_can_do(rig, proxy):
    def standing():
        return [entry for entry in rig.flows() if "priority=250" in entry]

    await rig.start(with_standing(sites.TOML, ports=["5200-5207"]))
    assert len(standing()) == 4
    assert all("tcp_flags" in entry for entry in standing())
    proxy.refuse(BAD_FIELD, lambda mod: mod.matches_flags)
    await reconnect(rig, empty=True)
    assert not standing()
    assert "TCP flags" in rig.controller.status().domains[0].standing_bypasses[0].problem


def uses_groups(rig):
    return any("group:" in entry for entry in rig.flows())


async def test_a_cluster_uses_groups_if_the_switch_has_them(rig, cables, proxy):
    await store_active_members(rig)
    await rig.start(CLUSTER)
    assert uses_groups(rig)
    proxy.to_switch = lambda message: BAD_TYPE if message[1] == GROUP_MOD else message
    await reconnect(rig)
    assert not uses_groups(rig)


async def test_its_own_groups_stay_in_use_when_a_members_port_changes(rig, cables):
    await store_active_members(rig)
    await rig.start(CLUSTER)
    assert await rig.reload(CLUSTER.replace("lan_port = 8,", "lan_port = 77,"))
    await rig.until_state("ready")
    assert uses_groups(rig)


@pytest.mark.parametrize("buckets", ["type=all,bucket=1,bucket=2", "type=indirect,bucket=99"])
async def test_another_programs_groups_are_left_alone(rig, cables, buckets):
    await store_active_members(rig)
    await rig.start(with_keys(CLUSTER, "switches.border", "groups = false"))
    await rig.stop()
    for number in (0x53000000, 0x53000300):
        rig.ovs.ofctl("-O", "OpenFlow13", "add-group", "border", f"group_id={number},{buckets}")
    before = rig.ovs.ofctl("-O", "OpenFlow13", "dump-groups", "border")
    await rig.start(with_keys(CLUSTER, "switches.border", "groups = true"))
    await rig.admin.probe("border")
    assert rig.ovs.ofctl("-O", "OpenFlow13", "dump-groups", "border") == before
    assert not uses_groups(rig)
    assert any(str(0x53000300) in loss for loss in border(rig).lost)


async def test_a_switch_that_ignores_a_deletes_cookie_loses_no_other_entry(rig, proxy):
    def without_cookie(message):
        mod = flow_mod(message)
        return message[:8] + bytes(16) + message[24:] if mod and mod.command >= DELETE else message

    await rig.start()
    rig.ovs.ofctl("add-flow", "border", "cookie=0x77,priority=9000,udp,tp_dst=9,actions=drop")
    rig.ovs.ofctl("add-flow", "border", "cookie=0x5350000000000009,priority=9,udp,actions=drop")
    before = rig.flows()
    proxy.to_switch = without_cookie
    await reconnect(rig)
    await rig.zeek.request("a", bypass())
    assert (await rig.zeek.revoke("a")).confirmed
    rig.ovs.ofctl("add-flow", "border", "cookie=0x5350000000000001,priority=4500,ip,actions=1")
    await eventually(lambda: not rig.shunt_flows())
    assert rig.flows() == before


@pytest.mark.parametrize("protocols", ["OpenFlow13", "OpenFlow10"])
async def test_the_fragment_mode_is_kept_normal(rig, cables, protocols):
    rig.protocols = protocols
    await rig.start(sites.TOML)
    await rig.zeek.request("a", bypass(flow(proto="udp")))
    rig.ovs.ofctl("set-frags", "border", "drop")
    await eventually(lambda: rig.ovs.ofctl("get-frags", "border").strip() == "normal")
    rig.ovs.empty_cache()
    assert FIREWALL_OUTSIDE in await cables.fate(replace(IN, proto=17, fragment="first"))


async def test_a_switch_that_keeps_another_fragment_mode_is_degraded(rig, proxy):
    await rig.start()
    proxy.to_switch = lambda message: BAD_TYPE if message[1] == SET_CONFIG else message
    await reconnect(rig)
    rig.ovs.ofctl("set-frags", "border", "drop")
    await rig.until_state("degraded")
    assert "fragment" in border(rig).problem


async def test_a_switch_with_a_read_only_first_table_works_with_another(rig, cables, proxy):
    await rig.start()
    proxy.refuse(NOT_PERMITTED, lambda mod: mod.table == 0)
    await reconnect(rig, empty=True, state="degraded")
    assert "switches.border.table" in border(rig).problem
    rig.ovs.ofctl("add-flow", "border", "table=0,priority=0,actions=resubmit(,100)")
    toml = with_keys(sites.TOML, "switches.border", "table = 100")
    assert not await rig.reload(toml)
    await rig.stop()
    await rig.start(toml)
    await rig.zeek.request("a", bypass())
    await cables.until_it_reaches(IN, {1})
    await rig.admin.request("stop", block())
    assert (await rig.zeek.revoke("a")).confirmed
    assert len(rig.shunt_flows()) == 6
    assert {mod.table for mod in proxy.flow_mods[-10:] if mod.command == ADD} == {100}


def without_counters(*offsets):
    def alter(message):
        if message[1] != MULTIPART_REPLY or message[8:10] != b"\0\1":
            return message
        altered, at = bytearray(message), 16
        while at < len(message):
            for offset in offsets:
                altered[at + offset : at + offset + 8] = b"\xff" * 8
            at += struct.unpack_from("!H", message, at)[0]
        return bytes(altered)

    return alter


@pytest.mark.parametrize("packets", [True, False], ids=["packets only", "no counters"])
async def test_a_busy_bypass_is_not_idle_on_a_switch_that_counts_no_bytes(
    rig, cables, proxy, packets
):
    await rig.start()
    proxy.to_controller = without_counters(40) if packets else without_counters(32, 40)
    await reconnect(rig)
    async with cables.flowing([(OUT, 200)]):
        await rig.zeek.request("busy", bypass(idle_timeout=3))
        await rig.zeek.request("quiet", bypass(flow(9), idle_timeout=3))
        await rig.zeek.request("clock", bypass(flow(8), lifetime=6))
        await rig.ended("zeek", "clock")
        busy = await rig.zeek.get("busy")
    assert (busy.status, busy.shunt.bytes_complete, busy.shunt.rate) == ("installed", False, None)
    assert (await rig.zeek.get("quiet")).status == ("ended" if packets else "installed")
    assert rig.controller.status().domains[0].rates is None
