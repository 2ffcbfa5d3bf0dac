"""Whoever shares a barrier has had its entries sent ahead of it."""

import asyncio
import math

import pytest

from spillway.openflow.connection import Pending, Reply
from spillway.openflow.convoy import Convoy
from spillway.server.share import Share


def echo(cookies):
    done = asyncio.get_running_loop().create_future()
    done.set_result(Reply(bodies=list(cookies)))
    return Pending(None, done)


@pytest.mark.parametrize("by_http", [False, True])
async def test_each_reply_is_to_a_write_that_held_the_sender_s_entries(by_http):
    convoy, woken = Convoy(echo), asyncio.Event()

    async def send(cookie):
        await woken.wait()
        return (await (await convoy.send([cookie])).reply()).bodies

    # A call that has waited has its turn at once, so its `sleep(0)` lets no one else run.
    run = Share(math.inf).run if by_http else lambda work: work

    async def call(cookie):
        return await run(send(cookie))

    calls = [asyncio.create_task(call(cookie)) for cookie in range(5)]
    for _ in range(20):
        await asyncio.sleep(0)
    woken.set()
    assert await asyncio.gather(*calls) == [[0], *[[1, 2, 3, 4]] * 4]


async def test_entries_do_not_wait_for_a_client_that_must_rest():
    convoy, share = Convoy(echo), Share(0)

    async def send_two():
        for _ in range(100_000):
            share.pay_toll()
        await convoy.send([1])
        return (await (await convoy.send([2])).reply()).bodies

    assert await asyncio.wait_for(share.run(send_two()), 20) == [2]
