"""Fuzzes both of the controller's web ports with damaged HTTP and WebSocket frames."""

import asyncio
import json
import re
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import strategies as st

from support import sites
from support.fuzzing import EFFORT, TIMEOUT, assert_no_crash, damaged, fuzz
from support.raw_http import API, SCIPASS, UPGRADE, connection, frame, request

pytestmark = [pytest.mark.lab, pytest.mark.timeout(600 * EFFORT)]

SITE = sites.TOML + "[scipass]\nenabled = true\n"
SHUNT = sites.bypass().model_dump_json().encode()
FLOW = b'{"nw_src": "192.0.2.10/32", "nw_dst": "198.51.100.20", "tp_src": "1", "tp_dst": 2}'
DOMAIN = "/scipass/switch/1/domain/campus"
CALLS = [
    (API, "GET /api/v1/status", b""),
    (API, "HEAD /api/v1/shunts?limit=1&after=a/b", b""),
    (API, "GET http://localhost:8653/api/v1/shunts/a", b""),
    (API, "GET /api/v1/stream", b""),
    (API, "PUT /api/v1/shunts/a", SHUNT),
    (API, "DELETE /api/v1/shunts/b?reason=%ff%00", b""),
    (API, "GET /", b""),
    (API, "OPTIONS *", b""),
    (API, "CONNECT localhost:8653", b""),
    (SCIPASS, "PUT /scipass/flows/good_flow", FLOW),
    (SCIPASS, "PUT /scipass/flows/bad_flow", FLOW),
    (SCIPASS, "PUT /scipass/sensor/load", b'{"sensor_id": "zeek-1", "load": "0.5"}'),
    (SCIPASS, "GET /scipass/flows/get_good_flows", b""),
    (SCIPASS, f"GET {DOMAIN}/sensor_group/a/sensor/zeek-1", b""),
    (SCIPASS, f"GET {DOMAIN}/flows", b""),
]
NAMES = [
    *("Accept", "Authorization", "Connection", "Cookie", "Expect", "Host", "Origin", "Range"),
    *("Content-Encoding", "Content-Length", "Content-Type", "Transfer-Encoding", "Upgrade"),
    *("If-Modified-Since", "If-None-Match"),
    *(f"Sec-WebSocket-{name}" for name in ("Extensions", "Key", "Protocol", "Version")),
]
VALUES = st.binary(max_size=12) | st.sampled_from(
    [
        *(b"\xff", b"-1", b"9" * 30, b"x" * 9000, b"100-continue", b"chunked", b"gzip", b"close"),
        *(b"upgrade", b"websocket", b"Bearer \xff", b"text/plain; charset=\xff", b"[:", b"a:b"),
    ]
)


@st.composite
def requests(draw):
    port, line, body = draw(st.sampled_from(CALLS))
    if body and draw(st.booleans()):
        body = draw(damaged(body))
    if draw(st.integers(0, 3)) == 3:
        line = draw(damaged(line.encode())).decode("latin-1")
    headers = dict(UPGRADE) if "stream" in line else {}
    for name in draw(st.lists(st.sampled_from(NAMES), max_size=2)):
        headers[name] = draw(VALUES).decode("latin-1")
    whole = request(line, draw(st.sampled_from(["admin", "admin", None])), body, headers)
    return port, draw(st.just(whole) | st.just(whole) | damaged(whole))


async def exchange(port, data, timeout=0.1):
    """Send bytes, and return all that comes until a last request is answered or the peer closes."""
    async with connection(port) as (reader, writer):
        # An answer to the last request shows that no earlier answer is still to come.
        writer.write(data + request("GET /last", None, headers={"Connection": "close"}))
        said = b""
        with suppress(ConnectionError, TimeoutError):
            async with asyncio.timeout(timeout):
                while more := await reader.read(65536):
                    said += more
            return said
        with suppress(OSError):
            writer.write_eof()
            said += await reader.read()
        return said


async def test_no_request_brings_a_server_error_or_a_traceback(harness, caplog):
    await harness.start(SITE)
    statuses = Counter()

    async def check(example):
        said = await exchange(*example)
        found = [int(status) for status in re.findall(rb"HTTP/\d\.\d (\d{3}) ", said)]
        statuses.update(found)
        assert_no_crash(caplog)
        assert max(found, default=0) < 500, said[:500]

    for port, line, body in CALLS:
        await check((port, request(line, "admin", body, UPGRADE if "stream" in line else None)))
    await fuzz(requests(), check, 250)
    assert {101, 200, 400, 401, 404} <= statuses.keys()
    assert (await harness.admin.request("after", sites.bypass(sites.flow(9)))).status == "installed"


@pytest.mark.parametrize(
    ("line", "headers", "status"),
    [
        ("GET /api/v1/status", {"Expect": "\xff"}, 417),
        ("GET /nothing", {"Expect": "\xff"}, 417),
        ("GET /api/v1/stream", UPGRADE | {"Sec-WebSocket-Key": "\xff"}, 400),
        ("GET /api/v1/status", {"Authorization": f"Bearer {sites.token_of('admin')}\0"}, 400),
    ],
)
async def test_what_is_not_http_is_refused_in_json_and_not_repeated(
    harness, caplog, line, headers, status
):
    await harness.start()
    said = await exchange(API, request(line, "admin", headers=headers), TIMEOUT)
    head, _, body = said.partition(b"\r\n\r\n")
    assert (int(head.split()[1]), json.loads(body.split(b"HTTP/1.1")[0])["code"]) == (
        status,
        "invalid",
    )
    assert sites.token_of("admin") not in body.decode() + caplog.text


async def test_odd_targets_are_answered(harness, caplog):
    await harness.start()
    hosts = ["a:b", "a:99999", "[::1", "[x]", "\xff", "xn--", "xn--0", "a..b", "", ":", "a@", "%ff"]
    lines = [line for host in hosts for line in (f"GET http://{host}/", f"CONNECT {host}")]
    for line in [*lines, "GET //[", "GET /%ff", "GET /\xff", "GET /api/v1/shunts?\xff=\xff"]:
        async with connection() as (reader, writer):
            writer.write(request(line, "admin"))
            said = await asyncio.wait_for(reader.read(12), 20)
        assert_no_crash(caplog)
        assert re.fullmatch(rb"HTTP/\d.\d [24]\d\d", said), line


async def test_no_frame_brings_a_traceback_or_leaves_a_stream_behind(harness, caplog):
    await harness.start()
    sync = b'{"op": "sync", "last": false}'
    whole = st.builds(frame, st.just(sync) | st.binary(max_size=130), st.integers(0, 255))

    async def check(frames):
        async with connection(API) as (reader, writer):
            writer.write(request("GET /api/v1/stream", "zeek", headers=UPGRADE))
            await reader.readuntil(b"welcome")
            writer.write(b"".join(frames))
            writer.write_eof()
            with suppress(ConnectionError):
                await reader.read()
        while harness.controller.status().streams:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        assert_no_crash(caplog)

    await fuzz(
        st.lists(st.just(frame(sync)) | whole | damaged(frame(sync)), max_size=4), check, 100
    )
