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
from support.sites import block, bypass, flow, whitelist, with_keys, with_standing
from support.stored_cluster import CLUSTER, store_active_members
from support.waiting import eventually

pytestmark = pytest.mark.lab

OUT, IN = conversation("192.0.2.10")
FIREWALL_OUTSIDE = 5


def border(harness):
    return harness.controller.status().switches[0]


async def test_by_default_a_syn_on_a_bypass_takes_the_firewall(harness, cables):
    await harness.start(sites.TOML)
    await harness.zeek.request("a", bypass())
    await cables.until_it_reaches(IN, {1})
    assert FIREWALL_OUTSIDE in await cables.fate(replace(IN, flags=SYN))


@pytest.mark.parametrize("how", ["refuses flags", "OpenFlow 1.0", "turned off"])
async def test_without_flags_a_tcp_bypass_is_refused(harness, proxy, how):
    if how == "OpenFlow 1.0":
        harness.protocols = "OpenFlow10"
    off = how == "turned off"
    await harness.start(with_keys(sites.TOML, "switches.border", "tcp_flags = false" * off))
    if how == "refuses flags":
        await harness.zeek.request("before", bypass(flow(9)))
        proxy.refuse(BAD_FIELD, lambda mod: mod.matches_flags)
        await reconnect(harness, empty=True)
        assert "TCP flags" in (await harness.ended("zeek", "before")).reason
    with pytest.raises(Refusal, match=r"TCP flags.*allow_syn"):
        await harness.zeek.request("a", bypass())
    assert not harness.shunt_flows()
    assert any("TCP bypasses" in loss for loss in border(harness).lost)
    await harness.zeek.request("udp", bypass(flow(proto="udp")))
    await harness.zeek.request("filtered", whitelist())
    assert len(harness.shunt_flows()) == 4


async def test_a_site_may_accept_syns_on_such_a_switch(harness):
    harness.protocols = "OpenFlow10"
    await harness.start(with_keys(sites.TOML, "switches.border", "allow_syn = true"))
    await harness.zeek.request("a", bypass())
    assert len(harness.shunt_flows()) == 2
    assert await harness.reload(sites.TOML)
    assert "TCP flags" in (await harness.ended("zeek", "a")).reason
    await eventually(lambda: not harness.shunt_flows())


async def test_a_standing_bypass_follows_what_the_switch_can_do(harness, proxy):
    def standing():
        return [entry for entry in harness.flows() if "priority=250" in entry]

    await harness.start(with_standing(sites.TOML, ports=["5200-5207"]))
    assert len(standing()) == 4
    assert all("tcp_flags" in entry for entry in standing())
    proxy.refuse(BAD_FIELD, lambda mod: mod.matches_flags)
    await reconnect(harness, empty=True)
    assert not standing()
    assert "TCP flags" in harness.controller.status().domains[0].standing_bypasses[0].problem


def uses_groups(harness):
    return any("group:" in entry for entry in harness.flows())


async def test_a_cluster_uses_groups_if_the_switch_has_them(harness, cables, proxy):
    await store_active_members(harness)
    await harness.start(CLUSTER)
    assert uses_groups(harness)
    proxy.to_switch = lambda message: BAD_TYPE if message[1] == GROUP_MOD else message
    await reconnect(harness)
    assert not uses_groups(harness)


async def test_its_own_groups_stay_in_use_when_a_members_port_changes(harness, cables):
    await store_active_members(harness)
    await harness.start(CLUSTER)
    assert await harness.reload(CLUSTER.replace("lan_port = 8,", "lan_port = 77,"))
    await harness.until_state("ready")
    assert uses_groups(harness)


@pytest.mark.parametrize("buckets", ["type=all,bucket=1,bucket=2", "type=indirect,bucket=99"])
async def test_another_programs_groups_are_left_alone(harness, cables, buckets):
    await store_active_members(harness)
    await harness.start(with_keys(CLUSTER, "switches.border", "groups = false"))
    await harness.stop()
    for number in (0x53000000, 0x53000300):
        harness.ovs.ofctl("-O", "OpenFlow13", "add-group", "border", f"group_id={number},{buckets}")
    before = harness.ovs.ofctl("-O", "OpenFlow13", "dump-groups", "border")
    await harness.start(with_keys(CLUSTER, "switches.border", "groups = true"))
    await harness.admin.probe("border")
    assert harness.ovs.ofctl("-O", "OpenFlow13", "dump-groups", "border") == before
    assert not uses_groups(harness)
    assert any(str(0x53000300) in loss for loss in border(harness).lost)


async def test_a_switch_that_ignores_a_deletes_cookie_loses_no_other_entry(harness, proxy):
    def without_cookie(message):
        mod = flow_mod(message)
        return message[:8] + bytes(16) + message[24:] if mod and mod.command >= DELETE else message

    await harness.start()
    harness.ovs.ofctl("add-flow", "border", "cookie=0x77,priority=9000,udp,tp_dst=9,actions=drop")
    harness.ovs.ofctl("add-flow", "border", "cookie=0x5350000000000009,priority=9,udp,actions=drop")
    before = harness.flows()
    proxy.to_switch = without_cookie
    await reconnect(harness)
    await harness.zeek.request("a", bypass())
    assert (await harness.zeek.revoke("a")).confirmed
    harness.ovs.ofctl("add-flow", "border", "cookie=0x5350000000000001,priority=4500,ip,actions=1")
    await eventually(lambda: not harness.shunt_flows())
    assert harness.flows() == before


@pytest.mark.parametrize("protocols", ["OpenFlow13", "OpenFlow10"])
async def test_the_fragment_mode_is_kept_normal(harness, cables, protocols):
    harness.protocols = protocols
    await harness.start(sites.TOML)
    await harness.zeek.request("a", bypass(flow(proto="udp")))
    harness.ovs.ofctl("set-frags", "border", "drop")
    await eventually(lambda: harness.ovs.ofctl("get-frags", "border").strip() == "normal")
    harness.ovs.empty_cache()
    assert FIREWALL_OUTSIDE in await cables.fate(replace(IN, proto=17, fragment="first"))


async def test_a_switch_that_keeps_another_fragment_mode_is_degraded(harness, proxy):
    await harness.start()
    proxy.to_switch = lambda message: BAD_TYPE if message[1] == SET_CONFIG else message
    await reconnect(harness)
    harness.ovs.ofctl("set-frags", "border", "drop")
    await harness.until_state("degraded")
    assert "fragment" in border(harness).problem


async def test_a_switch_with_a_read_only_first_table_works_with_another(harness, cables, proxy):
    await harness.start()
    proxy.refuse(NOT_PERMITTED, lambda mod: mod.table == 0)
    await reconnect(harness, empty=True, state="degraded")
    assert "switches.border.table" in border(harness).problem
    harness.ovs.ofctl("add-flow", "border", "table=0,priority=0,actions=resubmit(,100)")
    toml = with_keys(sites.TOML, "switches.border", "table = 100")
    assert not await harness.reload(toml)
    await harness.stop()
    await harness.start(toml)
    await harness.zeek.request("a", bypass())
    await cables.until_it_reaches(IN, {1})
    await harness.admin.request("stop", block())
    assert (await harness.zeek.revoke("a")).confirmed
    assert len(harness.shunt_flows()) == 6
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
    harness, cables, proxy, packets
):
    await harness.start()
    proxy.to_controller = without_counters(40) if packets else without_counters(32, 40)
    await reconnect(harness)
    async with cables.flowing([(OUT, 200)]):
        await harness.zeek.request("busy", bypass(idle_timeout=3))
        await harness.zeek.request("quiet", bypass(flow(9), idle_timeout=3))
        await harness.zeek.request("clock", bypass(flow(8), lifetime=6))
        await harness.ended("zeek", "clock")
        busy = await harness.zeek.get("busy")
    assert (busy.status, busy.shunt.bytes_complete, busy.shunt.rate) == ("installed", False, None)
    assert (await harness.zeek.get("quiet")).status == ("ended" if packets else "installed")
    assert harness.controller.status().domains[0].rates is None


async def test_a_service_needs_flags_and_an_open_port_but_not_early_bypass(harness):
    service = flow().model_copy(update={"orig_p": None})
    await harness.start()
    with pytest.raises(Refusal, match="early_bypass is off"):
        await harness.zeek.request("early", bypass(service))
    assert (await harness.zeek.request("a", bypass(service, service=True))).status == "installed"
    await harness.stop()
    await harness.start(
        with_keys(sites.TOML, "switches.border", "tcp_flags = false\nallow_syn = true")
    )
    for name, request in {"b": bypass, "c": whitelist}.items():
        with pytest.raises(Refusal, match="a service's handshakes"):
            await harness.zeek.request(name, request(service, service=True))
