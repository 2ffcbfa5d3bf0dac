"""A stepped clock, a full disk, a full table, a stalled switch and altered entries, one by one."""

import os
import re
import sqlite3
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

from spillway.api.holds import HoldRequest
from spillway.api.messages import Refusal
from spillway.util import clock
from spillway_lab.processes import run
from support.sites import block, bypass, flow
from support.waiting import eventually

pytestmark = pytest.mark.lab

DAY = 86400
# With this setting, no reading of the table repairs it during a test.
NO_POLLS = '[openflow]\npoll_interval = "1h"\n'


def step_clock(monkeypatch, seconds):
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + seconds)


async def ids(harness):
    return sorted(shunt.id for shunt in await harness.admin.shunts())


def seconds_left(harness, shunt_id):
    (live,) = (x for key, x in harness.controller.shunts.active.items() if key.id == shunt_id)
    return live.deadline - time.monotonic()


async def hold(harness, target="192.0.2.99/32"):
    return await harness.admin.hold("h", HoldRequest(target=target, duration=600, reason="test"))


@pytest.mark.parametrize("step", [-DAY, DAY])
async def test_a_clock_stepped_across_a_restart_moves_no_deadline(harness, monkeypatch, step):
    await harness.start()
    await harness.zeek.request("pass", bypass(lifetime=600))
    await harness.admin.request("stop", block(lifetime=600))
    await hold(harness)
    before = {name: time.monotonic() + seconds_left(harness, name) for name in ("pass", "stop")}
    await harness.stop()
    step_clock(monkeypatch, step)
    restarted = time.monotonic()
    await harness.start()
    for name, deadline in before.items():
        assert time.monotonic() + seconds_left(harness, name) < restarted + 600
        assert time.monotonic() + seconds_left(harness, name) == pytest.approx(deadline, abs=1)
    assert list(harness.controller.shunts.holds.placed) == ["h"]


async def test_after_a_reboot_a_clock_gone_back_ends_bypasses_and_keeps_blocks(
    harness, monkeypatch
):
    await harness.start()
    await harness.zeek.request("pass", bypass(lifetime=600))
    await harness.admin.request("stop", block(lifetime=600))
    await harness.stop()
    monkeypatch.setattr(clock, "_boot", lambda: "another boot")
    await harness.start()
    assert await ids(harness) == ["pass", "stop"]
    await harness.stop()
    step_clock(monkeypatch, -DAY)
    await harness.start()
    assert "the clock has gone back" in (await harness.zeek.get("pass")).reason
    assert await ids(harness) == ["stop"]
    assert 500 < seconds_left(harness, "stop") <= 600


def top_up(disk):
    with (disk / "filler").open("ab", buffering=0) as filler, suppress(OSError):
        for _ in range(16):
            filler.write(bytes(1 << 20))


def fill(disk):
    with closing(sqlite3.connect(disk / "spillway.db")) as store:
        store.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    top_up(disk)


async def test_ends_and_holds_outlast_restarts_on_a_full_disk(harness, small_disk):
    await harness.start()
    await harness.zeek.request("revoked", bypass())
    await harness.zeek.request("kept", bypass(flow(1)))
    await harness.admin.request("stop", block(permanent=True))
    fill(small_disk)
    with pytest.raises(Refusal, match="store failed"):
        await harness.zeek.request("new", bypass(flow(2)))
    await harness.admin.revoke("revoked", client="zeek", reason="wrong directory")
    await hold(harness)
    for still_full in (True, True, False):
        await harness.stop()
        top_up(small_disk) if still_full else (small_disk / "filler").unlink()
        await harness.start()
        assert await ids(harness) == ["kept", "stop"]
        assert (await harness.zeek.get("revoked")).reason == "revoked by admin: wrong directory"
        assert not any("tp_src=40000" in entry for entry in harness.flows())
        holds = harness.controller.shunts.holds
        assert (list(holds.placed), len(holds.revokes)) == (["h"], 1)
    assert not (small_disk / "spillway.db.spare").read_bytes().strip(b"\0")
    with closing(sqlite3.connect(small_disk / "spillway.db")) as store:
        ends = store.execute("SELECT actor, id FROM audit WHERE event = 'ended'").fetchall()
    assert ends == [("admin", "revoked")]


async def test_blocks_holds_and_revokes_are_confirmed_only_once_on_the_disk(harness, monkeypatch):
    await harness.start()
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(Path(f"/dev/fd/{fd}").readlink()))
    for name in "ab":
        await harness.zeek.request(name, bypass(flow(ord(name))))
    assert not synced
    assert (await harness.admin.request("stop", block())).confirmed
    assert (await harness.zeek.revoke("a")).confirmed
    assert (await hold(harness)).confirmed
    assert synced == [harness.folder / "spillway.db-wal"] * 3

    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    assert not (await harness.admin.renew("stop", 60)).confirmed
    assert not (await harness.zeek.revoke("b")).confirmed
    assert not (await hold(harness)).confirmed


async def test_a_renewal_that_is_refused_leaves_the_old_timeout(harness, small_disk):
    await harness.start(settings=NO_POLLS)
    await harness.zeek.request("pass", bypass(lifetime=600))
    fill(small_disk)
    with pytest.raises(Refusal, match="store failed"):
        await harness.zeek.renew("pass", 6000)
    await eventually(lambda: max(harness.timeouts()) <= 600)


@contextmanager
def table_of(size):
    limit = f"--id=@t create Flow_Table flow_limit={size} overflow_policy=refuse"
    run("ovs-vsctl", "--", *limit.split(), "--", "set", "bridge", "border", "flow_tables:0=@t")
    yield
    run("ovs-vsctl", "clear", "bridge", "border", "flow_tables")


def drops(harness):
    return sum(entry.endswith("actions=drop") for entry in harness.shunt_flows())


async def take_the_blocks_room(harness):
    await harness.stop()
    harness.ovs.ofctl("del-flows", "border", "ip,nw_src=198.51.100.66")
    others = (f"cookie=0x77,priority=1,udp,tp_dst={n},actions=drop" for n in range(3))
    harness.ovs.ofctl("add-flows", "border", "-", stdin="\n".join(others))
    await harness.start()


@pytest.mark.usefixtures("no_samples")
async def test_in_a_full_table_the_bypass_nearest_its_end_gives_way_to_a_block(harness):
    await harness.start()
    await harness.admin.request("stop", block(permanent=True))
    await harness.zeek.request("long", bypass(flow(1), lifetime=900))
    await harness.zeek.request("short", bypass(flow(2), lifetime=600))
    with table_of(len(harness.flows())):
        await take_the_blocks_room(harness)
        await eventually(lambda: drops(harness) == 6)
        assert (
            "blocks and default paths come first" in (await harness.ended("zeek", "short")).reason
        )
        assert await ids(harness) == ["long", "stop"]


@pytest.mark.usefixtures("no_samples")
async def test_no_new_bypass_is_tried_while_a_block_waits_for_room(harness):
    await harness.start()
    await harness.admin.request("stop", block(permanent=True))
    with table_of(len(harness.flows()) - 3):
        harness.ovs.ofctl("del-flows", "border", "ip,nw_src=198.51.100.66")
        await harness.until_state("degraded")
        with pytest.raises(Refusal, match="blocks or default paths wait"):
            await harness.zeek.request("pass", bypass())
    await harness.until_state("ready")
    assert drops(harness) == 6
    assert (await harness.zeek.request("pass", bypass())).status == "installed"


@pytest.mark.parametrize(
    ("old", "new", "removed"),
    [
        ("priority=7032", "priority=1", True),
        ("198.51.100.66", "198.51.100.67", True),
        ("198.51.100.66", "0.0.0.0/1", False),
    ],
    ids=["priority", "match", "second entry"],
)
async def test_an_entry_that_is_moved_under_its_own_cookie_is_put_back(harness, old, new, removed):
    await harness.start()
    await harness.admin.request("stop", block(permanent=True))
    before, entry = harness.flows(), harness.shunt_flows()[0]
    cookie = re.search(r"cookie=(\w+)", entry)[1]
    await eventually(lambda: int(cookie, 16) in harness.switches["border"].table.matches)
    steps = [f"delete cookie={cookie}/-1"] * removed + [f"add {entry.replace(old, new)}"]
    harness.ovs.ofctl("add-flows", "border", "-", stdin="\n".join(steps))
    assert harness.flows() != before
    await eventually(lambda: harness.flows() == before)
