"""Turns on the event loop, and the log's limit."""

import asyncio
import logging
import math
import time

import pytest

from spillway.http.share import Share
from spillway.util import rate_limit as sparing_log


def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


async def test_a_client_with_many_calls_gets_no_more_turns_than_one_with_few():
    order, greedy, modest = [], Share(math.inf), Share(math.inf)

    async def work(name):
        for _ in range(5):
            order.append(name)
            await asyncio.sleep(0)

    await asyncio.gather(
        *(greedy.run(work("greedy")) for _ in range(50)), modest.run(work("modest"))
    )
    assert len(order) == 255
    assert order[:12].count("modest") == 5


@pytest.mark.parametrize(
    ("saved", "step", "rests"), [(0, 0.012, True), (0, 0, False), (math.inf, 0.012, False)]
)
async def test_only_heavy_work_is_followed_by_a_rest(monkeypatch, saved, step, rests):
    share, slept, sleep = Share(saved), [], asyncio.sleep
    monkeypatch.setattr("spillway.http.allowance.monotonic", time.thread_time)
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: slept.append(seconds) or sleep(0))

    async def work():
        burn(step)

    await share.run(work())
    await share.run(work())
    assert (max(slept) > 0.03) == rests


async def test_tolls_beyond_what_is_saved_are_paid_with_a_rest():
    share = Share(0.5)
    for _ in range(100_000):
        share.pay_toll()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(share.run(asyncio.sleep(0)), 0.05)


async def test_results_errors_and_cancellation_pass_through():
    share, cleaned = Share(0), []

    async def spin():
        try:
            while True:  # noqa: ASYNC110
                await asyncio.sleep(0)
        finally:
            cleaned.append(await asyncio.sleep(0.001, "up"))

    async def divide(by):
        return 6 / await asyncio.sleep(0.001, by)

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01):
            await share.run(spin())
    with pytest.raises(ZeroDivisionError):
        await share.run(divide(0))
    assert (cleaned, await share.run(divide(2))) == (["up"], 3)


def test_a_flood_of_one_line_is_counted_and_hides_no_other(monkeypatch, caplog):
    log, now = sparing_log.RateLimitedLog(logging.getLogger(__name__)), [100.0]
    monkeypatch.setattr(sparing_log, "monotonic", lambda: now[0])
    for number in range(50):
        log.warning("flood %d", number)
    log.warning("another")
    now[0] += 1
    log.warning("flood %d", 50)
    assert caplog.messages[19:] == [
        "flood 19",
        "another",
        "flood 50 (after 30 such lines that were left out)",
    ]
