"""Standing bypasses, with real packets through Open vSwitch."""

from dataclasses import replace
from ipaddress import ip_address

import pytest

from spillway.backends.openflow.entries import ACK, FIN, SYN
from support import sites
from support.cables import conversation
from support.commands import spillway
from support.sites import with_keys, with_standing
from support.waiting import eventually

pytestmark = pytest.mark.lab

MASKS = with_keys(sites.TOML, "switches.border", "port_masks = true")
SENSORS = {"a": {6, 8}, "b": {7}}
OUT = replace(conversation("192.0.2.10")[0], src_port=5204)
IN = OUT.answer(3)


def group_of_host(harness):
    return harness.campus.sensors.coverage.coverage.assignment.group_of(OUT.src)


async def standing(harness):
    return (await harness.viewer.status()).domains[0].standing_bypasses[0]


@pytest.mark.parametrize("base", [sites.TOML, MASKS], ids=["ports", "masks"])
async def test_only_the_data_of_its_ports_skips_the_firewall(harness, cables, base):
    await harness.start(with_standing(base))
    sensors = SENSORS[group_of_host(harness)]
    await cables.until_it_reaches(OUT, {3})
    for port in range(5199, 5213):
        wanted = {1} if 5201 <= port <= 5210 else {5, *sensors}
        assert await cables.fate(replace(IN, dst_port=port)) == wanted
    assert await cables.fate(replace(IN, flags=FIN | ACK)) == {1, *sensors}
    for change in (
        {"flags": SYN},
        {"fragment": "first"},
        {"fragment": "later"},
        {"src": ip_address("192.0.2.200")},
        {"src_port": 5204, "dst_port": 22},
    ):
        assert await cables.fate(replace(IN, **change)) == {5, *sensors}, change
    assert await cables.fate(replace(OUT, dst=ip_address("192.0.2.11"))) == {4, *sensors}
    assert not any("hard_timeout" in flow for flow in harness.flows())

    await harness.other.request("b", sites.block(sites.flow(5204, 50000)))
    await cables.until_it_reaches(IN, set())


async def test_it_is_counted_and_follows_its_sensor(harness, cables):
    await harness.start(with_standing(MASKS))
    await cables.until_it_reaches(OUT, {3})

    async def counted():
        found = await standing(harness)
        return found.rate > 0 and found.bytes_out > 5 * found.bytes_in > 0

    async with cables.flowing([(OUT, 1400), (IN, 100)]):
        await eventually(counted)
    assert "campus/perfsonar  192.0.2.10  tcp 5201-5210" in await spillway("status")

    first = group_of_host(harness)
    await harness.admin.drain("campus", first)
    assert group_of_host(harness) != first
    sensors = SENSORS[group_of_host(harness)]
    await cables.until_it_reaches(replace(IN, flags=FIN | ACK), {1, *sensors})
    await cables.until_it_reaches(replace(IN, src=ip_address("192.0.2.200")), {5, *sensors})


async def test_it_ends_when_the_config_drops_it(harness):
    await harness.start()
    plain = harness.flows()
    await harness.stop()
    await harness.start(with_standing())
    assert len(harness.flows()) == len(plain) + 28
    await harness.stop()
    await harness.start()
    assert harness.flows() == plain


async def test_openflow_1_0_keeps_tcp_on_the_default_path(harness, cables):
    harness.protocols = "OpenFlow10"
    await harness.start(with_standing(with_standing(), "owamp", proto="udp"))
    assert "does not match TCP flags" in (await standing(harness)).problem
    await cables.until_it_reaches(replace(IN, proto=17), {1})
    assert await cables.fate(IN) == {5, *SENSORS[group_of_host(harness)]}
