"""Today's controller takes over an earlier version's store and switches while traffic flows."""

import time
from dataclasses import replace
from ipaddress import ip_address

import pytest

from compatibility import versions
from compatibility.deployment import deployed, flow
from compatibility.recordings import differences
from compatibility.workload import SHUNTS
from support.model import Packet
from support.waiting import eventually

pytestmark = pytest.mark.lab

BYPASSED = Packet(1, src=ip_address("192.0.2.10"), dst=ip_address("198.51.100.20"))
ORDINARY = replace(BYPASSED, src_port=39999)
# The ports that each packet must come out of. The last is not blocked, since the sender waits for
# it after each round.
TRAFFIC = {
    replace(BYPASSED, dst=ip_address("198.51.100.66")): set(),
    replace(BYPASSED, src_port=40010): set(),
    ORDINARY: {4, 6, 8},
    ORDINARY.answer(3): {5, 6, 8},
    replace(BYPASSED, src_port=40005): {4},
    replace(BYPASSED, src=ip_address("192.0.2.20"), src_port=5201): {3},
    replace(ORDINARY, in_port=11, src=ip_address("203.0.113.5")): {13},
    BYPASSED.answer(3): {1},
    BYPASSED: {3},
}
# These parts of a shunt follow from the traffic.
MEASURED = "rate", "bytes_out", "bytes_in"


async def fill(site):
    """Give the controller something of each kind that its store keeps."""
    await site.connect_members()
    for name, (client, request) in SHUNTS.items():
        await site.must("PUT", f"/shunts/{name}", request, client)
    await site.must("PUT", "/shunts/over", {"action": "bypass", "match": flow(41000)}, "zeek")
    await site.must("DELETE", "/shunts/over?client=zeek&reason=wrong")
    await site.must("PUT", "/holds/incident", {"target": "192.0.2.99", "duration": 3600})
    await site.must("PUT", "/domains/campus/groups/b/drain")
    await site.must("PUT", "/domains/annex/members/fw2/drain")


async def stored(site):
    """Return what the controller says of all that its store keeps."""

    def rounded(value):
        """A controller works out a deadline anew from the time that is left."""
        if isinstance(value, dict):
            return {key: rounded(each) for key, each in value.items() if key not in MEASURED}
        if isinstance(value, list):
            return [rounded(each) for each in value]
        return pytest.approx(value, abs=1) if isinstance(value, float) else value

    campus, annex = await site.domain("campus"), await site.domain("annex")
    answers = {path: await site.get(path) for path in ("/history", "/holds", "/audit?actor=admin")}
    answers["assignment"] = campus["assignment"]
    answers["groups"] = {group["name"]: group["state"] for group in campus["groups"]}
    answers["slots"] = {member["name"]: member["slots"] for member in annex["cluster"]["members"]}
    answers["fw2"] = annex["cluster"]["members"][1]["state"]
    return answers, rounded(answers)


async def bypassed_bytes(site):
    return (await site.get("/shunts/exact?client=zeek"))["shunt"]["bytes_out"]


@pytest.mark.parametrize("commit", [versions.RELEASED, versions.BEFORE_REDESIGN])
async def test_an_upgrade_changes_no_entry_and_loses_no_packet(tmp_path, commit):
    old = versions.export(commit, tmp_path / "old")
    new = versions.under_test(tmp_path / "new")
    async with deployed(tmp_path) as site:
        await site.start(old)
        await fill(site)
        site.ovs.empty_cache()
        async with site.cables.flowing([(packet, 200) for packet in TRAFFIC]) as numbers:
            counted = await eventually(lambda: bypassed_bytes(site))
            _, expected = await stored(site)
            before, groups, read_at = site.entries(), site.groups(), time.monotonic()
            await site.stop()
            sent_before = len(numbers)
            await site.start(new)
            assert len(numbers) > sent_before

            # Counts that grow twice show that the controller has read its table again since.
            for _ in range(2):
                counted = await grown(site, counted)
            elapsed, after = time.monotonic() - read_at, site.entries()
            found, _ = await stored(site)
        await site.cables.fate(BYPASSED)

        wrong = [n for n in numbers if site.cables.arrivals[n] != TRAFFIC[site.cables.sent[n]]]
        assert [(site.cables.sent[n], site.cables.arrivals[n]) for n in wrong[:5]] == []
        assert sorted(before.keys() - after.keys()) == []
        added = after.keys() - before.keys()
        if commit == versions.RELEASED:
            # The release did not yet mark the tables. The mark is one entry in each switch.
            marks = {entry for entry in added if "cookie=0x5352" in entry}
            assert sorted(mark.split(":")[0] for mark in marks) == ["border", "old"]
            added -= marks
        assert sorted(added) == []
        # An entry that is written again starts its age from 0.
        assert [entry for entry, age in before.items() if after[entry] < age + elapsed - 0.01] == []
        assert site.groups() == groups
        assert list(differences(expected, found)) == []

        # The new controller can also remove what the old one installed.
        await site.must("DELETE", "/shunts/exact", client="zeek")
        await site.cables.until_it_reaches(BYPASSED, TRAFFIC[ORDINARY])


async def grown(site, counted):
    async def more():
        now = await bypassed_bytes(site)
        return now > counted and now

    return await eventually(more)
