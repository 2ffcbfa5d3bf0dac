"""A bypass ends on time, also among thousands, and also if the switch gets its entries late."""

import asyncio
import time

import pytest

from spillway.backends.openflow import writer
from spillway.backends.openflow.table_diff import hard_timeout
from spillway.model.reasons import EndCode, Ending
from support import sites
from support.cables import conversation
from support.harness import SETTINGS
from support.proxy import ADD, BARRIER, flow_mod, reconnect
from support.sites import bypass, flow, whitelist
from support.waiting import eventually

pytestmark = pytest.mark.lab

OUT, IN = conversation("192.0.2.10")


async def test_no_entry_is_added_after_its_deadline(harness, proxy, monkeypatch):
    await harness.start(sites.LARGE)
    await reconnect(harness)
    await harness.request_many(bypass(flow(1000 + n), lifetime=600) for n in range(300))
    # This acts as if thousands were ahead, so the switch's own timeouts end them first.
    shunts = harness.campus.shunts
    turn = asyncio.Event()

    async def in_turn(*arguments, **options):
        await turn.wait()
        return await end(*arguments, **options)

    end = shunts._remove
    monkeypatch.setattr(shunts, "_remove", in_turn)
    await asyncio.gather(*(harness.admin.renew(str(n), 4) for n in range(300)))
    deadline = max(active.deadline for active in shunts.active.values())
    await eventually(lambda: time.monotonic() > deadline + 1 and not harness.shunt_flows())
    readings = []
    harness.controller.on_reconciled.add(lambda: readings.append(None))
    await eventually(lambda: len(readings) >= 3)
    assert not any(mod.command == ADD and mod.at > deadline + 1 for mod in proxy.flow_mods)
    assert not (await harness.admin.get("299")).confirmed
    turn.set()
    await eventually(lambda: not shunts.on_device())
    assert (await harness.admin.get("299")).reason == "reached its deadline"


async def test_bypasses_that_end_together_share_barriers(harness, proxy):
    await harness.start(sites.LARGE, '[openflow]\npoll_interval = "1h"\n')
    await reconnect(harness)
    await harness.request_many(bypass(flow(1000 + n)) for n in range(400))
    kinds = []
    proxy.to_switch = lambda message: kinds.append(message[1]) or message
    for active in harness.campus.shunts.active.values():
        harness.campus.shunts.end_soon(active, Ending(EndCode.IDLE, "a test"))
    await eventually(lambda: not harness.campus.shunts.on_device())
    assert not harness.shunt_flows()
    assert kinds.count(BARRIER) < 40


@pytest.mark.parametrize("asking", [bypass, whitelist])
@pytest.mark.parametrize("renewal", [False, True], ids=["new", "renewed"])
async def test_an_entry_that_arrives_late_skips_nothing(harness, cables, proxy, asking, renewal):
    await harness.start()
    await reconnect(harness)
    usual = await cables.fate(OUT), await cables.fate(IN)
    if renewal:
        await harness.zeek.request("a", asking(lifetime=600))

    def stall(message):
        if (mod := flow_mod(message)) and mod.priority >= 4000:
            proxy.flowing.clear()
        return message

    proxy.to_switch = stall
    call = (
        harness.zeek.renew("a", 900) if renewal else harness.zeek.request("a", asking(lifetime=900))
    )
    asked = asyncio.create_task(call)
    await eventually(lambda: not proxy.flowing.is_set())
    # The controller sends nothing as it stops, as if it were killed.
    harness.switches["border"].connection.close("killed")
    await asyncio.gather(asked, harness.stop(), return_exceptions=True)
    proxy.to_switch = lambda message: message
    proxy.flowing.set()
    await eventually(lambda: 900 in harness.timeouts())
    harness.ovs.empty_cache()
    assert (await cables.fate(OUT), await cables.fate(IN)) == usual
    assert 0 not in harness.timeouts()

    await harness.start()
    assert len(harness.shunt_flows()) == 4 * renewal
    assert max(harness.timeouts(), default=0) <= 600


async def test_a_slow_switch_gets_its_bypasses_back_in_smaller_rounds(harness, proxy, monkeypatch):
    await harness.start()
    await harness.request_many(bypass(flow(1000 + n)) for n in range(30))
    # By the writer's clock each flow-mod takes 20 ms, so a full round is always late.
    monkeypatch.setattr(writer, "monotonic", lambda: time.monotonic() + len(proxy.flow_mods) / 50)
    monkeypatch.setattr(writer, "hard_timeout", lambda w, _: hard_timeout(w, time.monotonic()))
    await reconnect(harness, empty=True)
    assert len(harness.shunt_flows()) == 120


async def test_an_entry_that_is_confirmed_late_is_sent_again_with_the_time_left(harness, proxy):
    await harness.start(settings=SETTINGS.replace("0.1s", "1h") + 'timeout = "30s"\n')
    await reconnect(harness)
    proxy.flowing.clear()
    asked = asyncio.create_task(harness.zeek.request("a", bypass(lifetime=600)))
    await eventually(lambda: any(mod.priority >= 4000 for mod in proxy.flow_mods))
    await asyncio.sleep(3)
    proxy.flowing.set()
    assert (await asked).status == "installed"
    assert len(harness.shunt_flows()) == 4
    assert max(harness.timeouts()) <= 597
