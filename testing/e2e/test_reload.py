"""A reload: the table of a restart, without the restart's cost to clients."""

import asyncio
import hashlib
import re
import socket
import sqlite3
from contextlib import AsyncExitStack, closing

import pytest

from spillway.api import firewall, reports
from spillway.api import messages as m
from spillway.api.client import DEFAULT_URL, Client, Unreachable
from spillway.app import reload
from spillway.sensors.balancer import Balancer
from spillway.storage.database import Database
from support import sites
from support.commands import spillway
from support.rig import SETTINGS, eventually
from support.sites import TOML, block, bypass, flow, whitelist, with_keys

pytestmark = pytest.mark.lab

CHANGES = {
    "nothing": sites.EARLY,
    "no early bypass": TOML,
    "a group more": with_keys(TOML, "domains.campus", "sensor_groups.c.sensors = { z3 = 9 }"),
    "a group less": TOML.replace("sensor_groups.b.sensors = { zeek-2 = 7 }", ""),
    "other ports": TOML.replace("wan_port = 3", "wan_port = 10").replace("-1 = 6", "-1 = 16"),
    "a prefix less": TOML.replace('{ port = 2, prefixes = ["192.0.2.128/25"] },', ""),
    "no flags": with_keys(sites.without_flags(TOML), "switches.border", "allow_syn = true"),
    "inline": sites.INLINE,
    "a domain more": TOML + sites.SECOND_DOMAIN,
    "narrower limits": with_keys(
        with_keys(TOML, "clients.zeek", 'actions = ["bypass"]'),
        "domains.campus",
        'never_block = ["198.51.100.66"]',
    ),
    "a cluster": sites.CLUSTER,
}


def digest(token):
    return hashlib.sha256(token.encode()).hexdigest()


def client_with(name, keys):
    return f'[clients.{name}]\ntoken_sha256 = "{digest(sites.token_of(name))}"\n{keys}\n'


REPORTER = client_with("dtn", 'role = "reporter"\naddresses = ["192.0.2.10"]\nreport_to = "zeek"')
AGENT = client_with("wall", 'role = "firewall"')


async def next_on(stream):
    return await asyncio.wait_for(stream.receive(), 20)


async def is_closed(stream):
    with pytest.raises(Unreachable):
        await next_on(stream)
    return True


def table(rig):
    """Return the entries without their timeouts, which count from when each was last sent."""
    return sorted(re.sub(r"hard_timeout=\d+", "hard_timeout", line) for line in rig.flows())


async def outcome(rig):
    await rig.until_state("ready")
    return table(rig), sorted(shunt.id for shunt in await rig.admin.shunts())


async def test_a_reload_gives_the_table_of_a_restart(rig):
    await rig.start()
    store, reloaded = rig.folder / "spillway.db", {}
    for n, (name, toml) in enumerate(CHANGES.items()):
        assert await rig.reload(sites.EARLY)
        await rig.zeek.request(f"exact-{n}", bypass(flow(41000 + n)))
        await rig.zeek.request(f"early-{n}", bypass(flow(None, 50100 + n)))
        await rig.zeek.request(f"far-{n}", bypass(flow(42000 + n, 1, "192.0.2.200"), mirror=True))
        await rig.zeek.request(f"quiet-{n}", whitelist(flow(43000 + n)))
        await rig.admin.request(f"scanner-{n}", block(permanent=True))
        await rig.controller.checkpoint()
        with closing(sqlite3.connect(store)) as database:
            database.execute("VACUUM INTO ?", [str(rig.folder / name)])
        assert await rig.reload(toml), rig.controller.reload_problem
        reloaded[name] = await outcome(rig)
    assert len({str(found) for found, _ in reloaded.values()}) == len(CHANGES)

    for n, (name, toml) in enumerate(CHANGES.items()):
        await rig.stop()
        (rig.folder / name).replace(store)
        # Given a new target, the switch does not wait a second before it connects again.
        asyncio.get_running_loop().call_soon(rig.point_switch_at, 16653 + n)
        await rig.start(toml, SETTINGS + f'listen = "127.0.0.1:{16653 + n}"\n')
        assert await outcome(rig) == reloaded[name], name


async def test_a_forbidden_shunt_ends_as_any_does(rig):
    await rig.start(TOML + AGENT)
    async with AsyncExitStack() as stack:
        agent = await stack.enter_async_context(Client(DEFAULT_URL, sites.token_of("wall")))
        wall = await stack.enter_async_context(agent.firewall_stream())
        zeek = await stack.enter_async_context(rig.zeek.stream())
        assert isinstance(await next_on(wall), firewall.Synchronised)
        await next_on(zeek)
        await rig.zeek.request("kept", bypass())
        await rig.zeek.request("gone", bypass(flow(resp_h="198.51.100.21")))
        forbidding = with_keys(TOML, "domains.campus", 'never_bypass = ["198.51.100.21"]')
        assert await rig.reload(forbidding + AGENT)

        ended = await next_on(zeek)
        assert (ended.id, ended.status, ended.confirmed) == ("gone", "ended", True)
        assert "the config no longer allows it" in ended.reason
        assert not any("198.51.100.21" in line for line in rig.flows())
        await rig.zeek.revoke("kept")
        events = [await next_on(wall) for _ in range(4)]
        assert [e.key for e in events if isinstance(e, firewall.Return)] == [
            "zeek/gone",
            "zeek/kept",
        ]


async def test_a_bad_config_changes_nothing_and_shows(rig, monkeypatch):
    annex = TOML + sites.SECOND_DOMAIN
    await rig.start(annex)
    await rig.zeek.request("a", bypass())
    await rig.admin.request("b", block(domain="annex"))
    before, connection = rig.flows(), rig.switches["border"].connection
    # Each of these configs would end the bypass if even a part of it were applied.
    narrow = with_keys(annex, "clients.zeek", "actions = []")
    moved = '[api]\nlisten = "127.0.0.1:18653"\n'
    with socket.create_server(("127.0.0.1", 18080)):
        for toml, complaint in (
            (narrow + "oops", "not valid TOML"),
            (narrow.replace("zeek.token", "none.token"), "clients.zeek.token_file: cannot read"),
            (narrow + '[store]\npath = "other.db"', "store.path: only a restart"),
            (narrow + '[api]\ntls = { certificate = "zeek.token", key = "zeek.token" }', "PEM"),
            (
                narrow + moved + '[scipass]\nenabled = true\nlisten = "127.0.0.1:18080"',
                "scipass.listen: cannot listen on 127.0.0.1:18080: Address already in use",
            ),
            (narrow.replace(sites.SECOND_DOMAIN, ""), "admin/b, in domain annex"),
        ):
            assert not await rig.reload(toml)
            async with Client(DEFAULT_URL, sites.token_of("viewer")) as newcomer:
                assert complaint in (await newcomer.status()).reload_problem
            assert len(await rig.admin.shunts()) == 2
    with monkeypatch.context() as patch:
        patch.setattr(Balancer, "reconfigure", lambda *_: patch.undo() or 1 / 0)
        assert not await rig.reload(annex + moved)
    await rig.until_state("ready")
    assert "ZeroDivisionError" in await spillway("status")
    assert rig.flows() == before
    assert rig.switches["border"].connection is connection
    await rig.zeek.request("c", bypass(flow(40001)))

    assert await rig.reload(annex)
    assert (await rig.admin.status()).reload_problem is None
    assert rig.switches["border"].connection is connection


async def test_a_controller_that_can_take_neither_config_leaves_the_switch_alone(rig, monkeypatch):
    await rig.start()
    await rig.zeek.request("a", bypass())
    before = rig.flows()
    monkeypatch.setattr(Balancer, "reconfigure", lambda *_: 1 / 0)
    with pytest.raises(SystemExit):
        await rig.reload()
    await rig.stop()
    assert rig.flows() == before


async def test_a_reload_keeps_the_objects_of_a_domain(rig):
    await rig.start()
    await rig.zeek.request("a", bypass())
    before = rig.campus, rig.campus.sensors, *rig.campus.shunts.active.values()
    assert await rig.reload(TOML + sites.SECOND_DOMAIN)
    assert (rig.campus, rig.campus.sensors, *rig.campus.shunts.active.values()) == before


async def test_a_domain_takes_its_shunts_to_another_switch_and_a_switch_can_be_renamed(rig):
    two = TOML + '[switches.second]\ndpid = "02"\n'
    await rig.start(two)
    await rig.zeek.request("a", bypass())
    await rig.admin.request("b", block(permanent=True))
    before = [re.sub(r"hard_timeout=\d+", "", each) for each in rig.packet_flows()]
    moved = two.replace('switch = "border"', 'switch = "second"')
    for toml in moved, moved.replace("second", "renamed"):
        assert await rig.reload(toml)
        await rig.until_state("ready")
        assert rig.packet_flows() == []
        assert [re.sub(r"hard_timeout=\d+", "", f) for f in rig.packet_flows("second")] == before
        assert (await rig.admin.get("b")).confirmed
    assert (await rig.zeek.revoke("a")).confirmed
    assert (await rig.admin.revoke("b")).confirmed
    assert rig.shunt_flows("second") == []


async def test_a_reload_gives_up_on_a_change_that_does_not_end(rig, monkeypatch):
    monkeypatch.setattr(reload, "QUIET_TIMEOUT", 0.05)
    await rig.start()
    async with rig.controller.reload_lock:
        assert not await rig.reload()
    assert "still under way" in rig.controller.reload_problem
    await rig.zeek.request("a", bypass())


async def test_watched_shunts_and_feeds_last_until_a_reload_concerns_them(rig):
    settings = SETTINGS + '[api]\nwatch_grace = "10ms"\n'
    await rig.start(TOML + REPORTER, settings)
    async with AsyncExitStack() as stack:
        zeek = await stack.enter_async_context(rig.zeek.stream())
        await zeek.send(m.ListenOp())
        await zeek.send(m.SyncOp(last=True))
        await next_on(zeek), await next_on(zeek)
        dtn = await stack.enter_async_context(Client(DEFAULT_URL, sites.token_of("dtn")))
        reporter = await stack.enter_async_context(dtn.report_stream())
        await next_on(reporter)
        await reporter.send(reports.Alive())
        feed = (await next_on(zeek)).feed
        await zeek.send(m.RequestOp(id="fed", shunt=bypass(watched=True, feed=feed)))
        await zeek.send(m.RequestOp(id="read", shunt=bypass(flow(40001), watched=True)))
        await zeek.send(m.RequestOp(id="brief", shunt=bypass(flow(40002), lifetime=2)))
        assert [(await next_on(zeek)).status for _ in range(3)] == ["installed"] * 3

        wider = with_keys(TOML, "clients.zeek", "rate = 500") + sites.SECOND_DOMAIN
        assert await rig.reload(wider + REPORTER, settings)
        ended = await next_on(zeek)
        assert (ended.id, ended.reason) == ("brief", "reached its deadline")
        await reporter.send(reports.Alive())
        assert (await next_on(zeek)).feed == feed
        assert len(await rig.admin.shunts()) == 2

        assert await rig.reload(wider + REPORTER.replace("2.10", "2.11"), settings)
        assert await is_closed(reporter)
        assert isinstance(await next_on(zeek), reports.FeedLost)
        assert (await next_on(zeek)).id == "fed"
        assert [shunt.id for shunt in await rig.admin.shunts()] == ["read"]
    assert "was away" in (await rig.ended("zeek", "read")).reason


async def test_a_watched_shunt_ends_if_a_reload_moves_it_to_another_sensor(rig):
    await rig.start()
    async with rig.zeek.stream() as zeek:
        await next_on(zeek)
        await zeek.send(m.RequestOp(id="read", shunt=bypass(watched=True)))
        assert (await next_on(zeek)).status == "installed"
        group = rig.controller.shunts.active["zeek", "read"].shunt.sensor_group
        disabled = with_keys(TOML, "domains.campus", f"sensor_groups.{group}.enabled = false")
        assert await rig.reload(disabled)
        assert "another sensor" in (await next_on(zeek)).reason
    await eventually(lambda: not rig.shunt_flows())


async def test_a_token_is_rotated_with_both_valid_meanwhile(rig):
    old, new = "old-token-0123456789", "new-token-0123456789"

    def holding(*tokens):
        return TOML + f"[clients.script]\ntoken_sha256 = {[digest(t) for t in tokens]}\n"

    await rig.start(holding(old))
    async with AsyncExitStack() as stack:
        first, second = [
            await stack.enter_async_context(Client(DEFAULT_URL, t)) for t in (old, new)
        ]
        old_stream = await stack.enter_async_context(first.stream())
        await next_on(old_stream)
        assert await rig.reload(holding(old, new))
        new_stream = await stack.enter_async_context(second.stream())
        await next_on(new_stream)
        await old_stream.send(m.RequestOp(id="a", shunt=bypass()))
        assert (await next_on(old_stream)).status == "installed"

        assert await rig.reload(holding(new))
        assert await is_closed(old_stream)
        with pytest.raises(m.Refusal, match="known token"):
            await first.status()
        await new_stream.send(m.RevokeOp(id="a"))
        assert "revoked" in (await next_on(new_stream)).reason


async def test_a_request_begun_before_its_token_went_is_refused(rig):
    await rig.start()
    body = bypass().model_dump_json().encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", m.DEFAULT_PORT)
    writer.write(
        b"PUT /api/v1/shunts/late HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\n"
        + f"Authorization: Bearer {sites.token_of('zeek')}\r\n".encode()
        + f"Content-Length: {len(body)}\r\n\r\n".encode()
    )
    async with asyncio.timeout(20):
        await reader.readuntil(b"Continue\r\n\r\n")
        assert await rig.reload(
            TOML.replace('token_file = "zeek.token"', f'token_sha256 = "{"0" * 64}"')
        )
        writer.write(body)
        assert b" 503 " in await reader.readline()
    writer.close()
    assert rig.shunt_flows() == []


async def test_no_request_is_refused_or_lost_while_reloads_come(rig):
    toml = with_keys(TOML, "clients.zeek", "rate = 1e6")
    await rig.start(toml)
    reloads = asyncio.Event()

    async def churn(port):
        count = 0
        async with rig.zeek.stream() as stream:
            await next_on(stream)
            while not reloads.is_set():
                name, count = f"{port}-{count}", count + 1
                await stream.send(m.RequestOp(id=name, shunt=bypass(flow(port))))
                await stream.send(m.RevokeOp(id=name))
                answers = []
                while len(answers) < 2:
                    # The ends of the client's other shunts come too.
                    if (event := await next_on(stream)).id == name:
                        answers.append(event)
                assert [(a.status, a.confirmed) for a in answers] == [
                    ("installed", True),
                    ("ended", True),
                ]
                await rig.zeek.request(f"{name}h", bypass(flow(port)))
                assert (await rig.zeek.revoke(f"{name}h")).confirmed
        return count

    churners = [asyncio.create_task(churn(port)) for port in range(41000, 41004)]
    for n in range(10):
        assert await rig.reload(toml + sites.SECOND_DOMAIN * (n % 2))
    reloads.set()
    assert min(await asyncio.gather(*churners)) > 0
    assert rig.shunt_flows() == []


async def test_a_reload_does_not_bring_back_an_end_that_could_not_be_stored(rig, monkeypatch):
    def fail(*_):
        raise OSError("the disk is full")

    await rig.start()
    await rig.zeek.request("a", bypass())
    monkeypatch.setattr(Database, "write", fail)
    await rig.zeek.revoke("a")
    assert await rig.reload()
    assert (await rig.zeek.get("a")).status == "ended"
    assert rig.shunt_flows() == []


async def test_listeners_move(rig):
    await rig.start()
    async with rig.zeek.stream() as stream:
        await next_on(stream)
        wider = '[api]\nlisten = "0.0.0.0:8653"\nallow_plaintext = true\n'
        assert await rig.reload(TOML + wider)
        assert await is_closed(stream)
    assert await rig.reload(TOML + '[api]\nlisten = "127.0.0.1:18653"\n')
    with pytest.raises(Unreachable):
        await rig.admin.status()
    async with Client("http://127.0.0.1:18653", sites.token_of("zeek")) as client:
        await client.request("a", bypass())


async def test_holds_last_and_bind_the_new_configs_standing_bypasses(rig):
    standing = '[domains.campus.standing_bypasses.a]\nhost = "192.0.2.20"\nproto = "udp"\n'
    standing += "ports = [5001]\n"
    await rig.start()
    await spillway("hold all --for 1h --reason incident --yes")
    assert await rig.reload(TOML + standing)
    await rig.until_state("ready")
    assert not any("5001" in line.partition("priority")[2] for line in rig.flows())
    with pytest.raises(m.Refusal, match="incident"):
        await rig.zeek.request("a", bypass())

    [hold] = (await rig.admin.status()).holds
    await rig.admin.release_hold(hold.id)
    await eventually(lambda: any("tp_dst=5001" in line for line in rig.flows()))
