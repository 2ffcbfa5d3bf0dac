"""Background work that fails, and a store that cannot be written, show until they work again."""

import asyncio
import json
from contextlib import suppress

import pytest

from spillway.api import messages as m
from spillway.api.client import Unreachable
from spillway.api.holds import HoldRequest
from spillway.app import controller
from spillway.firewalls.cluster import ClusterManager
from spillway.sensors.balancer import Balancer
from spillway.shunts import domain
from spillway.shunts.service import ShuntService
from spillway.storage.sqlite import SqliteStore
from spillway.util import tasks
from spillway_lab.processes import run
from support import sites
from support.commands import spillway
from support.monitoring import scrape, total, unready
from support.sites import bypass
from support.waiting import eventually

pytestmark = pytest.mark.lab


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr(controller, "CHECKPOINT_INTERVAL", 0.05)
    monkeypatch.setattr(controller, "STORE_CHECK_INTERVAL", 0.05)
    monkeypatch.setattr(tasks, "SETTLE_TIME", 0.1)


def fail(*_, **__):
    raise ZeroDivisionError("injected")


async def is_ready():
    return not await unready()


@pytest.mark.parametrize(
    ("owner", "method", "name"),
    [
        (Balancer, "take_round", "balancer"),
        (ClusterManager, "read_rates", "cluster manager"),
        (domain.DomainShunts, "checkpoint", "checkpoints"),
        (SqliteStore, "probe", "store check"),
    ],
)
async def test_a_job_that_dies_shows_and_is_started_again(
    harness, monkeypatch, owner, method, name
):
    await harness.start(sites.CLUSTER + '[domains.campus.balancer]\ninterval = "0.2s"\n')
    before = total(await scrape(), "task_failures_total")
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, fail)
        await eventually(lambda: any(f.failures > 1 for f in harness.controller.status().faults))
        assert f"FAULT: background task {name}" in await spillway("status")
        [fault] = json.loads(await spillway("status --json"))["faults"]
        assert (fault["error"], fault["retried"]) == ("ZeroDivisionError('injected')", True)
        assert await unready() == {"tasks"}
        samples = await scrape()
        assert total(samples, "failed_tasks") == 1
        assert total(samples, "task_failures_total") >= before + 2
    await eventually(is_ready)
    assert "FAULT" not in await spillway("status")


async def test_a_reload_does_not_pass_for_a_jobs_recovery(harness, monkeypatch):
    await harness.start()
    with monkeypatch.context() as patch:
        patch.setattr(domain.DomainShunts, "checkpoint", fail)
        await eventually(lambda: harness.controller.status().faults)
    monkeypatch.setattr(tasks, "SETTLE_TIME", 3600)
    monkeypatch.setattr(controller, "CHECKPOINT_INTERVAL", 3600)
    assert await harness.reload()
    assert [fault.name for fault in (await harness.admin.status()).faults] == ["checkpoints"]


async def test_a_hold_whose_expiry_fails_shows_and_still_expires(harness, monkeypatch):
    await harness.start()
    with monkeypatch.context() as patch:
        patch.setattr(SqliteStore, "expire_hold", fail)
        await harness.admin.hold("h", HoldRequest(target="all", duration=0.05))
        [fault] = await eventually(lambda: harness.controller.status().faults)
        assert fault.name == "hold expiry"
    await eventually(is_ready)
    assert (await harness.admin.status()).holds == []


async def test_a_timer_that_raises_shows_for_a_while(harness, monkeypatch):
    await harness.start()
    asyncio.get_running_loop().call_later(0, fail)
    [fault] = await eventually(lambda: harness.controller.status().faults)
    assert (fault.name, fault.retried, await unready()) == ("fail", False, {"tasks"})
    monkeypatch.setattr(tasks, "SHOWN_FOR", 0.05)
    asyncio.get_running_loop().call_later(0, fail)
    await eventually(is_ready)


async def test_an_operation_that_dies_closes_its_stream_and_shows(harness, monkeypatch):
    async def ask():
        async with harness.zeek.stream() as stream, asyncio.timeout(20):
            await stream.receive()
            await stream.send(m.RequestOp(id="a", shunt=bypass()))
            return await stream.receive()

    await harness.start()
    with monkeypatch.context() as patch:
        patch.setattr(ShuntService, "request", fail)
        with pytest.raises(Unreachable):
            await ask()
    assert await unready() == {"tasks"}
    assert (await ask()).status == "installed"
    await eventually(is_ready)


async def test_a_stream_whose_reader_dies_is_closed_and_shows(harness, monkeypatch):
    await harness.start()
    monkeypatch.setattr(controller.Controller, "report_load", fail)
    async with harness.zeek.stream() as stream, asyncio.timeout(20):
        await stream.receive()
        await stream.send(m.LoadOp(id="zeek-1", load=0.5))
        with pytest.raises(Unreachable):
            await stream.receive()
    assert await unready() == {"tasks"}


async def test_a_hold_ends_the_other_batches_after_one_has_failed(harness, monkeypatch):
    def fail_once(*_, **__):
        patch.undo()
        fail()

    await harness.start()
    for port in (1, 2, 3):
        await harness.zeek.request(f"s{port}", bypass(sites.flow(port)))
    monkeypatch.setattr(domain, "BATCH", 1)
    with monkeypatch.context() as patch:
        patch.setattr(SqliteStore, "begin_ends", fail_once)
        held = await harness.admin.hold("h", HoldRequest(target="all", duration=600.0))
    assert (held.confirmed, harness.shunt_flows(), await unready()) == (False, [], {"tasks"})


@pytest.mark.usefixtures("no_samples")
async def test_a_degraded_switch_is_not_ready(harness):
    await harness.start()
    table = "--id=@t create Flow_Table flow_limit=1 overflow_policy=refuse"
    run("ovs-vsctl", "--", *table.split(), "--", "set", "Bridge", "border", "flow_tables:0=@t")
    harness.ovs.ofctl("del-flows", "border")
    await harness.until_state("degraded")
    assert await unready() == {"switches"}


async def test_a_full_disk_shows_although_no_request_comes(harness, small_disk):
    await harness.start()
    await harness.zeek.request("a", bypass())
    with (small_disk / "filler").open("wb", buffering=0) as filler, suppress(OSError):
        for _ in range(32):
            filler.write(bytes(1 << 20))
    await eventually(unready)
    assert await unready() == {"store"}
    assert "FAULT: the store cannot be written" in (shown := await spillway("status"))
    assert "full" in shown
    assert total(await scrape(), "store_failing") == 1
    await harness.zeek.revoke("a")

    (small_disk / "filler").unlink()
    await eventually(is_ready)
    assert json.loads(await spillway("status --json"))["store_problem"] is None
    assert await harness.controller.store.active_shunts() == []


async def test_a_store_whose_file_is_gone_shows(harness):
    await harness.start()
    (harness.folder / "spillway.db").unlink()
    assert "deleted" in await eventually(lambda: harness.controller.status().store_problem)
