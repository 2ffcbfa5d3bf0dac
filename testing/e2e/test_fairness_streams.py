"""Frames are parsed in turns, and no limit slows or drops what must get through."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack

import pytest
from aiohttp import web

from spillway.api import messages as m
from spillway.api.tokens import token_digest
from spillway.http import server, streams
from spillway.http.server import Connection
from support import sites
from support.raw_http import PING, UPGRADE, connection, frame, request
from support.sites import bypass, flow
from support.waiting import eventually

pytestmark = [pytest.mark.lab, pytest.mark.timeout(120)]

SITE = (
    sites.TOML
    + f"""
[clients.agent]
role = "firewall"
token_sha256 = "{token_digest(sites.token_of("agent")).hex()}"

[clients.node]
role = "reporter"
token_sha256 = "{token_digest(sites.token_of("node")).hex()}"
addresses = ["192.0.2.10"]
report_to = "zeek"
"""
)
# A message that has begun, and a part of it that adds nothing: no handler ever sees these.
BEGUN, FRAGMENT = frame(b"", 0x01), frame(b"", 0x00)
FLOODS = {
    "valid": frame(b'{"op": "sync"}') * 2000,
    "invalid": frame(b"{}") * 5000,
    "pings": frame(b"", PING) * 6000,
    "fragments": BEGUN + FRAGMENT * 6000,
}


async def opened(stack, route, client):
    reader, writer = await stack.enter_async_context(connection())
    writer.write(request(f"GET /api/v1/{route}", client, headers=UPGRADE))
    assert b" 101 " in await until(reader, b"\r\n\r\n")
    return reader, writer


async def until(reader, mark):
    return await asyncio.wait_for(reader.readuntil(mark), 20)


@pytest.fixture
def parsed(monkeypatch):
    """Counts the bytes given to aiohttp, by client."""
    counts, parse = Counter(), Connection.data_received

    def count(self, data):
        counts[self.client] += len(data)
        parse(self, data)

    monkeypatch.setattr(Connection, "data_received", count)
    return counts


def exhaust_shares(monkeypatch):
    """Make any charge use up its throttle's share for hours."""
    monkeypatch.setattr(server, "CPU_SHARE", 1e-9)


@pytest.mark.parametrize("kind", FLOODS)
async def test_all_the_streams_of_a_client_get_one_read_in_a_round(harness, parsed, kind):
    await harness.start()
    async with AsyncExitStack() as stack:
        opened_streams = [await opened(stack, "stream", "other") for _ in range(10)]
        parsed.clear()
        for _, writer in opened_streams:
            writer.write(FLOODS[kind])
        # Each stream's first read is not throttled.
        while parsed["other"] < len(opened_streams) * 8192:  # noqa: ASYNC110
            await asyncio.sleep(0)
        while (before := parsed["other"]) < 200_000:
            await asyncio.sleep(0)
            assert parsed["other"] - before <= 8192
        assert (await harness.zeek.request("a", bypass())).status == "installed"


# No client listens for reports, so that socket is flooded while it is being closed.
@pytest.mark.parametrize(("route", "client"), [("stream", "other"), ("reports", "node")])
async def test_parsing_counts_against_a_client_s_share(harness, parsed, monkeypatch, route, client):
    await harness.start(SITE)
    async with AsyncExitStack() as stack:
        _, writer = await opened(stack, route, client)
        parsed.clear()
        monkeypatch.setattr(server, "CPU_SHARE", 1e-9)
        writer.write(FLOODS["fragments"])
        await eventually(lambda: parsed[client])
        async with connection() as (reader, other):
            other.write(request("DELETE /api/v1/shunts/a", "zeek"))
            await until(reader, b" 200 ")
        assert parsed[client] <= 8192


async def test_an_agent_s_beats_are_not_throttled_with_its_other_stream(harness, monkeypatch):
    await harness.start(SITE)
    async with AsyncExitStack() as stack:
        _, requests = await opened(stack, "stream", "agent")
        reader, beats = await opened(stack, "firewall", "agent")
        exhaust_shares(monkeypatch)
        requests.write(FLOODS["invalid"])
        for _ in range(5):
            beats.write(frame(b"alive", PING))
            await until(reader, b"alive")


async def test_an_operator_that_is_throttled_can_still_see_what_it_would_end(harness, monkeypatch):
    await harness.start()
    await harness.zeek.request("a", bypass())
    exhaust_shares(monkeypatch)
    await harness.admin.status()
    async with asyncio.timeout(20):
        assert (await harness.admin.preview_hold("all")).shunts == 1
        assert (await harness.admin.get("a", client="zeek")).status == "installed"
    monkeypatch.setattr(server, "MAX_PER_CLIENT", 0)
    with pytest.raises(m.Refusal, match="at most 0 connections"):
        await harness.viewer.preview_hold("all")


async def test_a_stream_is_not_lost_for_a_pong_behind_its_own_backlog(harness, monkeypatch):
    monkeypatch.setattr(streams, "HEARTBEAT", 1.0)
    await harness.start()
    ask = m.RequestOp(id="a", shunt=bypass(note="x" * 4000)).model_dump_json().encode()
    async with AsyncExitStack() as stack:
        reader, writer = await opened(stack, "stream", "zeek")
        # As a slow switch would, this keeps the operations waiting.
        async with harness.controller.reload_lock.shut():
            writer.write(frame(ask) * 500)
            for _ in range(3):
                await until(reader, bytes([PING, 0]))
                writer.write(frame(b"", 0x8A))
        await until(reader, b'"installed"')
        assert harness.controller.streams["zeek"]


async def test_a_stream_that_answers_no_ping_is_closed(harness, monkeypatch, caplog):
    monkeypatch.setattr(streams, "HEARTBEAT", 0.2)
    await harness.start()
    async with AsyncExitStack() as stack:
        reader, _ = await opened(stack, "stream", "zeek")
        await until(reader, bytes([PING, 0]))
        await eventually(lambda: not harness.controller.status().streams)
    assert "it does not answer pings" in caplog.text


async def test_an_operator_of_one_domain_revokes_only_there(harness):
    annex = sites.with_keys(sites.TOML, "clients.other", 'role = "operator"\ndomains = ["annex"]')
    await harness.start(annex + sites.SECOND_DOMAIN)
    await harness.zeek.request("theirs", bypass())
    await harness.zeek.request("ours", bypass(flow(orig_h="203.0.113.10")))
    with pytest.raises(m.Refusal, match="not one of this token's"):
        await harness.other.revoke("theirs", client="zeek")
    assert (await harness.other.revoke("ours", client="zeek")).confirmed
    assert [shunt.id for shunt in await harness.admin.shunts()] == ["theirs"]


async def test_a_revoke_behind_a_ping_is_done_although_its_sender_has_gone(harness, monkeypatch):
    await harness.start()
    await harness.zeek.request("a", bypass())

    async def too_late(socket, data):
        raise ConnectionResetError

    monkeypatch.setattr(web.WebSocketResponse, "pong", too_late)
    async with AsyncExitStack() as stack:
        _, writer = await opened(stack, "stream", "zeek")
        writer.write(frame(b"", PING) + frame(b'{"op": "revoke", "id": "a"}'))
        assert (await harness.ended("zeek", "a")).reason == "revoked by zeek"
