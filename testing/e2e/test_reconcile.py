"""Restarts, reconnects, other programs' entries, and peers that are not our switch."""

import asyncio
import signal
import struct

import pytest

from spillway.api.messages import Refusal
from spillway.config.load import ConfigConflict
from spillway_lab.processes import run
from support import sites
from support.harness import SETTINGS
from support.sites import block, bypass, flow, with_keys
from support.waiting import eventually

pytestmark = pytest.mark.lab

FOREIGN = "cookie=0x77,priority=9000,udp,tp_dst=9,actions=drop"
HELLO = struct.pack("!BBHI", 4, 0, 8, 1)


def without_timeouts(flows):
    return sorted(" ".join(w for w in flow.split() if "timeout" not in w) for flow in flows)


async def populate(harness, toml=sites.TOML):
    await harness.start(toml)
    harness.ovs.ofctl("add-flow", "border", FOREIGN)
    await harness.zeek.request("pass", bypass())
    await harness.admin.request("stop", block(permanent=True))
    return without_timeouts(harness.flows())


async def test_a_restart_touches_nothing(harness, caplog):
    await populate(harness)
    before = harness.flows()
    await harness.stop()
    caplog.set_level("INFO")
    await harness.start()
    assert harness.flows() == before
    assert "added 0 entries, deleted 0" in caplog.text
    assert [shunt.id for shunt in await harness.admin.shunts()] == ["stop", "pass"]


async def test_a_switch_that_comes_back_empty_gets_every_shunt_again(harness):
    before = await populate(harness)
    harness.point_switch_at(1)
    await harness.until_state("disconnected")
    harness.ovs.ofctl("del-flows", "border")
    harness.ovs.ofctl("add-flow", "border", FOREIGN)
    harness.point_switch_at(6653)
    await harness.until_state("ready")
    assert without_timeouts(harness.flows()) == before
    assert not (await harness.zeek.get("pass")).shunt.bytes_complete


async def test_entries_that_are_deleted_altered_or_added_in_our_name_are_put_right(harness):
    before = await populate(harness)
    harness.ovs.ofctl("del-flows", "border", "ip,nw_src=198.51.100.66")
    harness.ovs.ofctl("mod-flows", "border", "in_port=5,actions=drop")
    harness.ovs.ofctl(
        "add-flow", "border", "cookie=0x5350000000000001,priority=4500,in_port=3,actions=1"
    )
    await eventually(lambda: without_timeouts(harness.flows()) == before)


async def test_while_the_switch_is_away_a_request_is_refused_and_a_revoke_waits_for_it(harness):
    await populate(harness)
    harness.point_switch_at(1)
    await harness.until_state("disconnected")
    with pytest.raises(Refusal, match="switch border is disconnected"):
        await harness.zeek.request("new", bypass(flow(1)))
    assert not (await harness.zeek.revoke("pass")).confirmed
    assert any("tp_src=40000" in entry for entry in harness.flows())
    harness.point_switch_at(6653)
    await harness.until_state("ready")
    assert not any("tp_src=40000" in entry for entry in harness.flows())


async def test_a_switch_that_stalls_is_dropped_and_the_request_leaves_nothing(harness):
    await harness.start(settings=SETTINGS + 'timeout = "2s"\n')
    harness.ovs.switch.process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(Refusal, match="no reply for 2 s"):
            await harness.zeek.request("a", bypass())
    finally:
        harness.ovs.switch.process.send_signal(signal.SIGCONT)
    await harness.until_state("ready")
    await eventually(lambda: harness.shunt_flows() == [])


async def test_a_restart_ends_what_the_new_config_forbids_and_moves_the_default_paths(harness):
    await populate(harness)
    await harness.stop()
    toml = with_keys(sites.TOML, "domains.campus", 'never_bypass = ["198.51.100.20"]')
    await harness.start(toml.replace("wan_port = 3", "wan_port = 9"))
    assert "no longer allows it" in (await harness.zeek.get("pass")).reason
    assert not any("in_port=3" in entry or "output:3" in entry for entry in harness.flows())
    assert all(entry.endswith("actions=drop") for entry in harness.shunt_flows())
    assert any("in_port=9" in entry for entry in harness.shunt_flows())


async def test_renaming_a_domain_does_not_lift_its_blocks(harness):
    await populate(harness)
    await harness.stop()
    with pytest.raises(ConfigConflict, match="admin/stop, in domain campus"):
        await harness.start(sites.TOML.replace("domains.campus", "domains.main"))
    await harness.start()
    assert [shunt.id for shunt in await harness.admin.shunts()] == ["stop", "pass"]


@pytest.mark.usefixtures("no_samples")
async def test_a_switch_too_small_for_its_shunts_keeps_the_blocks_and_says_so(harness):
    await populate(harness)
    harness.point_switch_at(1)
    await harness.until_state("disconnected")
    limit = (
        f"--id=@t create Flow_Table flow_limit={len(harness.flows()) - 3} overflow_policy=refuse"
    )
    harness.ovs.ofctl("del-flows", "border")
    run("ovs-vsctl", "--", *limit.split(), "--", "set", "bridge", "border", "flow_tables:0=@t")
    harness.point_switch_at(6653)
    assert "the switch refused it" in (await harness.ended("zeek", "pass")).reason
    await eventually(
        lambda: [e.endswith("actions=drop") for e in harness.shunt_flows()] == [True] * 6
    )


def features_reply(dpid):
    return struct.pack("!BBHIQ16x", 4, 6, 32, 2, dpid)


@pytest.mark.parametrize(
    ("source", "data", "reason"),
    [
        ("127.0.0.1", b"GET / HTTP/1.1\r\n\r\n", "not an OpenFlow hello"),
        ("127.0.0.1", struct.pack("!BBHI", 2, 0, 8, 1), "offers neither OpenFlow 1.3 nor 1.0"),
        ("127.0.0.1", features_reply(1), "not an OpenFlow hello"),
        ("127.0.0.1", HELLO + struct.pack("!BBHI", 4, 6, 8, 2), "cut short"),
        (
            "127.0.0.1",
            HELLO + features_reply(0xBAD),
            "no switch in the config has datapath id 0000000000000bad",
        ),
        ("127.0.0.1", HELLO + features_reply(1), "switch border is already connected"),
        ("127.0.0.2", HELLO + features_reply(1), "must connect from 127.0.0.1"),
        ("127.0.0.1", b"", "no reply for 2 s"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_malformed_or_unknown_peer_is_dropped_and_the_switch_carries_on(
    harness, caplog, source, data, reason
):
    toml = with_keys(sites.TOML, "switches.border", 'address = "127.0.0.1"')
    await harness.start(toml, settings=SETTINGS + 'timeout = "2s"\n')
    connection = harness.switches["border"].connection
    reader, writer = await asyncio.open_connection("127.0.0.1", 6653, local_addr=(source, 0))
    _hello = await reader.readexactly(16)
    if data.startswith(HELLO):
        writer.write(HELLO)
        _features_request = await reader.readexactly(8)
    writer.write(data.removeprefix(HELLO))
    await eventually(lambda: reason in caplog.text)
    writer.close()
    assert (await harness.zeek.request("a", bypass())).status == "installed"
    assert harness.switches["border"].connection is connection
