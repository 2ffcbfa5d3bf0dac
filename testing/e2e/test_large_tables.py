"""What keeps a large table cheap: it is read in slices, and pinned hosts are counted."""

import pytest

from spillway.api.messages import RenewOp, RequestOp, RevokeOp
from spillway.backends.openflow import v1_3
from support.sites import bypass, flow
from support.waiting import eventually

pytestmark = pytest.mark.lab


async def test_slices_miss_nothing_and_count_nothing_twice(harness, monkeypatch, caplog):
    monkeypatch.setattr(v1_3, "_ENTRIES_IN_A_SLICE", 16)
    await harness.start()
    for port in range(40_000, 40_020):
        await harness.zeek.request(f"s{port}", bypass(flow(port)))
    switch = harness.switches["border"]
    assert len(switch.codec.slices(len(switch.table))) >= 8
    foreign = "".join(f"cookie={n},priority=9,udp,tp_dst={n},actions=drop\n" for n in range(70))
    harness.ovs.ofctl("add-flows", "border", "-", stdin=foreign)
    await eventually(lambda: switch.table.foreign_entries == 70)

    caplog.set_level("INFO")
    harness.ovs.ofctl("del-flows", "border", "tcp,tp_src=40007")
    await eventually(lambda: "added" in caplog.text)
    await eventually(lambda: len(harness.shunt_flows()) == 80)
    assert switch.table.foreign_entries == 70

    await harness.stop()
    caplog.clear()
    await harness.start()
    assert "added 0 entries, deleted 0" in caplog.text


async def test_hosts_are_pinned_for_as_long_as_a_watched_shunt_needs_them(harness):
    await harness.start()
    pinned = harness.campus.shunts.pinned_hosts()
    await harness.zeek.request("unwatched", bypass(flow(1)))
    assert not pinned
    async with harness.zeek.stream() as stream:
        await stream.receive()

        async def perform(op):
            await stream.send(op)
            assert (await stream.receive()).type == "outcome"

        for port in (2, 3):
            await perform(RequestOp(id=f"s{port}", shunt=bypass(flow(port), watched=True)))
        await perform(RenewOp(id="s2", lifetime=100.0))
        await perform(RevokeOp(id="s3"))
        assert set(pinned) == {flow().orig_h, flow().resp_h}
        await perform(RevokeOp(id="s2"))
        assert not pinned
