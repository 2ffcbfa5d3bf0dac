"""The balancer, with real packets on the real ports of Open vSwitch."""

import asyncio
import json
import re
import time
from dataclasses import replace
from statistics import median

import aiohttp
import pytest

from spillway.api import messages as m
from spillway.api.client import DEFAULT_URL
from spillway_lab.processes import run
from support import sites
from support.cables import conversation
from support.commands import spillway
from support.sites import bypass, flow, with_keys
from support.waiting import eventually

pytestmark = pytest.mark.lab

GROUPS = {"a": {6, 8}, "b": {7}, "c": {9}}
DTN = "192.0.2.10"
OUT, IN = conversation(DTN)
FIREWALL_IN, FIREWALL_OUT, WAN = 4, 5, 3
BOTH_VERSIONS = pytest.mark.parametrize("protocols", ["OpenFlow13", "OpenFlow10"])


def site(more="", capacity="100M"):
    """Return a config with three groups, and a round each second."""
    keys = (
        "sensor_groups.c.sensors = { zeek-3 = 9 }\n"
        f'balancer = {{ interval = "1s", hold_down = "1s", min_load = 0.0, max_prefixes = 40'
        f"{more} }}"
    )
    keys += "".join(f'\nsensor_groups.{name}.capacity = "{capacity}"' for name in GROUPS)
    return with_keys(sites.TOML, "domains.campus", keys)


def status(harness):
    return harness.controller.status().domains[0]


def states(harness):
    return {group.name: group.state for group in status(harness).groups}


def group_of(harness, packet=OUT):
    return harness.campus.sensors.coverage.coverage.assignment.group_of(packet.src)


def connections(pattern="192.0.2.{}"):
    """Return both directions of twelve neighbouring hosts, with very different packet sizes."""
    sizes = [1400, 1100, 900, 700, 500, 400, 300, 300, 200, 200, 150, 150]
    hosts = (pattern.format(number) for number in range(1, 13))
    return [(p, size) for host, size in zip(hosts, sizes, strict=True) for p in conversation(host)]


def imbalance(cables, numbers, traffic):
    """Return the imbalance at the sensors' ports, in the last whole cycle of the traffic."""
    cycle, received = numbers[-2 * len(traffic) : -len(traffic)], dict.fromkeys(GROUPS, 0)
    for number, (_, size) in zip(cycle, traffic, strict=False):
        for name, ports in GROUPS.items():
            received[name] += size * (ports <= cables.arrivals[number])
    return max(received.values()) * len(GROUPS) / sum(size for _, size in traffic) if cycle else 9


async def assert_none_lost(cables, numbers):
    """Check that each packet reached the firewall, and all the sensors of exactly one group."""
    for packet in (OUT, IN):
        await cables.fate(packet)
    assert len(numbers) > 100
    for number in numbers:
        onward = FIREWALL_OUT if cables.sent[number].in_port == WAN else FIREWALL_IN
        assert cables.arrivals[number] in [{onward, *ports} for ports in GROUPS.values()]


@pytest.mark.parametrize(
    ("protocols", "hosts"),
    [
        ("OpenFlow13", "192.0.2.{}"),
        ("OpenFlow13", "2001:db8:1:{}::1"),
        ("OpenFlow10", "192.0.2.{}"),
    ],
)
async def test_skewed_traffic_evens_out_with_no_packet_uncopied_and_stays_so_after_a_restart(
    harness, cables, caplog, protocols, hosts
):
    harness.protocols, traffic = protocols, connections(hosts)
    await harness.start(site())
    await cables.until_it_reaches(OUT, {FIREWALL_IN, *GROUPS[group_of(harness)]})
    assert len({group_of(harness, packet) for packet, _ in traffic[::2]}) == 1
    async with cables.flowing(traffic) as numbers:
        await eventually(lambda: imbalance(cables, numbers, traffic) < 1.2, timeout=120)
        for group in ("b", "c"):
            assert (await harness.admin.drain("campus", group)).confirmed
            await eventually(lambda: imbalance(cables, numbers, traffic) >= 1.5)
        await harness.admin.restore("campus", "c")
        await eventually(lambda: imbalance(cables, numbers, traffic) < 2.5, timeout=120)
        await harness.stop()
        before = status(harness).assignment
        await harness.start(site().replace('interval = "1s"', 'interval = "1h"'))
        assert (status(harness).assignment, states(harness)["b"]) == (before, "drained")
    await assert_none_lost(cables, numbers)
    for out, back in map(conversation, {packet.src for packet, _ in traffic[::2]}):
        await cables.until_it_reaches(out, {FIREWALL_IN, *GROUPS[group_of(harness, out)]})
        await cables.until_it_reaches(back, {FIREWALL_OUT, *GROUPS[group_of(harness, out)]})
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@BOTH_VERSIONS
async def test_a_port_that_goes_down_is_left_and_filled_again_later(harness, cables, protocols):
    harness.protocols = protocols
    await harness.start(site())
    assert group_of(harness) == status(harness).default_group == "a"
    cables.plug(8, "down")
    await eventually(lambda: status(harness).assignment["a"] == [])
    assert (states(harness)["a"], status(harness).problem) == ("down", None)
    await cables.until_it_reaches(IN, {FIREWALL_OUT, *GROUPS[group_of(harness)]})
    await eventually(
        lambda: not any(re.search(r"output:[68]\b", entry) for entry in harness.flows())
    )
    cables.plug(8, "up")
    await eventually(lambda: states(harness)["a"] == "up", timeout=60)
    await eventually(
        lambda: status(harness).assignment["a"] and status(harness).default_group == "a"
    )


async def test_copies_find_another_sensor_after_each_of_many_port_failures(harness, cables):
    """With `-s`, this prints the times in docs/performance.md."""
    await harness.start(site().replace('interval = "1s"', 'interval = "1h"'), settings="")
    times = []
    for _ in range(21):
        ports = GROUPS[group := group_of(harness)]
        await cables.until_it_reaches(OUT, {FIREWALL_IN, *ports})
        others, numbers, began = {6, 7, 9} - ports, [], time.monotonic()
        cables.plug(min(ports), "down")
        while not any(cables.arrivals[number] & others for number in numbers):
            assert time.monotonic() < began + 20
            numbers.append(cables.send(OUT))
            await asyncio.sleep(0.001)
        times.append(1000 * (time.monotonic() - began))
        assert group_of(harness) != group
        cables.plug(min(ports), "up")
        await eventually(lambda: "down" not in states(harness).values())
        await harness.admin.restore("campus", group)
    print(f"port down to first copy: median {median(times):.1f} ms, worst {max(times):.1f} ms")


async def test_a_silent_sensor_is_left_but_not_when_all_are_silent(harness, cables):
    await harness.start(site(', silence = "2s"'))
    before = status(harness).assignment
    for sensor in ("zeek-1", "zeek-2"):
        await harness.zeek.report_load(sensor, 0.1)
    await eventually(lambda: "zeek-1, zeek-2" in (status(harness).problem or ""))
    assert status(harness).assignment == before

    async def only_one_reports():
        await harness.zeek.report_load("zeek-1", 0.1)
        return status(harness).assignment["b"] == []

    await eventually(only_one_reports)
    assert states(harness) == {"a": "up", "b": "silent", "c": "up"}


async def test_a_sensor_that_drops_packets_is_sent_less(harness, cables):
    await harness.start(site())
    traffic = connections()
    async with cables.flowing(traffic) as numbers:
        await eventually(lambda: imbalance(cables, numbers, traffic) < 1.2, timeout=120)

        async def relieved():
            await spillway("sensors report zeek-2-1 1 --dropped 0.5")
            copied = [
                n for n in numbers[-2 * len(traffic) : -len(traffic)] if 7 in cables.arrivals[n]
            ]
            sizes = dict(traffic)
            return sum(sizes[cables.sent[n]] for n in copied) < 0.15 * sum(sizes.values())

        await eventually(relieved, timeout=120)
    assert re.search(r"zeek-2 +7 +up +100.0% +50.0%", await spillway("sensors list"))


async def test_a_host_too_large_for_its_sensors_is_named(harness, cables):
    await harness.start(site(capacity="10k"))
    async with cables.flowing([(OUT, 1400)] * 10):
        await eventually(lambda: [o.prefix for o in status(harness).oversized] == [f"{DTN}/32"], 60)
        shown = await spillway("status")
    assert f"Warning: {DTN}/32 alone has" in shown
    assert "more traffic than these groups can take" in shown


async def test_with_no_sensor_left_forwarding_goes_on_and_status_says_so(harness, cables):
    await harness.start(site())
    assert "Drained a" in await spillway("sensors drain a")
    await spillway("sensors drain campus/b")
    cables.plug(9, "down")
    await eventually(lambda: status(harness).problem)
    assert "no sensor is left: all are down; forwarding goes on" in await spillway("status")
    await spillway("sensors drain c")
    assert "all are drained" in status(harness).problem
    await cables.until_it_reaches(OUT, {FIREWALL_IN})
    await cables.until_it_reaches(IN, {FIREWALL_OUT})
    await spillway("sensors restore b")
    await cables.until_it_reaches(OUT, {FIREWALL_IN, 7})
    listed = json.loads(await spillway("sensors list --json"))
    assert [bool(group["prefixes"]) for group in listed if group["name"] in "ac"] == [False] * 2
    assert status(harness).problem is None


async def test_a_drain_takes_an_operator_and_a_group_that_exists(harness):
    await harness.start(with_keys(site(), "domains.campus", "sensor_groups.c.enabled = false"))
    assert (status(harness).assignment["c"], states(harness)["c"]) == ([], "disabled")
    for call, message in (
        (harness.zeek.drain("campus", "a"), "operator's token"),
        (harness.admin.drain("campus", "x"), "no sensor group x"),
        (harness.admin.drain("moon", "a"), "no domain moon"),
        (harness.admin.restore("campus", "c"), "c is disabled in the config"),
    ):
        with pytest.raises(m.Refusal, match=message):
            await call
    assert "name one of campus/c, campus/a" in await spillway("sensors drain x", status=1)
    harness.point_switch_at(1)
    await harness.until_state("disconnected")
    assert "has not reached the switch" in await spillway("sensors drain a", status=1)
    harness.point_switch_at(6653)
    await eventually(lambda: not any("output:6" in entry for entry in harness.flows()))


async def ask_watched(stream, name, host=DTN, **options):
    request = bypass(flow(orig_h=host), watched=True, **options)
    await stream.send(m.RequestOp(id=name, shunt=request))
    return await stream.receive()


async def test_a_watched_shunt_pins_its_host_and_ends_when_that_has_to_move(harness, cables):
    await harness.start(site())
    traffic, pinned = connections(), ["192.0.2.2", "192.0.2.3"]
    async with harness.zeek.stream() as stream:
        await stream.receive()
        for host in pinned:
            assert (await ask_watched(stream, host, host)).status == "installed"
        await harness.zeek.request("unwatched", bypass())
        # Other connections of the same hosts.
        traffic = [(replace(packet, src_port=2, dst_port=2), size) for packet, size in traffic]
        listening = asyncio.create_task(stream.receive())
        async with cables.flowing(traffic) as numbers:
            await eventually(lambda: imbalance(cables, numbers, traffic) < 1.2, timeout=120)
        assert not listening.done()
        assert [group_of(harness, conversation(host)[0]) for host in pinned] == ["a", "a"]

        await harness.admin.drain("campus", "a")
        ends = [await listening, await stream.receive()]
        assert {end.id for end in ends} == set(pinned)
        assert all("moved to another sensor" in end.reason for end in ends)
        late = await ask_watched(stream, "late", pinned[0], watched_for=3600.0)
        assert (late.code, "moved to another sensor" in late.reason) == ("conflict", True)
    assert [shunt.id for shunt in await harness.admin.shunts()] == ["unwatched"]
    assert not any(re.search(r"=192\.0\.2\.[23],", entry) for entry in harness.shunt_flows())


async def test_a_watched_shunt_ends_when_the_last_sensor_loses_its_port(harness, cables):
    await harness.start(site())
    for group in "bc":
        await harness.admin.drain("campus", group)
    async with harness.zeek.stream() as stream:
        await stream.receive()
        assert (await ask_watched(stream, "a")).status == "installed"
        cables.plug(6, "down")
        assert "or to none" in (await harness.ended("zeek", "a")).reason
    assert group_of(harness) == "a"


@BOTH_VERSIONS
async def test_a_mirrored_bypass_follows_when_its_group_leaves(harness, cables, protocols):
    harness.protocols = protocols
    toml = sites.with_keys(
        site(), "switches.border", f"allow_syn = {str('10' in protocols).lower()}"
    )
    await harness.start(toml.replace('interval = "1s"', 'interval = "1h"'))
    await harness.zeek.request("a", bypass(mirror=True))
    await cables.until_it_reaches(OUT, {WAN, 6, 8})
    cables.plug(6, "down")
    await eventually(lambda: group_of(harness) != "a")
    await cables.until_it_reaches(OUT, {WAN, *GROUPS[group_of(harness)]})
    await cables.until_it_reaches(IN, {1, *GROUPS[group_of(harness)]})


@pytest.mark.usefixtures("no_samples")
async def test_a_step_that_the_switch_refuses_is_undone_reported_and_tried_again(harness, cables):
    await harness.start(site())
    await cables.until_it_reaches(OUT, {FIREWALL_IN, 6, 8})
    before, traffic = harness.flows(), connections()
    limit = f"--id=@t create Flow_Table flow_limit={len(before) + 4} overflow_policy=refuse"
    run("ovs-vsctl", "--", *limit.split(), "--", "set", "bridge", "border", "flow_tables:0=@t")
    async with cables.flowing(traffic) as numbers:
        await eventually(lambda: "switch refused a change" in (status(harness).problem or ""), 60)
        await eventually(
            lambda: len(harness.packet_flows()) == len(harness.switches["border"].table)
        )
        # Leaving a group takes no room.
        await harness.admin.drain("campus", "c")
        await eventually(lambda: not any("output:9" in entry for entry in harness.flows()))
        await harness.admin.restore("campus", "c")
        run("ovs-vsctl", "clear", "bridge", "border", "flow_tables")
        await eventually(lambda: imbalance(cables, numbers, traffic) < 1.2, timeout=120)
    await assert_none_lost(cables, numbers)
    assert status(harness).problem is None


@pytest.mark.parametrize(
    ("client", "sensor", "body", "http", "message"),
    [
        ("zeek", "zeek-1", '{"load": -0.1}', 400, "load: Input should be greater than or equal"),
        ("zeek", "zeek-1", '{"load": 80}', 400, "load: Input should be less than or equal to 1"),
        ("zeek", "zeek-1", '{"load": NaN}', 400, "load: Input should be a finite number"),
        ("zeek", "zeek-1", '{"load": "high"}', 400, "load: Input should be a valid number"),
        ("zeek", "zeek-1", '{"load": 0, "dropped": -1}', 400, "dropped: Input should be greater"),
        ("zeek", "zeek-9", '{"load": 0.5}', 404, "there is no sensor zeek-9"),
        ("viewer", "zeek-1", '{"load": 0.5}', 403, "only read"),
        ("other", "zeek-1", '{"load": 0.5}', 403, "zeek-1 is not among this client's sensors"),
    ],
)
async def test_a_bad_load_is_refused_by_name(harness, client, sensor, body, http, message):
    await harness.start(with_keys(sites.TOML, "clients.other", 'sensors = ["zeek-2"]'))
    headers = {"Authorization": f"Bearer {sites.token_of(client)}"}
    url = f"{DEFAULT_URL}/api/v1/sensors/{sensor}/load"
    async with aiohttp.request("PUT", url, data=body, headers=headers) as response:
        assert response.status == http
        assert message in (await response.json())["reason"]
    assert {sensor.load for group in status(harness).groups for sensor in group.sensors} == {None}


async def test_status_names_a_link_that_nothing_stands_in_for(harness, cables):
    await harness.start()
    for port in (3, 4, 7):
        cables.plug(port, "down")
    both = "these ports are down: 3 (wan_port), 4 (firewall.lan_port)"
    await eventually(lambda: status(harness).problem == both)
    for port in (3, 4):
        cables.plug(port, "up")
    await eventually(lambda: status(harness).problem is None)
