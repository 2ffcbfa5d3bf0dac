"""The API's tokens, bad requests, the stream and watched shunts."""

import asyncio
import json

import aiohttp
import pytest

from spillway.api import messages as m
from spillway.api.client import DEFAULT_URL
from spillway_bridge import bridge
from support import sites
from support.harness import SETTINGS
from support.sites import bypass, flow
from support.zeek_frames import REQUEST, WELCOME, Zeek, content

pytestmark = pytest.mark.lab

GOOD = bypass().model_dump(mode="json", exclude_defaults=True)


def changed(**changes):
    match = GOOD["match"] | {
        key[6:]: changes.pop(key) for key in list(changes) if key[:6] == "match_"
    }
    return json.dumps(GOOD | {"match": match} | changes)


BAD_REQUESTS = [
    (None, "GET", "status", "", 401, "known token"),
    ("nobody", "PUT", "shunts/a", changed(), 401, "known token"),
    (None, "GET", "stream", "", 401, "known token"),
    ("viewer", "PUT", "shunts/a", changed(), 403, "only read"),
    ("viewer", "DELETE", "shunts/keep?client=zeek", "", 403, "only read"),
    ("viewer", "GET", "stream", "", 403, "only read"),
    ("other", "GET", "shunts?client=zeek", "", 403, "its own shunts"),
    (
        "zeek",
        "PUT",
        "shunts/a",
        changed(match_orig_h="10.0.0.1"),
        403,
        "no address in a local prefix",
    ),
    ("zeek", "PUT", "shunts/a", changed(lifetime=1e6), 403, "at most 1d"),
    ("zeek", "PUT", "shunts/a", "", 400, "Invalid JSON"),
    ("zeek", "PUT", "shunts/a", b"\xff\xfe{", 400, "Invalid JSON"),
    ("zeek", "PUT", "shunts/a", "[" * 50000, 400, "Invalid JSON"),
    ("zeek", "PUT", "shunts/a", "[]", 400, "should be an object"),
    ("zeek", "PUT", "shunts/a", " " * 70000, 413, "at most 65536 bytes"),
    ("zeek", "PUT", "shunts/a", changed(match_sport=1), 400, "sport: Extra inputs"),
    ("zeek", "PUT", "shunts/a", changed(match_orig_p=0), 400, "orig_p"),
    ("zeek", "PUT", "shunts/a", changed(match_orig_p=True), 400, "orig_p"),
    ("zeek", "PUT", "shunts/a", changed(match_orig_h=3221225994), 400, "expected an address"),
    ("zeek", "PUT", "shunts/a", changed(match_resp_h="2001:db8:2::1"), 400, "both be IPv4"),
    ("zeek", "PUT", "shunts/a", changed(match_resp_h="::ffff:198.51.100.1"), 400, "198.51.100.1"),
    ("zeek", "PUT", "shunts/a", changed(match_proto=None), 400, "a port needs a proto"),
    ("zeek", "PUT", "shunts/a", changed(match={"prefix": "192.0.2.0/24"}), 400, "only a block"),
    ("zeek", "PUT", "shunts/a", changed(lifetime=0), 400, "lifetime"),
    ("zeek", "PUT", "shunts/a", changed(lifetime=float("nan")), 400, "lifetime"),
    ("zeek", "PUT", "shunts/a", changed(permanent=True), 400, "only a block can be permanent"),
    ("zeek", "PUT", "shunts/a", changed(path="x" * 5000), 400, "at most 4096"),
    ("zeek", "PUT", "shunts/a", changed(watched=True), 400, "needs a stream"),
    ("zeek", "PUT", "shunts/a%0A", changed(), 400, "id: String should match"),
    ("zeek", "PUT", "shunts/a?client=admin", changed(), 400, "client: Extra inputs"),
    ("zeek", "GET", "shunts?limit=0", "", 400, "limit"),
    ("zeek", "GET", "stream", "", 400, "WebSocket"),
    ("zeek", "POST", "shunts/none/renew", '{"lifetime": 5}', 404, "no shunt zeek/none"),
    ("admin", "DELETE", "shunts/none?client=zeek", "", 404, "no shunt zeek/none"),
    ("zeek", "GET", "nothing", "", 404, "Not Found"),
    ("zeek", "PATCH", "shunts/keep", "", 405, "Not Allowed"),
]


async def test_a_bad_request_gets_a_4xx_with_its_reason_and_changes_nothing(harness):
    await harness.start()
    await harness.zeek.request("keep", bypass(flow(1)))
    before = harness.flows(), await harness.admin.shunts()
    async with aiohttp.ClientSession() as session:
        for client, method, route, body, status, reason in BAD_REQUESTS:
            headers = {"Authorization": f"Bearer {sites.token_of(client)}"} if client else {}
            url = f"{DEFAULT_URL}/api/v1/{route}"
            async with session.request(method, url, data=body or None, headers=headers) as response:
                answer = await response.json()
            assert (response.status, reason in answer["reason"]) == (status, True), (route, answer)
    assert (harness.flows(), await harness.admin.shunts()) == before


async def ask(stream, op):
    await stream.send(op)
    return await stream.receive()


def watched(name, port):
    return m.RequestOp(id=name, shunt=bypass(flow(port), watched=True))


async def test_a_stream_gets_its_limits_its_outcomes_and_the_ends_of_its_shunts(harness):
    await harness.start()
    async with harness.zeek.stream() as stream:
        assert await stream.receive() == m.Welcome(
            client="zeek", early_bypass=False, max_lifetime=86400
        )
        assert (await ask(stream, m.RequestOp(id="a", shunt=bypass()))).status == "installed"
        refused = await ask(stream, m.RequestOp(id="b", shunt=sites.block()))
        assert (refused.op, refused.id, refused.code) == ("request", "b", "forbidden")
        refused = await ask(stream, m.RenewOp.model_construct(id="a", lifetime=-1.0))
        assert (refused.op, refused.id, refused.code) == ("renew", "a", "invalid")
        await harness.admin.revoke("a", client="zeek", reason="incident")
        ended = await stream.receive()
        assert (ended.id, ended.status, ended.reason) == (
            "a",
            "ended",
            "revoked by admin: incident",
        )


async def test_a_revoke_right_behind_its_request_wins(harness):
    await harness.start()
    async with harness.zeek.stream() as stream:
        await stream.receive()
        for port in range(1, 51):
            await stream.send(m.RequestOp(id=f"s{port}", shunt=bypass(flow(port % 3 + 1))))
            await stream.send(m.RevokeOp(id=f"s{port}"))
        await stream.send(m.SyncOp(last=False))
        events = [await stream.receive() for _ in range(101)]
    assert events.pop() == m.Synced(last=False)
    assert [event.status for event in events if event.id == "s7"] == ["installed", "ended"]
    assert (harness.shunt_flows(), await harness.admin.shunts()) == ([], [])


async def test_only_a_watched_shunt_ends_when_its_client_stays_away(harness):
    await harness.start(settings='[api]\nwatch_grace = "0.3s"\n' + SETTINGS)
    async with harness.zeek.stream() as stream:
        await stream.receive()
        await ask(stream, watched("watched", 1))
        await ask(stream, m.RequestOp(id="plain", shunt=bypass(flow(2))))
    assert (await harness.ended("zeek", "watched")).reason == "its client was away for 0.3 s"
    assert [shunt.id for shunt in await harness.zeek.shunts()] == ["plain"]


async def test_after_a_restart_a_client_keeps_the_watched_shunts_that_it_asks_for_again(harness):
    await harness.start()
    async with harness.zeek.stream() as stream:
        await stream.receive()
        await ask(stream, watched("still", 1))
        await ask(stream, watched("forgotten", 2))
    await harness.stop()
    await harness.start(settings='[api]\nwatch_grace = "1h"\n' + SETTINGS)
    async with harness.zeek.stream() as stream:
        await stream.receive()
        await ask(stream, watched("still", 1))
        await ask(stream, m.SyncOp(last=True))
        assert (
            await harness.ended("zeek", "forgotten")
        ).reason == "its client no longer watches it"
        assert [shunt.id for shunt in await harness.zeek.shunts()] == ["still"]


async def test_a_request_that_makes_no_sense_is_refused_through_the_bridge(harness, monkeypatch):
    monkeypatch.setattr(bridge, "MAX_IN_FLIGHT", 1)
    await harness.start()
    async with harness.zeek.stream() as stream:
        await stream.receive()
        session = asyncio.create_task(
            bridge.Session(zeek := Zeek(), stream, WELCOME, harness.zeek).run()
        )
        await zeek.greeted()
        # The second finds room only if the first has freed its entries.
        for _ in range(2):
            zeek.replay(REQUEST.replace("192.0.2.10", "2001:db8::1"))
            shunt_id, op, code, reason = (await zeek.next()).args
            assert (shunt_id, op, code) == (content(REQUEST).id, "request", "invalid")
            assert "both%20be%20IPv4" in reason
        session.cancel()
