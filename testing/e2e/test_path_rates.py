"""The rates in status, against frames that are sent at a known pace."""

import asyncio
import re
import time
from contextlib import asynccontextmanager
from dataclasses import replace
from ipaddress import ip_address

import pytest

from support import sites
from support.cables import conversation
from support.commands import spillway
from support.waiting import eventually

pytestmark = pytest.mark.lab

FRAMES_A_SECOND = 50
OUT, BACK = conversation("192.0.2.10")
BYPASSED, WHITELISTED = (replace(OUT, src_port=port, dst_port=50000) for port in (40000, 40001))
BLOCKED = replace(BACK, src=ip_address("198.51.100.66"))
LOCAL = replace(OUT, dst=ip_address("192.0.2.200"))
# Each packet has its own size in bytes, which tells it from the others in a sum.
TRAFFIC = [
    (replace(OUT, src_port=30000), 100),
    (conversation("192.0.2.200")[1], 300),
    (BYPASSED, 1400),
    (WHITELISTED, 700),
    (BLOCKED, 500),
    (LOCAL, 200),
]


@asynccontextmanager
async def paced(cables):
    async def send_frames():
        began, sent = time.monotonic(), 0
        while True:
            # The clock paces the frames, so a busy machine catches up.
            for _ in range(sent, sent := int((time.monotonic() - began) * FRAMES_A_SECOND)):
                for packet, size in TRAFFIC:
                    cables.send(packet, size)
            await asyncio.sleep(0.01)

    sending = asyncio.create_task(send_frames())
    try:
        yield
    finally:
        sending.cancel()


@pytest.mark.parametrize(
    ("toml", "sizes"),
    [
        (
            sites.TOML,
            # No firewall is plugged in, so nothing comes back out of it.
            {"lan": 2400, "wan": 2200, "firewall": 1100, "bypass": 1400, "whitelist": 700},
        ),
        (sites.INLINE, {"lan": 2700, "wan": 3000, "direct": 400, "whitelist": 2100}),
        (sites.PASSIVE, {"tap": 3200, "whitelist": 2100, "copies": 1100}),
    ],
    ids=["science-dmz", "inline", "passive"],
)
async def test_every_path_has_the_rate_that_is_sent_along_it(harness, cables, toml, sizes):
    await harness.start(toml)
    await harness.admin.request("fast", sites.bypass())
    await harness.admin.request("unseen", sites.whitelist(sites.flow(40001)))
    sizes = {"local": 200} | sizes
    if "tap" not in sizes:
        await harness.admin.request("scanner", sites.block())
        sizes |= {"blocked": 500, "copies": 600}
    seen = {}

    async def rates_are_right():
        if (rates := (await harness.viewer.status()).domains[0].rates) is None:
            return False
        found = rates.model_dump(exclude={"groups"}) | {"copies": sum(rates.groups.values())}
        seen.clear()
        seen.update({path: rate / 8 / FRAMES_A_SECOND for path, rate in found.items() if rate})
        return seen == pytest.approx(sizes, rel=0.04)

    async with paced(cables):
        try:
            await eventually(rates_are_right, timeout=60)
        except AssertionError:
            pytest.fail(f"{seen} is not {sizes}")
        table = re.search(r"^b/s(.*)\ncampus(.*)", await spillway("status"), re.MULTILINE)
        shown = dict(zip(table[1].split(), table[2].split(), strict=True))
        assert {path for path, rate in shown.items() if rate != "0"} == sizes.keys() - {"copies"}

    harness.point_switch_at(1)
    await harness.until_state("disconnected")
    assert (await harness.viewer.status()).domains[0].rates is None
