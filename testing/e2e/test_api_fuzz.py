"""Fuzzes the controller with calls and messages that are made from its OpenAPI description."""

import asyncio
import json
from collections import Counter
from contextlib import suppress

import aiohttp
import jsonschema_rs
import pytest
import schemathesis
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.specs.openapi import checks

from spillway.api import messages as m
from spillway.api.client import DEFAULT_URL
from support import sites
from support.fuzzing import CLIENTS, EFFORT, SITE, TIMEOUT, assert_no_crash, bearer, damaged, fuzz
from support.waiting import eventually

pytestmark = [pytest.mark.lab, pytest.mark.timeout(600 * EFFORT)]

CONFORMANCE = [
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
LOCAL = ["192.0.2.10", "192.0.2.200", "203.0.113.9", "2001:db8:1::10"]
REMOTE = ["198.51.100.20", "2001:db8:2::20"]
# These are likely values for each field. Random ones would seldom get past the first look-up.
LIKELY = {
    "id": ["a", "b", "c", "d", "e", "f", "zeek-1"],
    "client": ["zeek", "admin"],
    "domain": ["campus", "annex"],
    "group": ["a", "b"],
    "member": sites.MEMBERS,
    "sensor": ["zeek-1", "zeek-2-1"],
    "active": [1, 2, 4],
    "orig_h": LOCAL,
    "resp_h": REMOTE,
    "server": LOCAL,
    "src": LOCAL,
    "dst": REMOTE,
    "switch": ["border"],
    "target": ["192.0.2.128/25", "2001:db8:2::/48", "scipass"],
    "prefix": ["198.51.100.0/24", "192.0.2.10", "2001:db8:2::/48"],
}
SHUNTS = [
    shunt.model_dump(mode="json", exclude_defaults=True)
    for shunt in (
        sites.bypass(),
        sites.bypass(sites.flow(None), mirror=True),
        sites.whitelist(sites.flow(1, 2, LOCAL[3], REMOTE[1], "udp")),
        sites.block(domain="campus"),
    )
]


@pytest.fixture
async def session(harness, caplog):
    await harness.start(SITE)
    async with aiohttp.ClientSession(DEFAULT_URL) as made:
        yield made
    assert_no_crash(caplog)
    await harness.until_state("ready")


@pytest.fixture
async def description(session):
    async with session.get("/api/v1/openapi.json", headers=bearer("viewer")) as response:
        return await response.json()


def operations(description):
    """Return the described operations without their security, since the tests choose tokens."""
    for methods in description["paths"].values():
        for operation in methods.values():
            operation.pop("security", None)
    found = [each.ok() for each in schemathesis.openapi.from_dict(description).get_all_operations()]
    assert found
    return found


def likelier(draw, value):
    """Change a generated value so that it names things that exist. It stays as valid as it was."""
    if not isinstance(value, dict):
        return value
    if "match" in value and "action" in value and draw(st.booleans()):
        kept = {key: value[key] for key in value.keys() & {"lifetime", "note", "idle_timeout"}}
        return draw(st.sampled_from(SHUNTS)) | kept
    return {
        key: draw(st.sampled_from(LIKELY[key]))
        if key in LIKELY and draw(st.integers(0, 4)) < 4
        else likelier(draw, inner)
        for key, inner in value.items()
    }


@st.composite
def cases(draw, operation):
    takes_input = operation.definition.raw.keys() & {"parameters", "requestBody"}
    if takes_input and draw(st.integers(0, 3)) == 3:
        return draw(operation.as_strategy(generation_mode=GenerationMode.NEGATIVE))
    case = draw(operation.as_strategy())
    for part in ("path_parameters", "query", "body"):
        setattr(case, part, likelier(draw, getattr(case, part)))
    return case


async def test_every_route_holds_to_its_roles(session, description):
    for path, methods in description["paths"].items():
        url = path.translate(dict.fromkeys(b"{}"))
        for method, operation in methods.items():
            roles = operation.get("x-roles")
            for role, client in (*CLIENTS.items(), ("unknown", "nobody"), ("none", None)):
                headers = bearer(client) if client else {}
                async with session.request(method, url, headers=headers) as response:
                    barred = response.status if response.status in (401, 403) else None
                if roles is None or role in roles:
                    assert barred is None, (method, path, role)
                else:
                    assert barred == (403 if role in CLIENTS else 401), (method, path, role)


async def test_every_answer_is_as_described_and_none_is_a_server_error(description, caplog):
    statuses = Counter()

    async def check(example):
        case, role = example
        response = await asyncio.to_thread(
            case.call, base_url=DEFAULT_URL, headers=bearer(CLIENTS[role]), timeout=TIMEOUT
        )
        status, declared = response.status_code, case.operation.definition.raw
        statuses[declared["operationId"], status] += 1
        assert_no_crash(caplog)
        assert status < 500, response.text
        case.validate_response(response, checks=CONFORMANCE)
        if role not in declared.get("x-roles", CLIENTS):
            assert status in (400, 403, 404)

    # PUT comes first, so that there is something to read and to end.
    for operation in sorted(operations(description), key=lambda each: each.method, reverse=True):
        declared = operation.definition.raw
        if declared["operationId"] == "put_shunt":
            for name, shunt in zip(LIKELY["id"], SHUNTS, strict=False):
                await check((operation.Case(path_parameters={"id": name}, body=shunt), "operator"))
        # Most calls have an allowed role, and most of those an operator's, which gets furthest.
        allowed = [role for role in declared.get("x-roles", []) if role in CLIENTS]
        roles = st.sampled_from(
            ["operator"] * 8 * ("operator" in allowed) + allowed * 2 + [*CLIENTS]
        )
        examples = 25 if "requestBody" in declared else 8 if "parameters" in declared else 2
        await fuzz(st.tuples(cases(operation), roles), check, examples)
    print(f"{statuses.total()} calls:", sorted(statuses.items()))
    assert {("put_shunt", 200), ("put_shunt", 400), ("revoke_shunt", 200)} <= statuses.keys()


def messages(description, path):
    """Return a strategy for a WebSocket's valid and damaged messages, and a check of answers."""
    sides, components = description["paths"][path]["get"]["x-messages"], description["components"]
    body = {"required": True, "content": {"application/json": {"schema": sides["client"]}}}
    as_body = {"post": {"requestBody": body, "responses": {"200": {"description": ""}}}}
    [operation] = operations(description | {"paths": {path: as_body}})
    texts = cases(operation).map(lambda case: json.dumps(case.body, default=repr))
    validator = jsonschema_rs.Draft202012Validator(
        sides["controller"] | {"components": components}, validate_formats=True
    )

    def event_of(frame):
        validator.validate(event := json.loads(frame.data))
        return event

    broken = texts.flatmap(lambda text: damaged(text.encode()))
    return st.lists(st.one_of(texts, texts, texts, broken), min_size=1, max_size=4), event_of


async def send_all(socket, texts):
    with suppress(ConnectionError):
        for text in texts:
            await (socket.send_str if isinstance(text, str) else socket.send_bytes)(text)


async def test_a_stream_answers_whatever_it_is_sent_and_goes_on(session, description, caplog):
    strategy, event_of = messages(description, "/api/v1/stream")
    kinds = Counter()

    async def check(example):
        client, texts = example
        syncs, owed = 1, 0
        for text in texts:
            try:
                op = m.OP.validate_json(text)
                syncs += op.op == "sync"
                owed += op.op in ("request", "renew", "revoke")
            except ValueError:
                owed += 1
        async with session.ws_connect("/api/v1/stream", headers=bearer(client)) as socket:
            await send_all(socket, [*texts, m.SyncOp(last=False).model_dump_json()])
            events = Counter()
            while events["synced"] < syncs:
                event = event_of(await socket.receive())
                events[event["type"]] += 1
                kinds[event.get("status") or event.get("code")] += 1
        assert events["outcome"] + events["refused"] >= owed
        assert_no_crash(caplog)

    whole_life = [m.RequestOp(id="a", shunt=sites.bypass()), m.RevokeOp(id="a")]
    await check(("zeek", [op.model_dump_json() for op in whole_life]))
    await fuzz(st.tuples(st.sampled_from(["admin", "zeek", "fw1"]), strategy), check, 40)
    assert {"installed", "ended", "invalid"} <= kinds.keys()
    assert not {"switch_error", "unavailable"} & kinds.keys()


@pytest.mark.parametrize(
    ("route", "client", "good"),
    [("firewall", "fw1", '{"op": "ready", "key": "a"}'), ("reports", "node", '{"op": "alive"}')],
)
async def test_an_agent_or_a_reporter_is_heard_or_hung_up_on(
    harness, session, description, caplog, route, client, good
):
    strategy, event_of = messages(description, f"/api/v1/{route}")
    _, relayed = messages(description, "/api/v1/stream")
    endings = Counter()

    async def check(texts):
        url = f"/api/v1/{route}"
        async with session.ws_connect(url, headers=bearer(client), autoping=False) as socket:
            await send_all(socket, texts)
            with suppress(ConnectionError):
                await socket.ping()
            while (frame := await socket.receive()).type is aiohttp.WSMsgType.TEXT:
                event_of(frame)
            endings[frame.type is aiohttp.WSMsgType.PONG] += 1
        assert_no_crash(caplog)

    async def listen(zeek):
        async for frame in zeek:
            endings[relayed(frame)["type"]] += 1

    async with session.ws_connect("/api/v1/stream", headers=bearer("zeek")) as zeek:
        await send_all(zeek, ['{"op": "listen"}', '{"op": "sync", "last": false}'])
        listening = asyncio.create_task(listen(zeek))
        await eventually(lambda: endings["synced"])
        await check([good])
        await check(["{}"])
        await fuzz(strategy, check, 30)
        assert not listening.done()
    await listening
    assert endings[True] > 0 < endings[False]
    assert route == "firewall" or endings["report"]
    assert (await harness.admin.request("after", sites.bypass())).status == "installed"
