"""Inline and passive domains, with real packets."""

from dataclasses import replace
from ipaddress import ip_address

import pytest

from spillway.api.messages import Refusal
from spillway.backends.openflow.entries import ACK, FIN
from support import sites
from support.cables import conversation
from support.model import Packet
from support.waiting import eventually

pytestmark = pytest.mark.lab

OUT, IN = conversation("192.0.2.10")
GROUP_A = {6, 8}
ANY_PORT = sites.PASSIVE.replace("[1, 3]", '"any"')
# Each config, and where it sends on what comes from the LAN and from the WAN.
MODES = {
    "science-dmz": (sites.TOML, {4}, {5}),
    "inline": (sites.INLINE, {3}, {1}),
    "taps": (sites.PASSIVE, set(), set()),
    "any": (ANY_PORT, set(), set()),
}


@pytest.mark.parametrize("mode", MODES)
async def test_local_traffic_is_copied_and_outside_traffic_is_also_counted(harness, cables, mode):
    toml, outward, inward = MODES[mode]
    await harness.start(sites.with_keys(toml, "domains.campus", 'default_group = "b"'))
    for out, back in map(conversation, ("192.0.2.10", "2001:db8:1::10")):
        await cables.until_it_reaches(out, outward | GROUP_A)
        await cables.until_it_reaches(back, inward | GROUP_A)
    numbers = [cables.send(conversation(host)[0], 500) for host in ("203.0.113.1", "2001:db8:9::1")]
    await eventually(lambda: [cables.arrivals[n] for n in numbers] == [outward | {7}] * 2)
    await eventually(lambda: harness.controller.status().domains[0].outside_bytes == 1000)


@pytest.mark.parametrize("mode", ["inline", "taps", "any"])
async def test_without_a_firewall_a_bypass_becomes_a_whitelist_and_says_so(harness, cables, mode):
    toml, outward, inward = MODES[mode]
    await harness.start(toml)
    outcome = await harness.zeek.request("a", sites.bypass())
    assert (outcome.shunt.action, "as a whitelist" in outcome.reason) == ("whitelist", True)
    assert await harness.zeek.request("a", sites.bypass()) == outcome
    assert [shunt.id for shunt in await harness.admin.shunts(action="whitelist")] == ["a"]
    await cables.until_it_reaches(OUT, outward)
    await cables.until_it_reaches(IN, inward)
    await cables.until_it_reaches(replace(OUT, flags=FIN | ACK), outward | GROUP_A)
    await harness.zeek.revoke("a")
    await cables.until_it_reaches(IN, inward | GROUP_A)


async def test_an_inline_domain_blocks(harness, cables):
    await harness.start(sites.INLINE)
    await harness.admin.request("a", sites.block(sites.flow()))
    for packet in (OUT, IN):
        await cables.until_it_reaches(packet, set())


@pytest.mark.parametrize("toml", [sites.PASSIVE, ANY_PORT], ids=["taps", "any"])
async def test_a_passive_domain_refuses_a_block(harness, toml):
    await harness.start(toml)
    for match in ("198.51.100.66", sites.flow()):
        with pytest.raises(Refusal, match=r"campus is passive: .* only blind the sensors"):
            await harness.admin.request("a", sites.block(match))
    assert harness.shunt_flows() == []


@pytest.mark.parametrize("toml", [sites.PASSIVE, ANY_PORT], ids=["taps", "any"])
async def test_only_any_port_takes_an_unlisted_one_and_neither_takes_a_sensors(
    harness, cables, toml
):
    await harness.start(toml)
    unlisted, echoed = (cables.send(replace(OUT, in_port=port)) for port in (2, 7))
    between = Packet(1, src=ip_address("192.0.2.20"), dst=ip_address("192.0.2.250"))
    for packet in (between, between.answer(3)):
        await cables.until_it_reaches(packet, GROUP_A)
    assert cables.arrivals[unlisted] == (GROUP_A if toml is ANY_PORT else set())
    assert cables.arrivals[echoed] == set()
