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
from support.rig import eventually
from support.sites import block, bypass, flow

pytestmark = pytest.mark.lab

DAY = 86400
# With this setting, no reading of the table repairs it during a test.
NO_POLLS = '[openflow]\npoll_interval = "1h"\n'


def step_clock(monkeypatch, seconds):
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + seconds)


async def ids(rig):
    return sorted(shunt.id for shunt in await rig.admin.shunts())


def seconds_left(rig, shunt_id):
    (live,) = (x for key, x in rig.controller.shunts.active.items() if key.id == shunt_id)
    return live.deadline - time.monotonic()


async def hold(rig, target="192.0.2.99/32"):
    return await rig.admin.hold("h", HoldRequest(target=target, duration=600, reason="test"))


@pytest.mark.parametrize("step", [-DAY, DAY])
async def test_a_clock_stepped_across_a_restart_moves_no_deadline(rig, monkeypatch, step):
    await rig.start()
    await rig.zeek.request("pass", bypass(lifetime=600))
    await rig.admin.request("stop", block(lifetime=600))
    await hold(rig)
    before = {name: time.monotonic() + seconds_left(rig, name) for name in ("pass", "stop")}
    await rig.stop()
    step_clock(monkeypatch, step)
    restarted = time.monotonic()
    await rig.start()
    for name, deadline in before.items():
        assert time.monotonic() + seconds_left(rig, name) < restarted + 600
        assert time.monotonic() + seconds_left(rig, name) == pytest.approx(deadline, abs=1)
    assert list(rig.controller.shunts.holds.placed) == ["h"]


async def test_after_a_reboot_a_clock_gone_back_ends_bypasses_and_keeps_blocks(rig, monkeypatch):
    await rig.start()
    await rig.zeek.request("pass", bypass(lifetime=600))
    await rig.admin.request("stop", block(lifetime=600))
    await rig.stop()
    monkeypatch.setattr(clock, "_boot", lambda: "another boot")
    await rig.start()
    assert await ids(rig) == ["pass", "stop"]
    await rig.stop()
    step_clock(monkeypatch, -DAY)
    await rig.start()
    assert "the clock has gone back" in (await rig.zeek.get("pass")).reason
    assert await ids(rig) == ["stop"]
    assert 500 < seconds_left(rig, "stop") <= 600


def top_up(disk):
    with (disk / "filler").open("ab", buffering=0) as filler, suppress(OSError):
        for _ in range(16):
            filler.write(bytes(1 << 20))


def fill(disk):
    with closing(sqlite3.connect(disk / "spillway.db")) as store:
        store.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    top_up(disk)


async def test_ends_and_holds_outlast_restarts_on_a_full_disk(rig, small_disk):
    await rig.start()
    await rig.zeek.request("revoked", bypass())
    await rig.zeek.request("kept", bypass(flow(1)))
    await rig.admin.request("stop", block(permanent=True))
    fill(small_disk)
    with pytest.raises(Refusal, match="store failed"):
        await rig.zeek.request("new", bypass(flow(2)))
    await rig.admin.revoke("revoked", client="zeek", reason="wrong directory")
    await hold(rig)
    for still_full in (True, True, False):
        await rig.stop()
        top_up(small_disk) if still_full else (small_disk / "filler").unlink()
        await rig.start()
        assert await ids(rig) == ["kept", "stop"]
        assert (await rig.zeek.get("revoked")).reason == "revoked by admin: wrong directory"
        assert not any("tp_src=40000" in entry for entry in rig.flows())
        holds = rig.controller.shunts.holds
        assert (list(holds.placed), len(holds.revokes)) == (["h"], 1)
    assert not (small_disk / "spillway.db.spare").read_bytes().strip(b"\0")
    with closing(sqlite3.connect(small_disk / "spillway.db")) as store:
        ends = store.execute("SELECT actor, id FROM audit WHERE event = 'ended'").fetchall()
    assert ends == [("admin", "revoked")]


async def test_blocks_holds_and_revokes_are_confirmed_only_once_on_the_disk(rig, monkeypatch):
    await rig.start()
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(Path(f"/dev/fd/{fd}").readlink()))
    for name in "ab":
        await rig.zeek.request(name, bypass(flow(ord(name))))
    assert not synced
    assert (await rig.admin.request("stop", block())).confirmed
    assert (await rig.zeek.revoke("a")).confirmed
    assert (await hold(rig)).confirmed
    assert synced == [rig.folder / "spillway.db-wal"] * 3

    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    assert not (await rig.admin.renew("stop", 60)).confirmed
    assert not (await rig.zeek.revoke("b")).confirmed
    assert not (await hold(rig)).confirmed


async def test_a_renewal_that_is_refused_leaves_the_old_timeout(rig, small_disk):
    await rig.start(settings=NO_POLLS)
    await rig.zeek.request("pass", bypass(lifetime=600))
    fill(small_disk)
    with pytest.raises(Refusal, match="store failed"):
        await rig.zeek.renew("pass", 6000)
    await eventually(lambda: max(rig.timeouts()) <= 600)


@contextmanager
def table_of(size):
    limit = f"--id=@t create Flow_Table flow_limit={size} overflow_policy=refuse"
    run("ovs-vsctl", "--", *limit.split(), "--", "set", "bridge", "border", "flow_tables:0=@t")
    yield
    run("ovs-vsctl", "clear", "bridge", "border", "flow_tables")


def drops(rig):
    return sum(entry.endswith("actions=drop") for entry in rig.shunt_flows())


async def take_the_blocks_room(rig):
    await rig.stop()
    rig.ovs.ofctl("del-flows", "border", "ip,nw_src=198.51.100.66")
    others = (f"cookie=0x77,priority=1,udp,tp_dst={n},actions=drop" for n in range(3))
    rig.ovs.ofctl("add-flows", "border", "-", stdin="\n".join(others))
    await rig.start()


async def test_in_a_full_table_the_bypass_nearest_its_end_gives_way_to_a_block(rig):
    await rig.start()
    await rig.admin.request("stop", block(permanent=True))
    await rig.zeek.request("long", bypass(flow(1), lifetime=900))
    await rig.zeek.request("short", bypass(flow(2), lifetime=600))
    with table_of(len(rig.flows())):
        await take_the_blocks_room(rig)
        await eventually(lambda: drops(rig) == 6)
        assert "blocks and default paths come first" in (await rig.ended("zeek", "short")).reason
        assert await ids(rig) == ["long", "stop"]


async def test_no_new_bypass_is_tried_while_a_block_waits_for_room(rig):
    await rig.start()
    await rig.admin.request("stop", block(permanent=True))
    with table_of(len(rig.flows()) - 3):
        rig.ovs.ofctl("del-flows", "border", "ip,nw_src=198.51.100.66")
        await rig.until_state("degraded")
        with pytest.raises(Refusal, match="blocks or default paths wait"):
            await rig.zeek.request("pass", bypass())
    await rig.until_state("ready")
    assert drops(rig) == 6
    assert (await rig.zeek.request("pass", bypass())).status == "installed"


@pytest.mark.parametrize(
    ("old", "new", "removed"),
    [
        ("priority=7032", "priority=1", True),
        ("198.51.100.66", "198.51.100.67", True),
        ("198.51.100.66", "0.0.0.0/1", False),
    ],
    ids=["priority", "match", "second entry"],
)
async def test_an_entry_that_is_moved_under_its_own_cookie_is_put_back(rig, old, new, removed):
    await rig.start()
    await rig.admin.request("stop", block(permanent=True))
    before, entry = rig.flows(), rig.shunt_flows()[0]
    cookie = re.search(r"cookie=(\w+)", entry)[1]
    await eventually(lambda: int(cookie, 16) in rig.switches["border"].table.matches)
    steps = [f"delete cookie={cookie}/-1"] * removed + [f"add {entry.replace(old, new)}"]
    rig.ovs.ofctl("add-flows", "border", "-", stdin="\n".join(steps))
    assert rig.flows() != before
    await eventually(lambda: rig.flows() == before)
