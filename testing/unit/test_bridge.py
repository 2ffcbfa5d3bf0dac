"""The bridge, fed with frames that a real Zeek sent. The btest bridge/frames keeps them current."""

import asyncio
import json
import time
from contextlib import asynccontextmanager
from ipaddress import ip_address

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from click.testing import CliRunner

from spillway.api import messages as m
from spillway.api.client import Unreachable
from spillway_bridge import bridge, cli, events, websocket
from spillway_bridge.transport import ZeekLost
from support.log_files import shunt_view
from support.waiting import eventually
from support.zeek_frames import (
    BLOCK,
    LIST,
    LOAD,
    PONG,
    RENEW,
    REQUEST,
    REVOKE,
    SYNC,
    WELCOME,
    End,
    Zeek,
    content,
)


def test_the_recorded_frames_become_operations():
    request = content(REQUEST)
    assert request.shunt == m.ShuntRequest(
        action=m.Action.BYPASS,
        match=m.Flow(
            proto="tcp", orig_h="192.0.2.10", resp_h="198.51.100.20", resp_p=50000, vlan=0
        ),
        lifetime=7200,
        idle_timeout=300,
        watched=True,
        watched_hosts=[ip_address("198.51.100.20"), ip_address("192.0.2.10")],
        watched_for=120,
        policy="one",
        user="alice",
        path='/one/"100%" données \\xe9.bam',
        note="ticket #1",
    )
    assert content(RENEW) == m.RenewOp(id=request.id, lifetime=3480)
    assert content(REVOKE) == m.RevokeOp(id=request.id, reason="paths: the file is outside them")
    assert (content(BLOCK).shunt.action, content(BLOCK).shunt.idle_timeout) == ("block", None)
    assert content(BLOCK).shunt.match.vlan is None
    assert (content(SYNC), content(PONG)) == (m.SyncOp(last=True), None)
    assert content(LOAD) == m.LoadOp(id="worker-1-2", load=0.5, dropped=0.25)


def test_a_load_under_a_name_that_no_sensor_can_have_is_refused_back_to_zeek():
    refusal = events.refusal(content(LOAD.replace("worker-1-2", "my sensor")))
    assert refusal.args[:3] == ("my%20sensor", "load", "invalid")


@pytest.mark.parametrize(
    "frame",
    [
        "",
        "[]",
        REQUEST[:200],
        REQUEST.replace("request_v2", "request_v3"),
        REQUEST.replace('"count","data":50000', '"string","data":"x"'),
        REQUEST.replace('"boolean"', '"table"'),
        '{"type": "error", "code": "deserialization_failed", "context": "no such event"}',
    ],
    ids=range(7),
)
def test_a_frame_that_cannot_be_read_ends_the_session(frame):
    with pytest.raises(ZeekLost):
        content(frame)


class Lister:
    """Stands for the controller's list of Zeek's live shunts."""

    async def shunts_after(self, after, limit, *, client):
        assert (after, limit, client) == ("", bridge.PAGE_SIZE, "zeek")
        live = {"installed_at": time.time() - 60, "deadline": time.time() + 600, "policy": "one"}
        shunts = [
            shunt_view("Skept", facts='{"size":1}', path="/a b", **live),
            shunt_view("Swatched", watched=True, **live),
            shunt_view("Snetcontrol", **live | {"policy": ""}),
        ]
        return m.ShuntPage(shunts=shunts, next="zeek/Snetcontrol")


@pytest.fixture
async def joined():
    zeek, controller = Zeek(), End()
    session = asyncio.create_task(bridge.Session(zeek, controller, WELCOME, Lister()).run())
    await zeek.greeted()
    yield zeek, controller, session
    session.cancel()


async def test_operations_go_one_way_and_outcomes_the_other(joined):
    zeek, controller, _ = joined
    zeek.replay(BLOCK, session="an earlier one")
    for frame in (REQUEST, PONG, REVOKE):
        zeek.replay(frame)
    request = await controller.next()
    assert (request, await controller.next()) == (content(REQUEST), content(REVOKE))
    controller.to_bridge.put_nowait(m.Outcome(id=request.id, status="ended", reason="idle\n"))
    assert await zeek.next() == (
        "Spillway::Bridge::outcome_v1",
        (request.id, "ended", "", "idle%0A", 0),
    )


@pytest.mark.parametrize(
    ("caveat", "note"),
    [({}, "it%20closed"), ({"confirmed": False}, ""), ({"warning": "may stall"}, "")],
)
async def test_the_code_of_an_end_reaches_zeek_before_its_outcome(joined, caveat, note):
    zeek, controller, _ = joined
    ended = m.Outcome(id="S1", status="ended", end_code="revoked", end_note="it closed", **caveat)
    controller.to_bridge.put_nowait(ended)
    assert await zeek.next() == ("Spillway::Bridge::end_code_v1", ("S1", "revoked", note))
    assert (await zeek.next()).name == "Spillway::Bridge::outcome_v1"


async def test_zeek_gets_the_live_shunts_that_it_can_judge_again(joined):
    zeek, _, _ = joined
    zeek.replay(LIST)
    name, args = await zeek.next()
    assert (name, args[:10]) == (
        "Spillway::Bridge::live_v1",
        ("Skept", "bypass", False, "tcp", "192.0.2.10", 41000, "198.51.100.20", 50000, False, 0),
    )
    assert args[10] + args[11] == pytest.approx(660, abs=1)
    assert args[12:] == ("one", "", "/a%20b", "%7B%22size%22%3A1%7D")
    assert await zeek.next() == (
        "Spillway::Bridge::listed_v1",
        (zeek.session, 1, "zeek/Snetcontrol"),
    )


async def test_a_resynchronisation_goes_batch_by_batch(joined):
    zeek, controller, _ = joined
    zeek.replay(SYNC.replace("true", "false"))
    assert await controller.next() == m.SyncOp(last=False)
    controller.to_bridge.put_nowait(m.Synced(last=False))
    assert await zeek.next() == events.pull(zeek.session)


async def test_a_stale_request_is_not_passed_on_but_a_revoke_of_any_age_is(joined):
    zeek, controller, session = joined
    zeek.replay(REVOKE, age=3600)
    zeek.replay(REQUEST, age=3600)
    with pytest.raises(ZeekLost, match="was dropped"):
        await session
    assert (await controller.next(), controller.heard.empty()) == (content(REVOKE), True)


async def test_loads_take_no_room_and_a_stale_one_is_skipped(joined):
    zeek, controller, _ = joined
    zeek.replay(LOAD.replace("worker-1-2", "stale"), age=60)
    for _ in range(bridge.MAX_IN_FLIGHT + 1):
        zeek.replay(LOAD)
    zeek.replay(REVOKE)
    heard = [await controller.next() for _ in range(bridge.MAX_IN_FLIGHT + 2)]
    assert heard == [content(LOAD)] * (bridge.MAX_IN_FLIGHT + 1) + [content(REVOKE)]


async def test_a_lost_event_ends_the_session(joined):
    zeek, controller, session = joined
    zeek.seq += 1
    zeek.replay(REQUEST)
    with pytest.raises(ZeekLost, match="expected 1, got 2"):
        await session
    assert controller.heard.empty()


async def test_a_slow_controller_makes_the_bridge_stop_reading(joined):
    zeek, controller, _ = joined
    for _ in range(bridge.MAX_IN_FLIGHT + 50):
        zeek.replay(REVOKE)
    await eventually(lambda: zeek.to_bridge.qsize() <= 49)
    assert controller.heard.qsize() == bridge.MAX_IN_FLIGHT
    controller.to_bridge.put_nowait(m.Outcome(id=content(REVOKE).id, status="ended"))
    await eventually(lambda: zeek.to_bridge.qsize() <= 48)
    assert controller.heard.qsize() == bridge.MAX_IN_FLIGHT + 1


async def test_a_silent_zeek_ends_the_session(monkeypatch):
    monkeypatch.setattr(bridge, "SILENCE_LIMIT", 0.01)
    with pytest.raises(ZeekLost, match="has not answered"):
        await bridge.Session(Zeek(), End(), WELCOME, Lister()).run()


async def test_start_order_does_not_matter_and_either_side_may_restart(monkeypatch, caplog):
    monkeypatch.setattr(bridge, "RETRY_INTERVAL", 0.001)
    zeek, controller, up, attempts = Zeek(), End(), set(), []

    class Client:
        @asynccontextmanager
        async def stream(self):
            attempts.append("controller")
            if "controller" not in up:
                raise Unreachable("no controller")
            controller.to_bridge.put_nowait(WELCOME)
            yield controller

    @asynccontextmanager
    async def connect():
        if "zeek" not in up:
            raise ZeekLost("no Zeek")
        yield zeek

    running = asyncio.create_task(bridge.Bridge(connect, Client()).run())
    await eventually(lambda: len(attempts) > 5)
    assert caplog.text.count("no controller") == 1
    up.add("controller")
    assert await controller.next() == m.SyncOp(last=True)
    up.add("zeek")
    sessions = set()
    for side, fault in ((zeek, ZeekLost("gone")), (controller, Unreachable("gone"))) * 2:
        await zeek.greeted()
        sessions.add(zeek.session)
        side.to_bridge.put_nowait(fault)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert len(sessions) == 4


async def test_the_websocket_subscribes_and_carries_recorded_frames():
    heard = []

    async def replay(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        heard.append(await socket.receive_json())
        await socket.send_json({"type": "ack"})
        await socket.send_str(REVOKE)
        heard.append(await socket.receive_json())
        await socket.close()
        return socket

    app = web.Application()
    app.router.add_get("/v1/messages/json", replay)
    async with (
        TestServer(app) as server,
        websocket.connect(f"ws://127.0.0.1:{server.port}") as zeek,
    ):
        assert await zeek.receive() == websocket.decode(REVOKE)
        await zeek.send(events.ping("s"))
        with pytest.raises(ZeekLost):
            await zeek.receive()
    assert heard[0] == [json.loads(REVOKE)["topic"]]
    assert websocket.decode(json.dumps(heard[1])) == events.ping("s")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--zeek localhost", "--zeek: expected a URL"),
        ("--url 127.0.0.1:8653", "URL must be like"),
        ("--token-file /no/such", "cannot read /no/such"),
        ("--zeek broker://127.0.0.1:9999", "cannot load Zeek's Broker bindings"),
    ],
)
def test_bad_settings_are_named(options, message):
    result = CliRunner(env={"SPILLWAY_TOKEN": "x" * 20}).invoke(cli.main, f"--check {options}")
    assert (result.exit_code, message in result.output) == (2, True)
