"""What a reporter's token can do at the controller, and what rests on its feed."""

import asyncio
from contextlib import AsyncExitStack, suppress

import pytest
from pydantic import ValidationError

from spillway.api import messages as m
from spillway.api import reports
from spillway.api.client import DEFAULT_URL, Client, Unreachable
from support import sites
from support.sites import bypass, flow

pytestmark = pytest.mark.lab

KEYS = 'addresses = ["192.0.2.10"]\nreport_to = "zeek"\n'
TOML = sites.TOML + '[clients.dtn]\nrole = "reporter"\ntoken_file = "dtn.token"\n' + KEYS


def opening(server):
    return reports.Open(clock=1, session="1", server=server, user="alice")


async def next_on(stream):
    return await asyncio.wait_for(stream.receive(), 20)


@pytest.fixture
async def dtn(harness):
    (harness.folder / "dtn.token").write_text(sites.token_of("dtn"))
    await harness.start(sites.with_keys(TOML, "clients.dtn", "rate = 1\nburst = 10"))
    async with Client(DEFAULT_URL, sites.token_of("dtn")) as client:
        yield client


@pytest.fixture
async def joined(harness, dtn):
    """Open the reporter's stream and Zeek's, with a feed between them."""
    async with AsyncExitStack() as stack:
        zeek = await stack.enter_async_context(harness.zeek.stream())
        assert (await next_on(zeek)).reports
        await zeek.send(m.ListenOp())
        await zeek.send(m.SyncOp(last=True))
        await next_on(zeek)
        reporter = await stack.enter_async_context(dtn.report_stream())
        assert list(map(str, (await next_on(reporter)).addresses)) == ["192.0.2.10"]
        await reporter.send(reports.Alive())
        yield reporter, zeek, (await next_on(zeek)).feed


async def ask(zeek, shunt_id, feed, match=None):
    await zeek.send(m.RequestOp(id=shunt_id, shunt=bypass(match, watched=True, feed=feed)))
    return await next_on(zeek)


async def test_a_reporters_token_can_only_report_and_no_other_can(harness, dtn):
    calls = dtn.status(), dtn.shunts(), dtn.request("a", bypass()), dtn.revoke("a")
    streams = dtn.stream(), dtn.firewall_stream(), harness.admin.report_stream()
    for call in (*calls, dtn.report_load("zeek-1", 1), *(s.__aenter__() for s in streams)):
        with pytest.raises(m.Refusal) as refusal:
            await call
        assert refusal.value.code == "forbidden"


async def test_only_the_named_client_listens_and_a_reporter_waits_for_it(harness, dtn):
    async with harness.other.stream() as other, dtn.report_stream() as reporter:
        assert not (await next_on(other)).reports
        await other.send(m.ListenOp())
        assert (await next_on(other)).code == "forbidden"
        assert "start Zeek and its bridge" in (await next_on(reporter)).reason


async def test_a_report_about_another_host_is_refused_and_goes_no_further(joined):
    reporter, zeek, feed = joined
    for server in ("192.0.2.11", "192.0.2.10"):
        await reporter.send(opening(server))
    refused, relayed = await next_on(reporter), await next_on(zeek)
    assert (refused.code, refused.id) == ("forbidden", "1")
    assert (relayed.seq, relayed.report) == (2, opening("192.0.2.10"))
    assert (await ask(zeek, "a", feed, flow(orig_h="192.0.2.11"))).code == "forbidden"


@pytest.mark.parametrize("fault", ["password", "flood", "twin"])
async def test_a_fault_ends_the_feed_and_its_shunts(harness, dtn, joined, fault, caplog):
    reporter, zeek, feed = joined
    assert (await ask(zeek, "a", feed)).status == "installed"
    if fault == "password":
        await reporter.send(reports.Command.model_construct(session="1", text="pass hunter2"))
        assert "never reported" in (await next_on(reporter)).reason
    elif fault == "flood":
        with suppress(Unreachable):
            for _ in range(30):
                await reporter.send(reports.Alive())
    else:
        async with dtn.report_stream() as twin:
            await next_on(twin)
    with pytest.raises(Unreachable):
        await next_on(reporter)
    await harness.ended("zeek", "a")
    event = await ask(zeek, "b", feed)
    while not isinstance(event, m.Refused):
        assert "hunter2" not in repr(event)
        event = await next_on(zeek)
    assert (event.id, event.code) == ("b", "conflict")
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('addresses = ["192.0.2.10"]', "", "a reporter needs this"),
        ('["192.0.2.10"]', '["198.51.100.1"]', "outside the client's domains"),
        ('report_to = "zeek"', 'report_to = "viewer"', "zeek, other"),
        ('role = "reporter"', "", "only a reporter has this"),
    ],
)
def test_a_reporter_needs_local_addresses_and_a_listener(old, new, complaint):
    with pytest.raises(ValidationError, match=complaint):
        sites.config(TOML.replace(old, new))
