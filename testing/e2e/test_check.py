"""`spillway check`: the preview, the probe and the boot file, against Open vSwitch."""

import asyncio
import json
import re
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path

import pytest

from spillway.api.messages import Refusal
from spillway.backends.openflow import v1_3
from spillway.config.load import load
from spillway.inspect.preview import present_of_controller, preview
from spillway.model.shunt import Key
from spillway.storage.spare import End, SpareFile
from spillway_lab.processes import run
from support import sites
from support.cables import conversation
from support.commands import spillway
from support.harness import SETTINGS
from support.sites import block, bypass, flow, with_keys, with_standing
from support.stored_cluster import CLUSTER, NO_GROUPS, store_active_members
from support.waiting import eventually

pytestmark = pytest.mark.lab

OUT, IN = conversation("192.0.2.10")
NEW = with_standing(
    with_keys(sites.TOML, "domains.campus", 'never_bypass = ["198.51.100.21"]')
    .replace("suricata-1 = 8", "suricata-1 = 9")
    .replace(', "2001:db8:1::/49"', ""),
    proto="udp",
)


def write(harness, toml, name="new.toml"):
    (harness.folder / name).write_text(SETTINGS + toml)
    return harness.folder / name


def table(harness):
    """Return the actions of each match in the switch, as the switch prints them."""
    lines = (re.search(r"(priority=\S+) actions=(.*)", line) for line in harness.packet_flows())
    return {line[1]: line[2] for line in lines if line}


def as_printed(harness, entries):
    """Convert Spillway's text for entries to the words that the switch would use."""
    text = "".join(f"{entry['match']} actions={entry['actions']}\n" for entry in entries)
    parsed = run("ovs-ofctl", "-O", "OpenFlow13", "parse-flows", "/dev/stdin", stdin=text)
    return dict(re.findall(r"(priority=\S+) actions=(.*)", parsed))


def groups(harness):
    return sorted(re.findall("group_id.*", harness.ovs.ofctl("dump-groups", "border")))


@pytest.mark.parametrize("protocol", ["OpenFlow13", "OpenFlow10"])
async def test_the_preview_is_what_then_happens(harness, cables, protocol):
    harness.protocols = protocol
    await harness.start()
    await harness.zeek.request("stays", bypass(flow(proto="udp")))
    await harness.zeek.request("ends", bypass(flow(resp_h="198.51.100.21", proto="udp")))
    await harness.admin.request("block", block(permanent=True))
    before, new = table(harness), write(harness, NEW)

    found = json.loads(await spillway(f"check {new} --preview --json", sites.token_of("viewer")))
    text = await spillway(f"check {new} --preview")
    assert "bypass zeek/ends, udp 192.0.2.10:40000 198.51.100.21:50000: the config no" in text
    assert table(harness) == before
    assert len(await harness.admin.shunts()) == 3
    same = await spillway(f"check {harness.folder}/spillway.toml --preview")
    assert f"0 entries added, 0 changed, 0 removed, {len(before)} unchanged" in same

    if protocol == "OpenFlow10":
        assert await harness.reload(NEW)
        await harness.until_state("ready")
    else:
        await harness.stop()
        files = {path: path.read_bytes() for path in harness.folder.iterdir()}
        offline = await spillway(
            f"check {new} --against {harness.folder}/spillway.toml", token=None
        )
        assert offline == text
        assert {path: path.read_bytes() for path in harness.folder.iterdir()} == files
        await harness.start(NEW)

    after, changes = table(harness), found["switches"]["border"]
    really = {
        "added": {match: after[match] for match in after.keys() - before.keys()},
        "changed": {m: after[m] for m in after.keys() & before.keys() if after[m] != before[m]},
        "removed": {match: before[match] for match in before.keys() - after.keys()},
    }
    assert all(really.values())
    for kind, entries in really.items():
        assert as_printed(harness, changes[kind]) == entries, kind
    [ending] = found["ending"]
    assert ending["reason"] == (await harness.zeek.get("ends")).reason
    assert {shunt.id for shunt in await harness.admin.shunts()} == {"stays", "block"}


async def test_the_preview_of_a_cluster_that_takes_to_groups(harness, cables):
    await store_active_members(harness)
    await harness.start(NO_GROUPS)
    before = table(harness)
    found = json.loads(await spillway(f"check {write(harness, CLUSTER)} --preview --json"))
    changes = found["switches"]["border"]
    assert await harness.reload(CLUSTER)
    await harness.until_state("ready")
    assert [f"{g['match']},bucket=actions={g['actions']}" for g in changes["added"]] == groups(
        harness
    )
    assert changes["changed"]
    assert before | as_printed(harness, changes["changed"]) == table(harness)


async def test_the_preview_tells_churn_from_loss(harness, cables):
    await harness.start()
    await harness.admin.request("block", block(permanent=True))
    await harness.zeek.request("goes", bypass())
    present = await present_of_controller(harness.admin)
    await harness.zeek.revoke("goes")
    await harness.zeek.request("comes", bypass(flow(1)))
    found = await preview(load(harness.folder / "spillway.toml"), present)
    changes = found.switches["border"]
    assert (changes.added, changes.changed, changes.removed, found.ending) == ([], [], [], [])

    moved = write(harness, '[store]\npath = "other.db"\n' + sites.TOML.replace('"01"', '"02"'))
    text = await spillway(f"check {moved} --preview")
    assert re.search("block admin/block.*other.db lacks it", text)
    assert "border (0000000000000001) is not in the new config" in text
    renamed = write(harness, sites.TOML.replace("domains.campus", "domains.other"))
    assert "the store has blocks" in await spillway(f"check {renamed} --preview", status=1)


async def probed(harness, toml, status):
    report = json.loads(
        await spillway(f"check {write(harness, toml)} --probe --json", status=status)
    )
    findings = report["switches"]["border"]["findings"]
    return {each["capability"]: each["works"] for each in findings}, report


async def test_a_probe_touches_no_traffic_and_leaves_nothing(harness, cables):
    await store_active_members(harness)
    await harness.start(CLUSTER)
    before, connection = (harness.flows(), groups(harness)), harness.switches["border"].connection
    # The second has the address that the probe's entries name.
    packets = [OUT, replace(OUT, dst=ip_address("240.0.0.1"), src_port=9, dst_port=9), IN]
    fates = {packet: await cables.fate(packet) for packet in packets}
    async with cables.flowing([(packet, 200) for packet in packets]) as numbers:
        rates = harness.switches["border"].table.rates
        await eventually(lambda: any(map(rates.count, rates.cookies())))
        works, report = await probed(harness, NO_GROUPS, status=1)
    await cables.fate(OUT)
    assert all(cables.arrivals[n] == fates[cables.sent[n]] for n in numbers)
    assert set(works.values()) == {True}
    assert works.keys() >= {"ipv6", "tcp_flags", "port_masks", "groups", "timeouts", "bundles"}
    # Only the ports of the two spare members are down, since they are not cabled.
    assert [re.search(r"no port (\d+)", e)[1] for e in report["errors"]] == ["22", "32", "23", "33"]
    assert report["switches"]["border"]["hints"] == [
        "the switch has what switches.border.groups = false turns off"
    ]
    assert (harness.flows(), groups(harness)) == before
    assert harness.switches["border"].connection is connection
    assert "probed" in (trail := await spillway("audit"))
    assert "admin" in trail


async def test_a_probe_finds_what_openflow_1_0_lacks(harness, cables):
    harness.protocols = "OpenFlow10"
    await harness.start()
    before = harness.flows()
    works, report = await probed(harness, sites.TOML, status=1)
    lacking = {name for name in works if works[name] is False}
    assert lacking == {"ipv6", "tcp_flags", "port_masks", "groups", "bundles"}
    assert works["counters"] is None
    assert report["errors"] == [
        "switch border lacks ipv6, needed by the IPv6 prefixes of domain campus",
        "switch border lacks tcp_flags, needed by TCP bypasses",
    ]
    assert harness.flows() == before


async def test_a_probe_sees_through_a_switch_that_ignores_things(harness, cables, monkeypatch):
    await harness.start()
    before, add = harness.flows(), v1_3.OpenFlow13.add

    def without_masks(self, xid, entry, timeout):
        """Act as a switch that silently drops masks and timeouts."""
        unmasked = replace(entry, match=replace(entry.match, dst_port_mask=None))
        object.__setattr__(unmasked, "cookie", entry.cookie)
        return add(self, xid, unmasked, 0)

    monkeypatch.setattr(v1_3.OpenFlow13, "add", without_masks)
    monkeypatch.setattr("spillway.backends.openflow.trials._EXPIRY_WAIT", 2.0)
    text = await spillway(f"check {harness.folder}/spillway.toml --probe", status=1)
    assert re.search("port_masks +no +it takes such entries, but does not keep them", text)
    assert "lacks timeouts, needed by Spillway" in text
    assert harness.flows() == before


@pytest.mark.usefixtures("no_samples")
async def test_who_may_probe_and_when(harness, cables):
    await harness.start()
    check = f"check {harness.folder}/spillway.toml --probe"
    assert "operator" in await spillway(check, sites.token_of("viewer"), status=1)
    both = await asyncio.gather(
        *(harness.admin.probe("border") for _ in "12"), return_exceptions=True
    )
    assert [each.code for each in both if isinstance(each, Refusal)] == ["conflict"]

    limit = f"flow_limit={len(harness.flows())} overflow_policy=refuse"
    run(
        "ovs-vsctl",
        *f"-- --id=@t create Flow_Table {limit} -- set bridge border flow_tables=0=@t".split(),
    )
    found = {each.capability: each for each in (await harness.admin.probe("border")).findings}
    assert (found["ipv6"].works, found["ipv6"].detail) == (None, "the table is full")

    harness.point_switch_at(1)
    await harness.until_state("disconnected")
    assert "border is disconnected" in await spillway(check, status=1)


async def boot(harness, path):
    """Restart the switch's process, which empties its table, and load the file as it says."""
    harness.ovs.switch.stop()
    (socket := Path("/run/openvswitch/border.mgmt")).unlink(missing_ok=True)
    harness.ovs.switch.start()
    await eventually(socket.exists)
    assert not table(harness)
    command = re.search("ovs-ofctl .*", path.read_text())[0]
    run(*command.replace("BRIDGE", "border").replace("FILE", str(path)).split())


@pytest.mark.parametrize("toml", [sites.TOML, NO_GROUPS, CLUSTER], ids=["one", "cluster", "groups"])
async def test_a_switch_boots_from_the_file(harness, cables, toml, caplog):
    await store_active_members(harness)
    await harness.start(toml)
    await harness.admin.request("for-good", block(permanent=True))
    await harness.admin.request("a-port", block(flow(22, None, "192.0.2.200"), permanent=True))
    wanted = harness.packet_flows(), groups(harness)
    back = [replace(OUT, in_port=5), replace(IN, in_port=4)]
    fates = {packet: await cables.fate(packet) for packet in (OUT, IN, *back)}
    assert all(fates.values())
    await harness.admin.request("for-now", block("198.51.100.67"))
    await harness.zeek.request("bypass", bypass())
    path = harness.folder / "border.flows"
    path.write_text(await spillway(f"check {harness.folder}/spillway.toml --boot-file", token=None))
    await harness.admin.revoke("for-now")
    await harness.zeek.revoke("bypass")
    await harness.stop()

    await boot(harness, path)
    assert (harness.flows(), groups(harness)) == wanted
    for packet, fate in fates.items():
        await cables.until_it_reaches(packet, fate)
    blocked = cables.send(replace(IN, src=ip_address("198.51.100.66")))
    await cables.fate(IN)
    assert not cables.arrivals[blocked]

    caplog.clear()
    with caplog.at_level("INFO"):
        await harness.start(toml)
    assert re.findall("added .*", caplog.text) == ["added 0 entries, deleted 0"]


async def test_a_boot_file_lacks_a_block_that_was_lifted_on_a_full_disk(harness):
    await harness.start()
    await harness.admin.request("kept", block(permanent=True))
    await harness.admin.request("lifted", block("198.51.100.67", permanent=True))
    await harness.stop()
    spare = SpareFile(harness.folder / "spillway.db")
    spare.open()
    assert spare.add(End(key=Key("admin", "lifted"), at=1.0, actor="admin", reason="revoked"))
    made = json.loads(await spillway(f"check {harness.folder}/spillway.toml --boot-file --json"))
    assert made["blocks"] == ["admin/kept"]


async def test_a_boot_file_before_the_first_start(harness):
    toml = with_standing(with_keys(CLUSTER, "domains.campus.cluster", 'when_all_fail = "open"'))
    path = sites.write_site(harness.folder, toml + '[switches.more]\ndpid = "02"\n')
    assert "name one of border, more" in await spillway(f"check {path} --boot-file", status=2)
    made = json.loads(await spillway(f"check {path} --boot-file --switch border --json"))
    assert "no store" in made["warnings"][0]
    assert re.findall(r"bucket=output:(\d+)", made["text"]) == ["4", "5", "8", "9"]
    assert not re.search(r"in_port=1\b.*output:3", made["text"])
    assert not (harness.folder / "spillway.db").exists()
