"""The firewall agent's commands that need no firewall, and its reading of the kernel's entries."""

import codecs
import io
import json
import re
import tomllib
from ipaddress import ip_address

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from spillway.api.firewall import Bypass, Region
from spillway.api.messages import Action
from spillway.config.load import load
from spillway_firewall import host, marks, netlink
from spillway_firewall.cli import main
from spillway_firewall.config import Config
from spillway_firewall.connections import SEEN_REPLY, TCP, UDP, Entry, Field, Key, State
from spillway_firewall.owned_prefixes import OwnedPrefixes
from spillway_firewall.refresher import ConntrackRefresher
from support.sites import flow

NFSHUNT = {
    "delete_flows_on_startup": False,
    "default_shunt_timeout": 25,
    "ports": [{"fast": 7, "slow": 17, "physdev": 3}, {"fast": 8, "slow": 18, "physdevin": 4}],
    "mark_actions": {"0": "ignore", "5": "shunt", "6": "block"},
}
ANSWERS = "--local", "192.0.2.0/24", "--local", "2001:db8:1::/48", "--wan-port", "7"


def invoke(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert not isinstance(result.exception, Exception), result.exception
    return result


def run_import(folder, content, *options):
    folder.mkdir(exist_ok=True)
    path = folder / "nfshunt.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return invoke("import", path, "-o", folder, *options)


def test_an_import_writes_configs_that_work(tmp_path):
    result = run_import(tmp_path, NFSHUNT | {"colour": 1}, *ANSWERS, "--dpid", "0:a1", "--json")
    assert [note.split(":")[0] for note in json.loads(result.stdout)["notes"]] == [
        "colour",
        "delete_flows_on_shutdown",
    ]
    config = load(tmp_path / "spillway.toml").config
    campus = config.domains["campus"]
    assert config.switches["border"].dpid == 0xA1
    assert ([lan.port for lan in campus.lan], campus.wan_port) == ([8], 7)
    assert (campus.firewall.lan_port, campus.firewall.wan_port) == (18, 17)
    assert config.agents_of("campus") == ["firewall"]
    agent = Config.model_validate(tomllib.loads((tmp_path / "firewall.toml").read_text()))
    assert (agent.lan_number, agent.wan_number) == (4, 3)
    assert (agent.shunt_idle_timeout, agent.block_idle_timeout) == (25, 10)
    assert marks.asked_for(0x10050000, agent) is Action.BYPASS
    assert (tmp_path / "firewall.token").stat().st_mode & 0o077 == 0
    assert "0x10050000" in invoke("rules", "-c", tmp_path / "firewall.toml").stdout


def test_an_import_overwrites_nothing(tmp_path):
    (tmp_path / "spillway.toml").write_text("mine")
    assert "spillway.toml exists" in run_import(tmp_path, NFSHUNT, *ANSWERS).stderr
    assert (tmp_path / "spillway.toml").read_text() == "mine"
    assert not (tmp_path / "firewall.toml").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_import_reads_what_windows_saves(tmp_path, encoding):
    saved = json.dumps(NFSHUNT, indent=2).replace("\n", "\r\n").encode(encoding)
    assert saved.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16))
    for name, content in (("clean", NFSHUNT), ("saved", saved)):
        run_import(tmp_path / name, content, *ANSWERS)
    for file in ("firewall.toml", "spillway.toml"):
        texts = ((tmp_path / name / file).read_text() for name in ("clean", "saved"))
        assert len({re.sub("token_sha256 = .*", "", text) for text in texts}) == 1


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (NFSHUNT, (), "give --local for each prefix"),
        (NFSHUNT, (), "give --wan-port 7 or 8"),
        (NFSHUNT, (*ANSWERS, "--wan-port", "17"), "give --wan-port 7 or 8"),
        (NFSHUNT, (*ANSWERS, "--local", "192.0.2.0/25"), "overlaps"),
        (NFSHUNT, (*ANSWERS, "--local", "0.0.0.0/0"), "cannot be local"),
        (NFSHUNT, (*ANSWERS, "--local", "192.0.3.1/24"), "host bits are set"),
        (b"{", ANSWERS, "not valid JSON"),
        (b"[]", ANSWERS, "nfshunt.json"),
        ({"ports": NFSHUNT["ports"]}, ANSWERS, "mark_actions: missing"),
        (NFSHUNT | {"ports": NFSHUNT["ports"] * 2}, ANSWERS, "has two sides"),
        (NFSHUNT | {"ports": NFSHUNT["ports"][:1] * 2}, ANSWERS, "is used twice"),
        (NFSHUNT | {"mark_actions": {"1": "drop"}}, ANSWERS, "mark_actions.1"),
        (NFSHUNT | {"mark_actions": {"16": "shunt"}}, ANSWERS, "from 0 to 15"),
        (NFSHUNT | {"default_shunt_timeout": -1}, ANSWERS, "default_shunt_timeout"),
    ],
)
def test_an_import_names_what_it_lacks_and_writes_nothing(tmp_path, content, options, message):
    result = run_import(tmp_path, content, *options)
    assert result.exit_code != 0
    assert message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["nfshunt.json"]


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("lan_numbr = 1", "did you mean lan_number?"),
        ("lan_number = 2", "each side needs its own"),
        ("lan_number = 16", "lan_number: "),
        ('mark_actions = { 1 = "shunt" }', 'needs an "ignore"'),
        ('lan_interface = "a; flush ruleset"', "lan_interface: "),
        ('routed = true\ncluster.interface = "sync"', "a routing firewall cannot be a member"),
        ('url = "127.0.0.1"', "must be like http://"),
    ],
)
def test_a_wrong_config_names_the_file_and_the_key(tmp_path, toml, message):
    (tmp_path / "firewall.toml").write_text(toml)
    result = invoke("check", "-c", tmp_path / "firewall.toml")
    assert result.exit_code == 1
    assert "firewall.toml: " in result.stderr
    assert message in result.stderr


@pytest.mark.parametrize("kind", ["nftables", "iptables"])
def test_an_interfaces_name_cannot_add_a_rule_or_a_command(kind):
    result = invoke("rules", kind, "--lan", 'a" accept; id', "--wan", "b")
    assert (result.exit_code, result.stdout) == (2, "")


def entry(key, mark, state=None, status=SEEN_REPLY, reply=None):
    fields = key.encode() + (reply or key.reverse).encode(Field.REPLY)
    fields += netlink.number(Field.MARK, mark) + netlink.number(Field.STATUS, status)
    if state is not None:
        fields += netlink.nested(
            Field.PROTOCOL_INFO, netlink.nested(1, netlink.number(1, state, 1))
        )
    return Entry(netlink.attributes(fields))


@given(st.sampled_from([4, 16]), st.data(), st.integers(0, 65535), st.integers(0, 65535))
def test_a_key_reads_back_as_it_was_written(size, data, src_port, dst_port):
    src, dst = (data.draw(st.binary(min_size=size, max_size=size)) for _ in range(2))
    key = Key(TCP, src, src_port, dst, dst_port)
    assert entry(key, 0).key == key


@pytest.mark.parametrize(
    ("proto", "state", "status", "bypass", "block"),
    [
        (TCP, State.SYN_SENT, 0, False, True),
        (TCP, State.SYN_RECEIVED, SEEN_REPLY, False, True),
        (TCP, State.ESTABLISHED, SEEN_REPLY, True, True),
        (TCP, State.ESTABLISHED, 0, False, True),
        *((TCP, State(closing), SEEN_REPLY, False, False) for closing in range(4, 9)),
        (UDP, None, 0, False, True),
        (UDP, None, SEEN_REPLY, True, True),
    ],
)
def test_when_a_marked_connection_is_due(proto, state, status, bypass, block):
    key = Key(proto, ip_address("192.0.2.1").packed, 1, ip_address("198.51.100.1").packed, 2)
    marked = entry(key, 0x7211BEEF, state, status)
    assert marks.is_due(marked, Action.BYPASS, Config()) is bypass
    assert marks.is_due(marked, Action.BLOCK, Config()) is block


@given(st.integers(0, 0xFFFF))
def test_the_administrators_bits_mean_nothing(low):
    actions = [
        marks.asked_for(high | low, Config()) for high in (0x61210000, 0x71200000, 0x71210000)
    ]
    assert actions == [None, None, Action.BYPASS]


def test_a_kernel_without_br_netfilter_is_told_how_to_load_it(tmp_path, monkeypatch):
    settings = tmp_path / "net/netfilter"
    settings.mkdir(parents=True)
    (settings / "nf_conntrack_events").write_text("1")
    monkeypatch.setattr(host, "_SYSCTL", tmp_path)
    monkeypatch.setattr(host, "Events", io.BytesIO)
    with pytest.raises(host.HostError, match=r"does not reach Netfilter.*modprobe br_netfilter"):
        host.check(routed=False)


def test_a_router_needs_forwarding_and_no_br_netfilter(tmp_path, monkeypatch):
    for folder in ("net/netfilter", "net/ipv4"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "net/netfilter/nf_conntrack_events").write_text("1")
    monkeypatch.setattr(host, "_SYSCTL", tmp_path)
    monkeypatch.setattr(host, "Events", io.BytesIO)
    with pytest.raises(host.HostError, match=r"does not route.*ip_forward=1"):
        host.check(routed=True)
    (tmp_path / "net/ipv4/ip_forward").write_text("1")
    host.check(routed=True)
    assert host.faults(routed=True) == []
    with pytest.raises(host.HostError, match="set `routed = true`"):
        host.check(routed=False)


def test_a_router_is_refused_the_iptables_rules(tmp_path):
    (tmp_path / "firewall.toml").write_text("routed = true")
    result = invoke("rules", "iptables", "-c", tmp_path / "firewall.toml")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "this firewall routes; use `spillway-firewall rules nftables`" in result.stderr


def test_the_end_of_a_rejoin_has_no_work_for_bypasses_that_are_still_live():
    # None of the connections crosses this member, so it needs no conntrack.
    elsewhere = OwnedPrefixes(Region(local=[], slots=[], outside=False))
    refresher = ConntrackRefresher(None, elsewhere, host.Timeouts(300, 30), 60)
    bypasses = [Bypass(key=f"z/{n}", match=flow(n + 1), seconds_left=60) for n in range(1000)]
    for _ in range(2):
        refresher.begin_sync()
        for bypass in bypasses:
            refresher.keep(bypass)
    # A walk over them would pause after each hundred.
    assert list(refresher.finish_sync().__await__()) == []
