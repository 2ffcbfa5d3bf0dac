"""Links on Open vSwitch, frame by frame. The test itself plays the firewall, and can misplay it.

`test_borders.py` has the same borders with a real router and real connections.
"""

import asyncio
import json
import re
from dataclasses import replace

import pytest

from spillway.api.messages import Refusal
from spillway_lab.processes import run
from support import sites
from support.borders import (
    AGGREGATE,
    CONFIGURED,
    HOST,
    INSIDE,
    OUTSIDE,
    ROUTED,
    ROUTER,
    SECOND_SWITCH,
    TRUNKS,
    TWO_UPLINKS,
    data,
    handshake,
    two_switches,
)
from support.cables import Headers
from support.commands import spillway
from support.harness import SETTINGS
from support.sites import block, bypass, flow, whitelist, with_keys
from support.waiting import eventually

pytestmark = pytest.mark.lab

OUT, _, IN, _ = data()
OTHER = "02:00:00:00:00:99"
ROUTED_OUT, ROUTED_IN = {3: Headers(ROUTER, OUTSIDE, 0, 63)}, {1: Headers(HOST, INSIDE, 0, 63)}
BRIDGES = two_switches(more="")


def status(harness):
    return harness.controller.status().domains[0]


async def refusal_of(request):
    with pytest.raises(Refusal) as refused:
        await request
    return f"{refused.value.code}: {refused.value.reason}"


async def start_routed(harness, cables, toml=ROUTED):
    await harness.start(toml)
    await cables.until_it_reaches(OUT, {4, 6, 8})


async def cross(cables, packets):
    for packet in packets:
        await cables.until_arrival(cables.send(packet))


async def test_a_bypass_does_what_the_router_did_and_survives_a_restart(harness, cables, caplog):
    await start_routed(harness, cables)
    refusal = await refusal_of(harness.zeek.request("early", bypass()))
    assert refusal.startswith("unavailable: the firewall's next hop")
    await cross(cables, handshake())
    await harness.zeek.request("t", bypass(mirror=True))
    copies = dict.fromkeys((6, 8), Headers(INSIDE, HOST, 0, 64))
    await cables.until_headers(OUT, ROUTED_OUT | copies)
    # A frame that is not addressed to the firewall is not routed.
    assert await cables.fate(replace(OUT, dst_mac=OTHER)) == {4, 6, 8}
    await cables.until_headers(OUT, ROUTED_OUT | copies)
    assert {hop.mac for hop in status(harness).next_hops} == {HOST, ROUTER}
    assert ROUTER in await spillway("status")

    before = harness.flows()
    await harness.stop()
    with caplog.at_level("INFO"):
        await harness.start(ROUTED)
    assert "added 0 entries, deleted 0" in caplog.text
    assert harness.flows() == before


async def test_a_request_waits_for_a_handshake_that_is_under_way(harness, cables, monkeypatch):
    monkeypatch.setattr("spillway.shunts.next_hops.HANDSHAKE_WAIT", 20)
    await start_routed(harness, cables)
    request = asyncio.create_task(harness.zeek.request("t", bypass()))
    await eventually(lambda: harness.campus.shunts.next_hops._waiting)
    await cross(cables, handshake())
    assert (await request).status == "installed"


@pytest.mark.parametrize(
    ("packets", "reason"),
    [(handshake(40001)[::3], "(NAT)"), (handshake(40001, seq=77), "sequence numbers")],
    ids=["nat", "sequence"],
)
async def test_a_connection_that_the_firewall_changes_stays_on_it(harness, cables, packets, reason):
    await start_routed(harness, cables, sites.with_early_bypass(ROUTED))
    await cross(cables, handshake(39999))
    await harness.zeek.request("early", bypass(flow(orig_p=None)))
    await cross(cables, packets)
    ended = await harness.ended("zeek", "early")
    assert (ended.end_code, reason in ended.reason) == ("topology", True)
    refusal = await refusal_of(harness.zeek.request("exact", bypass(flow(40001))))
    assert refusal.startswith("forbidden")
    assert reason in refusal
    assert (await harness.zeek.request("w", whitelist(flow(40001)))).status == "installed"


async def test_a_trace_says_when_the_firewalls_choice_of_link_is_unknown(harness, cables):
    await start_routed(harness, cables, TWO_UPLINKS)
    trace = "trace 192.0.2.10 198.51.100.20"
    assert "may choose another link" in await spillway(trace)
    await cross(cables, handshake())
    await eventually(lambda: status(harness).next_hops)
    assert "may choose another link" not in await spillway(trace)


async def test_only_a_transfer_node_gets_a_routed_bypass(harness):
    await harness.start(ROUTED)
    request = harness.zeek.request("t", bypass(flow(orig_h="192.0.2.99")))
    assert "not among the domain's transfer_nodes" in await refusal_of(request)


@pytest.mark.parametrize("takes_back", [True, False])
async def test_a_stall_is_rechecked_only_if_the_firewall_takes_it(harness, cables, takes_back):
    keys = f"survives_return = {json.dumps(takes_back)}"
    await start_routed(harness, cables, with_keys(ROUTED, "domains.campus", keys))
    await cross(cables, handshake())
    await harness.zeek.request("t", bypass())
    await cables.until_headers(OUT, ROUTED_OUT)
    next_hops, [active] = harness.campus.shunts.next_hops, harness.campus.shunts.active.values()
    await eventually(lambda: active.counters.bytes_out)

    def trickle():
        cables.send(OUT)
        return active.shunt.rechecking

    if takes_back:
        await eventually(trickle)
        await cables.until_it_reaches(OUT, {4, 6, 8})
    else:
        for _ in range(3):
            counted = active.counters.bytes_out
            trickle()
            await eventually(lambda: active.counters.bytes_out > counted)  # noqa: B023
            next_hops._checked_at = 0
            next_hops.reconciled()
            assert not active.shunt.rechecking
    await cross(cables, handshake(40001, router=OTHER))
    await cables.until_headers(OUT, {3: Headers(OTHER, OUTSIDE, 0, 63)})


async def test_next_hops_from_the_config_need_no_traffic(harness, cables):
    await harness.start(sites.with_standing(CONFIGURED, proto="udp", ports=[40000]))
    await cables.until_headers(replace(OUT, proto=17), ROUTED_OUT)
    await harness.zeek.request("t", bypass())
    # The bypass begins with a recheck, which ends although nothing comes out of the firewall.
    assert "being rechecked" in await spillway("trace 192.0.2.10:40000 198.51.100.20:50000")
    await cables.until_headers(IN, ROUTED_IN)
    await cross(cables, handshake(40001, router=OTHER))
    await cables.until_headers(replace(OUT, proto=17), {3: Headers(OTHER, OUTSIDE, 0, 63)})
    assert [each.code for each in status(harness).mismatches] == ["next_hop"]


async def test_a_router_under_a_bridging_config_ends_bypasses_until_it_is_mended(harness, cables):
    await harness.start(sites.with_standing())
    await harness.zeek.request("t", bypass())

    async def is_named():
        await cross(cables, handshake(40001))
        return status(harness).mismatches

    assert (await eventually(is_named))[0].code == "routes"
    assert (await harness.ended("zeek", "t")).end_code == "topology"
    assert "set routed = true" in await refusal_of(harness.zeek.request("again", bypass()))
    assert "routes" in status(harness).standing_bypasses[0].suspended
    check = f"check {harness.folder}/spillway.toml"
    assert "Warning: domain campus: the firewall routes" in await spillway(check)
    assert "Warning" not in await spillway(check, token=None)
    assert "the firewall routes" in await spillway(f"{check} --probe", status=1)

    sites.write_site(harness.folder, SETTINGS + ROUTED)
    assert "Warning" not in await spillway(check)
    assert await harness.reload(ROUTED)
    await cables.until_it_reaches(OUT, {4, 6, 8})
    await cross(cables, handshake())
    await harness.zeek.request("mended", bypass())
    await cables.until_headers(OUT, ROUTED_OUT)


async def test_sampling_stops_once_a_bridge_has_been_seen_to_bridge(harness, cables):
    def samples():
        return "cookie=0x5354" in run("ovs-ofctl", "-OOpenFlow13", "dump-flows", "border")

    async def is_over():
        await cross(cables, [syn, replace(syn, in_port=5)])
        return not samples()

    await harness.start()
    syn = handshake()[0]
    await eventually(samples)
    assert await cables.fate(syn) == {4, 6, 8}
    await eventually(is_over)
    assert status(harness).problem is None


async def test_a_trunk_is_retagged_and_the_sensors_get_the_frame_as_it_came(harness, cables):
    def tagged(vlans):
        return {port: Headers(INSIDE, HOST, vlan, 64) for port, vlan in vlans.items()}

    def unused():
        texts = (each.text for each in status(harness).mismatches if each.code == "vlan")
        return [re.search(r"^port 1 .* no frames of (VLAN \d+)", text)[1] for text in texts]

    await harness.start(TRUNKS)
    cables.send(replace(OUT, vlan=11))
    await eventually(lambda: unused() == ["VLAN 10", "VLAN 20"])
    packet = replace(OUT, vlan=10)
    await cables.until_headers(packet, tagged({4: 0, 6: 10, 8: 10}))
    await cables.until_headers(replace(OUT, in_port=4, vlan=30), tagged({1: 20}))
    # One VLAN in use does not vouch for another on the same trunk.
    await eventually(lambda: unused() == ["VLAN 20"])
    await cables.until_headers(replace(OUT, vlan=20), tagged({4: 30, 6: 20, 8: 20}))
    await eventually(lambda: not status(harness).mismatches)
    assert "VLAN 11" in await refusal_of(harness.zeek.request("x", bypass(flow(vlan=11))))
    await harness.zeek.request("t", bypass(flow(vlan=10)))
    await cables.until_headers(packet, tagged({1: 20}))
    trace = await spillway("trace 192.0.2.10:40000 198.51.100.20:50000")
    assert "LAN port 1, VLAN 10 -> WAN port 1, VLAN 20" in trace


@pytest.mark.parametrize("protocols", ["OpenFlow13", "OpenFlow10"])
async def test_a_shunt_covers_one_vlan_of_a_transparent_trunk(harness, cables, protocols):
    harness.protocols = protocols
    await harness.start()
    packet = replace(OUT, proto=17)
    for vlan in (30, 0):
        await harness.zeek.request(f"t{vlan}", bypass(flow(proto="udp", vlan=vlan)))
        await cables.until_it_reaches(replace(packet, vlan=vlan), {3})
        for other in {0, 30, 31} - {vlan}:
            await cables.until_it_reaches(replace(packet, vlan=other), {4, 6, 8})
        await harness.zeek.revoke(f"t{vlan}")


@pytest.mark.parametrize("groups", [True, False])
async def test_an_aggregate_sends_each_frame_on_one_member_that_is_up(harness, cables, groups):
    await harness.start(with_keys(AGGREGATE, "switches.border", f"groups = {json.dumps(groups)}"))
    await harness.zeek.request("t", bypass())
    for member in (3, 9):
        await cables.until_it_reaches(replace(IN, in_port=member), {1})
    assert await cables.fate(OUT) in ({3}, {9})
    for down, up in ((3, 9), (9, 3)):
        cables.plug(up, "up")
        cables.plug(down, "down")
        await cables.until_it_reaches(OUT, {up})


@pytest.mark.parametrize("toml", [ROUTED, TRUNKS, AGGREGATE], ids=["routed", "trunks", "aggregate"])
async def test_the_probe_passes_and_a_boot_file_has_the_same_entries(harness, cables, toml):
    await harness.start(toml)
    check = f"check {harness.folder}/spillway.toml"
    probe = json.loads(await spillway(f"{check} --probe --json"))["switches"]["border"]
    works = {each["capability"]: each["works"] for each in probe["findings"]}
    assert works.get("rewrites") is (None if toml is AGGREGATE else True)
    path, wanted = harness.folder / "flows", harness.packet_flows()
    path.write_text(await spillway(f"{check} --boot-file"))
    await harness.stop()
    harness.ovs.ofctl("del-flows", "border")
    run("ovs-ofctl", "-OOpenFlow13", "del-groups", "border")
    run("ovs-ofctl", "-OOpenFlow13", "bundle", "border", path)
    assert harness.flows() == wanted


@pytest.mark.usefixtures("no_samples")
async def test_a_shunt_that_one_switch_refuses_is_on_neither(harness):
    await harness.start(BRIDGES)
    await harness.zeek.request("t", bypass())
    assert len(harness.shunt_flows("border")) == len(harness.shunt_flows("west")) == 4
    table = (
        f"--id=@t create Flow_Table flow_limit={len(harness.flows('west'))} overflow_policy=refuse"
    )
    run("ovs-vsctl", "--", *table.split(), "--", "set", "bridge", "west", "flow_tables:0=@t")
    assert "switch west refused" in await refusal_of(harness.zeek.request("u", bypass(flow(40001))))
    assert len(harness.shunt_flows("border")) == len(harness.shunt_flows("west")) == 4


async def test_while_a_switch_is_lost_nothing_is_idle_and_no_end_is_confirmed(harness):
    await harness.start(BRIDGES)
    await harness.zeek.request("revoked", bypass())
    await harness.zeek.request("quiet", bypass(flow(40001), idle_timeout=3))
    harness.point_switch_at(9, "west")
    await eventually(lambda: not harness.switches["west"].steerable)
    assert "switch west is disconnected" in await refusal_of(harness.admin.request("b", block()))
    assert not (await harness.zeek.revoke("revoked")).confirmed
    assert (len(harness.shunt_flows("border")), len(harness.shunt_flows("west"))) == (4, 8)

    [quiet] = harness.campus.shunts.active.values()
    read_at = harness.controller.backend.domains["campus"].read_at
    await eventually(lambda: max(read_at.values()) > quiet.counters.active_at + 3.5)
    assert (await harness.zeek.get("quiet")).status == "installed"
    harness.point_switch_at(6653, "west")
    assert (await harness.ended("zeek", "quiet")).end_code == "idle"
    await eventually(lambda: not harness.shunt_flows("border") + harness.shunt_flows("west"))


async def test_a_reload_adds_a_switch_to_a_domain_and_takes_it_away(harness):
    alone = SECOND_SWITCH + sites.TOML
    await harness.start(alone)
    await harness.zeek.request("t", bypass())
    await harness.admin.request("b", block())
    for toml, on_west in (BRIDGES, 8), (alone, 0):
        assert await harness.reload(toml)
        await eventually(lambda: len(harness.shunt_flows("west")) == on_west)  # noqa: B023
        assert (await harness.zeek.get("t")).confirmed
