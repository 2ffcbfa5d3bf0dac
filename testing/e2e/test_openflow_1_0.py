"""Open vSwitch limited to OpenFlow 1.0. test_balancing.py has more."""

import asyncio
from dataclasses import replace

import pytest

from spillway.api.client import Unreachable
from spillway.api.messages import Refusal
from spillway_lab.processes import run
from support import sites
from support.cables import conversation
from support.commands import spillway
from support.sites import block, bypass, flow, whitelist
from support.waiting import eventually

pytestmark = pytest.mark.lab

OUT, IN = conversation("192.0.2.10")
IPV6_FLOW = flow(orig_h="2001:db8:1::10", resp_h="2001:db8:2::20")
# A loose deletion of the bypass would also remove this entry.
FOREIGN = (
    "cookie=0x77,priority=9,tcp,in_port=1,nw_src=192.0.2.10,nw_dst=198.51.100.20,"
    "tp_src=40000,tp_dst=50000,actions=drop"
)
ALLOW_SYN = sites.with_keys(sites.EARLY, "switches.border", "allow_syn = true")


@pytest.fixture(autouse=True)
def _held_to_1_0(harness):
    harness.protocols = "OpenFlow10"


async def test_both_families_are_forwarded_and_copied(harness, cables):
    await harness.start()
    for out, back in map(conversation, ("192.0.2.10", "2001:db8:1::10")):
        await cables.until_it_reaches(out, {4, 6, 8})
        await cables.until_it_reaches(replace(out, in_port=5), {3})
        await cables.until_it_reaches(back, {5, 6, 8})
        await cables.until_it_reaches(
            replace(back, in_port=4), {1} if out.src.version == 4 else {1, 2}
        )


@pytest.mark.parametrize(
    ("shunt", "outward", "inward"),
    [(bypass(), {3}, {1}), (whitelist(), {4}, {5}), (block(flow()), set(), set())],
    ids=["bypass", "whitelist", "block"],
)
async def test_a_shunt_is_added_counted_renewed_and_removed(
    harness, cables, shunt, outward, inward
):
    await harness.start(ALLOW_SYN)
    harness.ovs.ofctl("add-flow", "border", FOREIGN)
    before = harness.flows()
    await harness.admin.request("a", shunt)

    async def counts(size):
        async def counted():
            view = (await harness.admin.get("a")).shunt
            return (view.bytes_out, view.bytes_in) == (size, 2 * size)

        numbers = [cables.send(OUT, 500), cables.send(IN, 1000)]
        await eventually(counted)
        assert [cables.arrivals[number] for number in numbers] == [outward, inward]

    await counts(500)
    await harness.admin.renew("a", 7200)
    assert min(harness.timeouts()) > 7100
    await counts(1000)
    assert (await harness.admin.revoke("a")).shunt.bytes_out == 1000
    assert harness.flows() == before
    await cables.until_it_reaches(OUT, {4, 6, 8})


async def test_a_restart_touches_nothing_and_can_remove_what_it_did_not_add(harness, caplog):
    await harness.start(ALLOW_SYN)
    harness.ovs.ofctl("add-flow", "border", FOREIGN)
    bare = harness.flows()
    await harness.zeek.request("a", bypass())
    await harness.admin.request("b", block(permanent=True))
    before = harness.flows()
    await harness.stop()
    caplog.set_level("INFO")
    await harness.start(ALLOW_SYN)
    assert (harness.flows(), "added 0 entries, deleted 0" in caplog.text) == (before, True)
    await harness.zeek.revoke("a")
    await harness.admin.revoke("b")
    assert harness.flows() == bare
    harness.ovs.ofctl("add-flow", "border", "cookie=0x5350000000000001,priority=4500,ip,actions=1")
    await eventually(lambda: harness.flows() == bare)
    assert harness.controller.status().switches[0].foreign_entries == 1


async def test_what_it_cannot_do_is_refused_and_named_in_status(harness):
    await harness.start(ALLOW_SYN)
    for request, message in (
        (bypass(IPV6_FLOW), "cannot match IPv6"),
        (block("2001:db8:2::66"), "cannot match IPv6"),
        (bypass(flow(orig_p=None)), "cannot match TCP flags"),
    ):
        with pytest.raises(Refusal, match=message):
            await harness.admin.request("a", request)
    assert harness.shunt_flows() == []
    assert not harness.controller.status().domains[0].early_bypass
    shown = await spillway("status")
    for text in ("speaks OpenFlow 1.0", "IPv6 shunts", "IPv6 balancing", "no early bypass"):
        assert text in shown


async def test_a_switch_that_falls_back_to_1_0_loses_only_the_shunts_that_it_cannot_hold(harness):
    harness.protocols = "OpenFlow13"
    await harness.start(ALLOW_SYN)
    for name, match in (("exact", flow()), ("early", flow(None, 50001)), ("six", IPV6_FLOW)):
        await harness.zeek.request(name, bypass(match))
    await asyncio.to_thread(run, "ovs-vsctl", "set", "bridge", "border", "protocols=OpenFlow10")
    harness.point_switch_at(1)
    await harness.until_state("disconnected")
    harness.ovs.ofctl("del-flows", "border")
    harness.point_switch_at(6653)
    await harness.until_state("ready")
    assert "TCP flags" in (await harness.ended("zeek", "early")).reason
    assert "IPv6" in (await harness.ended("zeek", "six")).reason
    await eventually(lambda: ["=40000" in entry for entry in harness.shunt_flows()] == [True, True])


async def test_clients_are_told_that_no_bypass_can_be_early(harness):
    harness.protocols = "OpenFlow13"
    await harness.start(ALLOW_SYN)
    async with asyncio.timeout(30):
        async with harness.zeek.stream() as stream:
            assert (await stream.receive()).early_bypass
            await asyncio.to_thread(
                run, "ovs-vsctl", "set", "bridge", "border", "protocols=OpenFlow10"
            )
            with pytest.raises(Unreachable):
                await stream.receive()
        async with harness.zeek.stream() as stream:
            assert not (await stream.receive()).early_bypass
