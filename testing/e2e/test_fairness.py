"""A slow or flooding client delays no other. Delay is counted in the flooder's answers."""

import asyncio
import socket
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import pytest

from spillway.api import messages as m
from spillway.http import app, routes, server, streams
from support import sites
from support.raw_http import API, PING, SCIPASS, UPGRADE, connection, frame, request
from support.sites import bypass, flow
from support.waiting import eventually

pytestmark = [pytest.mark.lab, pytest.mark.timeout(120)]

SITE = sites.TOML + "[scipass]\nenabled = true\n"
STATUS = request("GET /api/v1/status", "other")
OPEN_STREAM = request("GET /api/v1/stream", "other", headers=UPGRADE)
HALF_A_PUT = request("PUT /api/v1/shunts/slow", "other", b"{}")[:-1]
PEERS, EACH = 20, 100
# The port, what opens a connection, what is then repeated, and what each answer holds once.
FLOODS = {
    "status": (API, b"", STATUS, b"HTTP/1.1 200"),
    "lists": (API, b"", request("GET /api/v1/shunts", "viewer"), b"HTTP/1.1 200"),
    "invalid": (API, b"", request("PUT /api/v1/shunts/a", "other", b"{}"), b"HTTP/1.1 400"),
    "revokes": (API, b"", request("DELETE /api/v1/shunts/a", "other"), b"HTTP/1.1 200"),
    "unauthorised": (API, b"", request("GET /api/v1/status", "nobody"), b"HTTP/1.1 401"),
    "scipass": (SCIPASS, b"", request("GET /scipass/switches", "other"), b"HTTP/1.1 200"),
    "operations": (API, OPEN_STREAM, frame(b'{"op": "revoke", "id": "a"}'), b'"outcome"'),
    "invalid operations": (API, OPEN_STREAM, frame(b"{}"), b'"refused"'),
    "pings": (API, OPEN_STREAM, frame(b"ping", PING), b"ping"),
}


@asynccontextmanager
async def flooding(port, opening, unit, mark):
    """Gives a function that counts the answers so far."""
    heard = [bytearray() for _ in range(PEERS)]

    async def flood(answers):
        async with connection(port) as (reader, writer):
            writer.write(opening + unit * EACH)
            while data := await reader.read(1 << 20):
                answers += data

    tasks = [asyncio.create_task(flood(answers)) for answers in heard]
    try:
        await eventually(lambda: all(mark in answers for answers in heard))
        yield lambda: sum(answers.count(mark) for answers in heard)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def is_closed(reader):
    with suppress(ConnectionError):
        await asyncio.wait_for(reader.read(), 20)
    return True


async def status_of(reader):
    return int((await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 20)).split()[1])


async def test_a_call_overtakes_any_flood_and_the_flood_goes_on(harness):
    await harness.start(SITE)
    for name, flood in FLOODS.items():
        async with flooding(*flood) as answered:
            before = answered()
            await harness.admin.status()
            after = answered()
            # With a turn for each of its connections, the flood would get hundreds meanwhile.
            assert after - before <= 3 * PEERS, name
            await eventually(lambda after=after: answered() > after)
            shunt_id = name.replace(" ", "-")
            assert (await harness.zeek.request(shunt_id, bypass())).status == "installed"
            assert (await harness.zeek.revoke(shunt_id)).confirmed


async def test_a_client_that_is_throttled_can_still_revoke_and_hold(harness, monkeypatch):
    await harness.start()
    await harness.admin.request("a", bypass())
    # Any read now uses up its client's share for hours.
    monkeypatch.setattr(server, "CPU_SHARE", 1e-9)
    await harness.admin.status()
    waiting = asyncio.create_task(harness.admin.status())
    assert (await harness.admin.revoke("a")).confirmed
    async with connection() as (reader, writer):
        hold = b'{"target": "all", "duration": 60, "reason": "test"}'
        writer.write(request("PUT /api/v1/holds/h", "admin", hold))
        assert await status_of(reader) == 200
    assert (await harness.viewer.status()).switches
    assert not waiting.done()
    waiting.cancel()


async def test_a_client_has_one_read_of_a_route_in_progress(harness, monkeypatch):
    await harness.start()
    begun, may_finish, search = [], asyncio.Event(), routes.search

    async def slow_search(*args):
        begun.append(args)
        await may_finish.wait()
        return await search(*args)

    monkeypatch.setattr(routes, "search", slow_search)
    async with AsyncExitStack() as stack:
        peers = [await stack.enter_async_context(connection()) for _ in range(3)]
        for _, writer in peers:
            writer.write(request("GET /api/v1/search", "viewer"))
        await eventually(lambda: begun)
        assert (await harness.viewer.status()).switches
        assert len(begun) == 1
        may_finish.set()
        assert [await status_of(reader) for reader, _ in peers] == [200] * 3


async def test_every_wait_for_a_peer_has_an_end(harness, monkeypatch):
    await harness.start()
    monkeypatch.setattr(server, "ANONYMOUS_TIMEOUT", 1.0)
    monkeypatch.setattr(server, "IDLE_TIMEOUT", 0.1)
    monkeypatch.setattr(app, "BODY_TIMEOUT", 0.1)

    async def said_after(data, drip=b""):
        async with connection() as (reader, writer):
            writer.write(data)
            reading = asyncio.create_task(asyncio.wait_for(reader.read(), 8))
            while not (await asyncio.wait([reading], timeout=0.05))[0]:
                writer.write(drip)
            with suppress(ConnectionError):
                return reading.result()[9:12]
            return b""

    assert await asyncio.gather(
        said_after(b""),
        said_after(b"GET /api/v1/status HTTP/1.1\r\nSlow: ", drip=b"x"),
        said_after(STATUS),
        said_after(STATUS + STATUS[:-2]),
        said_after(HALF_A_PUT),
    ) == [b"", b"", b"200", b"200", b"408"]


async def test_silent_anonymous_peers_push_out_only_their_own(harness, caplog):
    await harness.start()
    async with AsyncExitStack() as stack, harness.zeek.stream() as stream:
        await stream.receive()
        elsewhere = await stack.enter_async_context(connection(source="127.0.0.2"))
        silent = [
            await stack.enter_async_context(connection()) for _ in range(server.MAX_ANONYMOUS + 100)
        ]
        assert (await harness.admin.request("a", bypass())).status == "installed"
        assert all(reader.at_eof() or reader.exception() for reader, _ in silent[:100])
        elsewhere[1].write(STATUS)
        assert await status_of(elsewhere[0]) == 200
        await stream.send(m.SyncOp(last=False))
        assert await stream.receive() == m.Synced(last=False)
    assert 0 < caplog.text.count("127.0.0.1 has too many connections") < 100


async def test_a_client_with_too_many_connections_loses_idle_ones_and_can_still_revoke(
    harness, monkeypatch
):
    monkeypatch.setattr(server, "MAX_PER_CLIENT", 3)
    await harness.start()
    await harness.other.request("a", bypass())
    async with AsyncExitStack() as stack:

        async def send(data):
            reader, writer = await stack.enter_async_context(connection())
            writer.write(data)
            return reader, await status_of(reader)

        idle, _ = await send(STATUS)
        assert [(await send(OPEN_STREAM))[1] for _ in range(3)] == [101] * 3
        assert await is_closed(idle)
        with pytest.raises(m.Refusal, match="at most 3 connections"):
            await harness.other.status()
        assert (await harness.other.revoke("a")).confirmed
        assert (await harness.zeek.request("b", bypass(flow(2)))).status == "installed"


@pytest.mark.parametrize(
    ("module", "limit", "value"),
    [
        (streams, "MAX_UNSENT_EVENTS", 100),
        (streams, "MAX_UNSENT_BYTES", 1_000_000),
        (server, "WRITE_TIMEOUT", 0.1),
    ],
)
async def test_a_stream_that_is_never_read_is_closed(harness, monkeypatch, module, limit, value):
    monkeypatch.setattr(module, limit, value)
    monkeypatch.setattr(streams, "HEARTBEAT", 600)
    await harness.start()
    labels = dict.fromkeys(("policy", "user", "path", "note"), "x" * 4096)
    await harness.other.request("a", bypass(**labels))
    again = frame(m.RequestOp(id="a", shunt=bypass()).model_dump_json().encode())
    loop = asyncio.get_running_loop()
    with socket.create_connection(("127.0.0.1", API)) as deaf:
        deaf.setblocking(False)
        await loop.sock_sendall(deaf, OPEN_STREAM)
        await eventually(lambda: harness.controller.streams["other"])
        with suppress(ConnectionError):
            await loop.sock_sendall(deaf, again * 1000)
        assert (await harness.zeek.request("b", bypass(flow(2)))).status == "installed"
        await eventually(lambda: not harness.controller.streams["other"])


async def test_a_client_that_keeps_connecting_cannot_fill_the_log(harness, caplog):
    await harness.start()
    caplog.set_level("INFO")
    for _ in range(100):
        for data in (OPEN_STREAM, b"GET /\0 HTTP/1.1\r\n\r\n"):
            async with connection() as (reader, writer):
                writer.write(data)
                await status_of(reader)
    async with harness.zeek.stream() as stream:
        await stream.receive()
    for line in ("client other opened a stream", "it is not HTTP"):
        assert 0 < caplog.text.count(line) < 80
    assert "client zeek opened a stream" in caplog.text
