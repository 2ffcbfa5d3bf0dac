"""TLS for the API and SciPass's routes, and mutual TLS with Open vSwitch."""

import asyncio
import ssl

import aiohttp
import pytest

from spillway.api import messages as m
from spillway.api.client import Client, Unreachable
from spillway.app import listeners
from spillway_lab.processes import run
from support import sites
from support.certificates import issue, trusting
from support.commands import spillway
from support.harness import SETTINGS
from support.sites import TOML, bypass, with_keys
from support.waiting import eventually

pytestmark = pytest.mark.lab

URL = "https://127.0.0.1:8653"
OURS = 'certificate = "controller.pem", key = "controller.key"'
API = f"[api]\ntls = {{ {OURS} }}\n[scipass]\nenabled = true\ntls = {{ {OURS} }}\n"
MUTUAL = SETTINGS + f'tls = {{ {OURS}, ca = "ca.pem" }}\n'


@pytest.fixture
def folder(harness):
    for name, signer in (("ca", None), ("other-ca", None), ("controller", "ca")):
        issue(harness.folder, name, signer)
    return harness.folder


def secure(folder, ca="ca", url=URL):
    return Client(url, sites.token_of("zeek"), trusting(folder, ca))


async def test_the_api_takes_only_tls(harness, folder):
    await harness.start(TOML + API)
    async with secure(folder) as client, client.stream() as stream:
        # This is more than the server reads at once.
        long = bypass(path="\N{SNOWMAN}" * 4000)
        assert (await client.request("a", long)).status == "installed"
        assert isinstance(await stream.receive(), m.Welcome)
    async with aiohttp.request(
        "GET",
        "https://127.0.0.1:8080/scipass/switches",
        headers={"Authorization": f"Bearer {sites.token_of('admin')}"},
        connector=(connector := aiohttp.TCPConnector(ssl=trusting(folder))),
    ) as response:
        assert response.status == 200
    await connector.close()

    assert "border" in await spillway(f"status --url {URL} --ca-file {folder}/ca.pem")
    for options, status, complaint in (
        ("", 1, "does it need https?"),
        (f"--url {URL}", 1, "a private CA must be given"),
        (f"--url {URL} --ca-file {folder}/other-ca.pem", 1, "is refused: unable to get"),
        (f"--url https://localhost:8653 --ca-file {folder}/ca.pem", 1, "Hostname mismatch"),
        (f"--url {URL} --ca-file {folder}/ca.key", 2, "holds no certificate"),
        (f"--url {URL} --ca-file {folder}/none.pem", 2, "cannot read"),
        (f"--ca-file {folder}/ca.pem", 2, "would not be encrypted"),
    ):
        assert complaint in await spillway(f"status {options}", status=status)


async def test_a_reload_takes_a_new_certificate_and_keeps_the_streams(harness, folder):
    await harness.start(TOML + API)
    async with secure(folder) as client, client.stream() as stream:
        await stream.receive()
        (folder / "controller.key").write_bytes((folder / "ca.key").read_bytes())
        assert not await harness.reload(TOML + API)
        assert "key values mismatch" in harness.controller.reload_problem
        async with secure(folder) as newcomer:
            await newcomer.status()

        issue(folder, "controller", "other-ca")
        assert await harness.reload(TOML + API)
        async with secure(folder, "other-ca") as newcomer, secure(folder) as outdated:
            await newcomer.status()
            with pytest.raises(Unreachable, match="is refused"):
                await outdated.status()
        await stream.send(m.RequestOp(id="a", shunt=bypass()))
        assert (await stream.receive()).status == "installed"


async def test_turning_tls_on_closes_what_is_not_encrypted(harness, folder):
    await harness.start()
    async with harness.zeek.stream() as stream:
        await stream.receive()
        assert await harness.reload(TOML + API)
        with pytest.raises(Unreachable):
            await asyncio.wait_for(stream.receive(), 20)


async def test_silent_peers_keep_no_one_out(harness, folder, monkeypatch):
    monkeypatch.setattr(listeners, "MAX_HANDSHAKES", 4)
    await harness.start(TOML + API)
    silent = [await asyncio.open_connection("127.0.0.1", 8653) for _ in range(8)]
    async with secure(folder) as client, asyncio.timeout(listeners.HANDSHAKE_TIMEOUT / 2):
        await client.status()
        assert [await reader.read() for reader, _ in silent[:4]] == [b""] * 4
    for _, writer in silent:
        writer.close()


async def test_a_switch_needs_our_ca_and_its_own_certificate(harness, folder, caplog):
    prints = {name: issue(folder, name, "ca") for name in ("border", "neighbour")}
    issue(folder, "stranger", "other-ca")

    def bound(*names):
        return with_keys(
            TOML, "switches.border", f"certificate_sha256 = {[prints[n] for n in names]}"
        )

    async def connect_as(name):
        caplog.clear()
        files = folder / f"{name}.key", folder / f"{name}.pem", folder / "ca.pem"
        await asyncio.to_thread(run, "ovs-vsctl", "set-ssl", *files)
        run("ovs-vsctl", "set", "controller", "border", 'target="ssl:127.0.0.1:6653"')

    async def turned_away(why):
        await eventually(lambda: why in caplog.text)
        assert not harness.switches["border"].ready

    await harness.start()
    assert await harness.reload(bound("border"), MUTUAL)
    await turned_away("openflow.tls: no handshake with 127.0.0.1: wrong version number")
    await connect_as("stranger")
    await turned_away("its certificate is refused")
    await connect_as("neighbour")
    await turned_away(f"{prints['neighbour']}, is not in switches.border.certificate_sha256")

    # A peer with no certificate gets no hello.
    with pytest.raises((ssl.SSLError, ConnectionError, asyncio.IncompleteReadError)):  # noqa: PT012
        reader, _ = await asyncio.open_connection("127.0.0.1", 6653, ssl=trusting(folder))
        await asyncio.wait_for(reader.readexactly(8), 20)

    await connect_as("border")
    await harness.until_state("ready")
    await harness.zeek.request("a", bypass())
    assert len(harness.shunt_flows()) == 4

    connection = harness.switches["border"].connection
    assert await harness.reload(bound("border", "neighbour"), MUTUAL)
    assert harness.switches["border"].connection is connection
    assert await harness.reload(bound("neighbour"), MUTUAL)
    await turned_away(f"{prints['border']}, is not in")
    assert len(harness.shunt_flows()) == 4

    assert await harness.reload(TOML, MUTUAL)
    await harness.until_state("ready")
    caplog.clear()
    (folder / "ca.pem").write_bytes((folder / "other-ca.pem").read_bytes())
    assert await harness.reload(TOML, MUTUAL)
    await harness.until_state("disconnected")
    await turned_away("no handshake")
    run("ovs-vsctl", "del-ssl")


async def test_bursts_that_are_read_in_turns_arrive_whole(harness, folder):
    await harness.start(TOML + API)

    async def burst(client, name):
        async with client.stream() as stream:
            await stream.receive()
            for number in range(50):
                await stream.send(m.RevokeOp(id=f"{name}{number}", reason="x" * 400))
            return {(await stream.receive()).id for _ in range(50)}

    async with asyncio.timeout(60), secure(folder) as client:
        answered = await asyncio.gather(*(burst(client, name) for name in "abcd"))
    assert [len(ids) for ids in answered] == [50] * 4
