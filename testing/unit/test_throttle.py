"""The throttle for a flooding client, and the limit on log lines."""

import asyncio
import logging
import math

import pytest

from spillway.http import server
from spillway.http.server import Throttle
from spillway.util import rate_limit


async def test_a_client_with_many_calls_gets_no_more_turns_than_one_with_few():
    order, greedy, modest = [], Throttle(math.inf), Throttle(math.inf)

    async def work(name, throttle):
        for _ in range(5):
            await throttle.wait()
            order.append(name)

    await asyncio.gather(*(work("greedy", greedy) for _ in range(50)), work("modest", modest))
    assert len(order) == 255
    assert order[:12].count("modest") == 5


@pytest.mark.parametrize(
    ("burst", "charges", "waits"),
    [
        (0, [0.01], [0.05]),
        (0, [], []),
        (0.5, [0.01] * 9, []),
        (0.5, [0.01] * 12, [0.1]),
        (0, [60], [1]),
        (math.inf, [0.1] * 100, []),
    ],
)
async def test_only_charges_beyond_the_burst_bring_a_wait(monkeypatch, burst, charges, waits):
    throttle, slept, sleep = Throttle(burst), [], asyncio.sleep
    monkeypatch.setattr(server, "monotonic", lambda: 100.0)
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: slept.append(seconds) or sleep(0))
    for seconds in charges:
        throttle.charge(seconds)
    await throttle.wait()
    assert slept == pytest.approx(waits)


async def test_a_cancelled_wait_lets_the_next_caller_in(monkeypatch):
    throttle = Throttle(0)
    monkeypatch.setattr(server, "CPU_SHARE", 1e-9)
    throttle.charge()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(throttle.wait(), 0.01)
    monkeypatch.setattr(server, "monotonic", lambda: math.inf)
    await asyncio.wait_for(throttle.wait(), 20)


def test_a_flood_of_one_line_is_counted_and_hides_no_other(monkeypatch, caplog):
    log, now = rate_limit.RateLimitedLog(logging.getLogger(__name__)), [100.0]
    monkeypatch.setattr(rate_limit, "monotonic", lambda: now[0])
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
