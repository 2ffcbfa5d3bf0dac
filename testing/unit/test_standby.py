"""The parts of a standby that need no etcd: its config, the search for a leader, and the terms."""

import asyncio
import struct
import subprocess
import sys

import pytest

from spillway.api import leader
from spillway.api.access import Access
from spillway.api.client import check_url
from spillway.api.leader import LeaderSearch, NoLeader, Unreachable
from spillway.api.settings import ConfigError
from spillway.api.standby import Candidacy, Health
from spillway.app import terms
from spillway.config.digests import differences, digests_of
from spillway.config.load import load
from spillway.storage.sqlite import open_store
from spillway_lab.bench.faults.standby.witness import Witness
from support import sites
from support.certificates import issue

ETCD = '[etcd]\nendpoints = ["https://10.0.0.1:2379"]\n'


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("[etcd]\n", "etcd.endpoints: missing"),
        ('[etcd]\nendpoints = "https://a:1"\n', "expected a list"),
        ('[etcd]\nendpoints = ["10.0.0.1:2379"]\n', "expected a URL with a port"),
        ('[etcd]\nendpoints = ["https://a:1,https://b:1"]\n', "its own quotes"),
        ('[etcd]\nendpoints = ["https://me:secret@a:1"]\n', "only a scheme, a host and a port"),
        (ETCD.replace("https", "http"), "would not be encrypted"),
        (ETCD.replace("https", "http") + 'ca = "ca.pem"\n', "would not use the certificates"),
        (ETCD + 'user = "spillway"\n', "etcd.password_file: missing; user needs it"),
        (ETCD + 'key = "admin.token"\n', "etcd.certificate: missing; key needs it"),
        (ETCD + 'ca = "absent.pem"\n', "etcd.ca: .*cannot read it"),
        (ETCD + 'ca = "admin.token"\n', "holds no certificate"),
        (ETCD + 'certificate = "admin.token"\nkey = "admin.token"\n', "must be in PEM format"),
        (ETCD + 'lease = "1s"\n', "etcd.lease"),
        (ETCD + 'lease = "2500ms"\n', "whole seconds"),
    ],
)
def test_a_bad_section_is_refused_with_its_key(tmp_path, section, message):
    with pytest.raises(ConfigError, match=message):
        load(sites.write_site(tmp_path, section + sites.TOML))


def test_a_certificate_that_was_made_for_another_controller_is_refused(tmp_path):
    issue(tmp_path, "ca")
    issue(tmp_path, "a", "ca", ["127.0.0.1"])
    api = '[api]\ntls = { certificate = "a.pem", key = "a.key" }\n'
    assert load(sites.write_site(tmp_path, ETCD + api + sites.TOML)).etcd.url.startswith("https:")
    with pytest.raises(ConfigError, match=r"api.tls.certificate: it does not name 127\.0\.0\.2"):
        load(sites.write_site(tmp_path, ETCD + api + 'listen = "127.0.0.2:1"\n' + sites.TOML))


def test_configs_differ_only_in_what_changes_the_border(tmp_path):
    def digests(toml):
        return digests_of(load(sites.write_site(tmp_path, toml)))

    usual = digests(sites.TOML)
    of_the_host = ETCD + '[api]\nlisten = "127.0.0.2:1"\n[store]\npath = "b.db"\n'
    spelt_out = sites.with_keys(
        sites.TOML, "switches.border", 'max_entries = 2000\naddress = "::1"'
    )
    assert digests(of_the_host + spelt_out) == usual
    moved = sites.TOML.replace("zeek-2 = 7", "zeek-2 = 9") + sites.SECOND_DOMAIN
    assert differences(usual, digests(moved)) == ["domains.annex", "domains.campus"]
    rotated = sites.TOML.replace('"zeek.token"', '"sensor-1.token"')
    assert differences(usual, digests(rotated)) == ["clients.zeek"]


def test_every_process_has_the_same_digests(tmp_path):
    many = ", ".join(f'"{digit * 64}"' for digit in "56789")
    toml = sites.with_standing(sites.CLUSTER) + f"[clients.many]\ntoken_sha256 = [{many}]\n"
    program = (
        "import pathlib, sys; from spillway.config import digests, load; "
        "print(digests.digests_of(load.load(pathlib.Path(sys.argv[1]))))"
    )
    command = sys.executable, "-c", program, sites.write_site(tmp_path, toml)
    assert subprocess.check_output(command, text=True).strip() == str(digests_of(load(command[3])))


def test_several_urls_are_written_with_commas(tmp_path):
    assert check_url(" http://a:1/, http://b:1,http://a:1,") == "http://a:1,http://b:1"
    for bad in ("", "http://a:1,b:1", ",".join(f"http://a:{port}" for port in range(1, 10))):
        with pytest.raises(ValueError, match="with commas between"):
            check_url(bad)
    with pytest.raises(ValueError, match="http://b:1 would not be encrypted"):
        Access("https://a:1,http://b:1", None, tmp_path)


def leading(generation, has_lease=True):
    return Candidacy(leads=True, generation=generation, has_lease=has_lease)


STANDBY = Candidacy(leads=False, generation=0, has_lease=False)


@pytest.fixture
def roles(monkeypatch):
    for name in ("SEARCH_TIMEOUT", "ANSWER_TIMEOUT", "WATCH_INTERVAL"):
        monkeypatch.setattr(leader, name, 0.05)
    return {}


@pytest.fixture
def search(roles):
    async def health(url):
        if url not in roles:
            raise Unreachable(f"nothing at {url}")
        if roles[url] == "paused":
            await asyncio.Future()
        return Health(alive=True, ready=True, election=roles[url])

    return LeaderSearch(["a", "b"], health)


@pytest.mark.parametrize(
    "answers",
    [
        {"b": leading(1)},
        {"a": STANDBY, "b": leading(1, has_lease=False)},
        {"a": "paused", "b": leading(2, has_lease=False)},
        {"a": leading(1, has_lease=False), "b": leading(2, has_lease=False)},
        {"a": STANDBY, "b": None},
    ],
)
async def test_the_latest_leader_is_found(roles, search, answers):
    roles |= answers
    assert await search.find() == "b"


async def test_a_client_goes_back_to_a_lower_generation_only_on_etcds_word(roles, search):
    roles |= {"a": leading(4), "b": STANDBY}
    assert await search.find() == "a"
    replaced = asyncio.create_task(search.replaced("a"))
    assert not (await asyncio.wait([replaced], timeout=0.2))[0]
    roles |= {"a": leading(4, has_lease=False), "b": leading(5)}
    await replaced
    assert await search.find() == "b"

    del roles["b"]
    search.forget("b")
    with pytest.raises(NoLeader, match="a has been replaced; nothing at b"):
        await search.find()
    roles["a"] = leading(1)
    assert await search.find() == "a"


async def test_the_spans_of_other_leaders_are_those_in_the_period(tmp_path, monkeypatch):
    async def spans(since=None, until=None):
        found = await terms.led_by_others(store, since, until)
        return [(span.controller, span.since, span.until) for span in found]

    async with open_store(tmp_path / "store.db") as store:
        await terms.begin_term(store, "")
        assert await spans() == []
        for at, name in enumerate("abbac", 1):
            monkeypatch.setattr(terms.time, "time", lambda at=at: 100.0 * at)
            terms.note_name(store, name)
            await terms.begin_term(store, f"http://{name}:1")
        terms.note_name(store, "b")
        assert await spans() == [("c", 500, None), ("a", 400, 500), ("a", None, 200)]
        assert await spans(200, 400) == []
        assert await spans(450, 460) == [("a", 400, 500)]


def test_the_witness_counts_only_what_the_switch_took_from_a_replaced_leader():
    def message(kind, xid, body=b""):
        return struct.pack("!BBHI", 4, kind, 8 + len(body), xid) + body

    def change(session, *, refused=False):
        witness.request(session, message(14, 1))
        witness.request(session, message(20, 2))
        for reply in [message(1, 1)] * refused + [message(21, 2)]:
            witness.reply(session, reply)

    witness = Witness()
    for generation, session in enumerate("ab", 1):
        witness.reply(session, message(25, 9, struct.pack("!I4xQ", 2, generation)))
        change(session)
    change("a", refused=True)
    assert witness.changes == {"by_master": 2, "by_another": 0, "fenced": 1}
    change("a")
    change("with no role")
    assert witness.changes["by_another"] == 2
