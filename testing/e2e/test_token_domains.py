"""A token's `domains` limits all that it reads."""

import re

import aiohttp
import pytest

from spillway.api.client import DEFAULT_URL
from spillway.api.holds import HoldRequest
from spillway.api.messages import Refusal
from spillway.api.queries import AuditQuery
from spillway.http.routing import declared_routes
from support import sites
from support.monitoring import scrape, total
from support.sites import block, bypass, flow

pytestmark = pytest.mark.lab

SCIPASS = "http://127.0.0.1:8080/scipass"
SITE = (
    sites.with_keys(sites.TOML, "clients.other", 'role = "operator"\ndomains = ["annex"]')
    + "[scipass]\nenabled = true\n"
)
ONE_SWITCH = SITE + sites.SECOND_DOMAIN
TWO_SWITCHES = (
    SITE + '[switches.edge]\ndpid = "02"\n' + sites.SECOND_DOMAIN.replace("border", "edge")
)
OURS = flow(orig_h="203.0.113.7")
# Any of these would reveal something of the domain `campus`.
THEIRS = re.compile(r"campus|192\.0\.2\.|secret|zeek-[12]")


async def ask(url, method="GET", client="other"):
    headers = {"Authorization": f"Bearer {sites.token_of(client)}"}
    url = url if url.startswith("http") else f"{DEFAULT_URL}/api/v1/{url}"
    async with aiohttp.request(method, url, headers=headers) as response:
        return response.status, await response.text()


async def populate(harness, toml):
    await harness.start(toml)
    for name, match, policy in (("c", flow(), "secret"), ("a", OURS, "open")):
        await harness.zeek.request(f"{name}-live", bypass(match, policy=policy))
        await harness.zeek.request(f"{name}-ended", bypass(match.model_copy(update={"orig_p": 1})))
        await harness.admin.revoke(f"{name}-ended", client="zeek", reason=policy)
    await harness.zeek.revoke("early", reason="secret")
    await harness.admin.request("stop", block("192.0.2.66"))
    await harness.admin.drain("campus", "a")
    await harness.admin.hold("everywhere", HoldRequest(target="drill", duration=600.0))
    with pytest.raises(Refusal):
        await harness.zeek.request("no", block("192.0.2.67"))
    narrow = sites.with_keys(toml, "clients.admin", 'domains = ["campus"]')
    assert await harness.reload(narrow)
    await harness.admin.hold("there", HoldRequest(target="192.0.2.99", duration=600.0))
    assert not await harness.reload(sites.with_keys(narrow, "domains.campus", "secret = 1"))


@pytest.mark.parametrize("toml", [ONE_SWITCH, TWO_SWITCHES], ids=["one switch", "two switches"])
async def test_no_read_tells_of_another_domain(harness, toml):
    await populate(harness, toml)
    own_switch = 1 if toml is ONE_SWITCH else 2
    telling = [
        *("status", "shunts", "history", "audit", "holds", "holds/preview?target=all", "search"),
        "search?q=nothing&follow=zeek/c-live",
        *(f"shunts/{name}?client=zeek" for name in ("c-live", "c-ended", "early")),
        "switches/border/table",
        f"{DEFAULT_URL}/metrics",
        *(f"{SCIPASS}/flows/get_{kind}_flows" for kind in ("good", "bad")),
        *(f"{SCIPASS}/switch/1/{what}" for what in ("flows", "domains")),
    ]
    for url in telling:
        assert THEIRS.search((await ask(url, client="viewer"))[1]), url
        assert not THEIRS.search((await ask(url))[1]), url
    plain = [r.path for r in declared_routes() if r.method == "GET" and "{" not in r.path]
    for path in (path for path in plain if "openapi" not in path):
        assert not THEIRS.search((await ask(DEFAULT_URL + path))[1]), path
    for url in ("status", "shunts", "history", "audit", "holds", "search"):
        assert "203.0.113." in (await ask(url))[1], url
    assert "203.0.113.7" in (await ask(f"{SCIPASS}/switch/{own_switch}/flows"))[1]
    for url, method in (
        ("shunts/c-ended?client=zeek", "DELETE"),
        ("trace?src=192.0.2.10&dst=198.51.100.20&domain=campus", "GET"),
        (f"{SCIPASS}/switch/1/domain/campus", "GET"),
    ):
        assert (await ask(url, method))[0] == 404, url
    assert "c-live" not in (await ask("trace?src=192.0.2.10&dst=198.51.100.20"))[1]

    status = await harness.other.status()
    assert [s.name for s in status.switches] == ["border" if toml is ONE_SWITCH else "edge"]
    assert [hold.id for hold in status.holds] == ["everywhere"]
    assert status.reload_problem
    assert total(await scrape("other"), "requests_total", client="zeek") == 0
    assert total(await scrape(), "requests_total", client="zeek") > 0
    trail = {(e.actor, e.event) async for e in harness.other.audit(AuditQuery())}
    assert trail == {
        *(("zeek", "installed"), ("admin", "ended"), ("admin", "held")),
        *((None, "reloaded"), ("other", "refused")),
    }


async def test_the_ports_of_another_domain_are_left_out(harness, cables):
    await harness.start(ONE_SWITCH)
    assert {1, 9} <= set((await harness.admin.probe("border")).ports_up)
    assert {1, 9} & set((await harness.other.probe("border")).ports_up) == {9}
    listed = (await ask(f"{SCIPASS}/switches"))[1]
    assert '"port_no": 9,' in listed
    assert '"port_no": 1,' not in listed


def test_reports_cannot_go_to_a_client_of_another_domain():
    toml = sites.with_keys(ONE_SWITCH, "clients.zeek", 'domains = ["annex"]')
    reporter = 'role = "reporter"\naddresses = ["192.0.2.10"]\nreport_to = "zeek"\n'
    with pytest.raises(ValueError, match="outside that client's domains"):
        sites.config(toml + f'[clients.dtn]\ntoken_sha256 = "{"d" * 64}"\n{reporter}')
