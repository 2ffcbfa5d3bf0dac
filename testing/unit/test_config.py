"""Reading a config, through `spillway check`."""

import hashlib
import json
import re

import pytest
from click.testing import CliRunner

from spillway.api.tokens import token_digest
from spillway.api.values import format_duration, parse_dpid, parse_duration
from spillway.cli.main import main
from spillway.inspect.needs import load_site
from support.sites import PASSIVE, REPOSITORY, SECOND_DOMAIN, TOML, token_of, with_keys, write_site


def check(path, *options):
    return CliRunner().invoke(main, ["check", str(path), *options], catch_exceptions=False)


def test_a_good_config_is_summed_up(tmp_path):
    path = write_site(tmp_path, TOML + SECOND_DOMAIN)
    assert "is valid" in check(path).output
    border = json.loads(check(path, "--json").output)["switches"]["border"]
    assert (border["domains"], border["default_entries"]) == (["campus", "annex"], 672)


def test_it_listens_on_loopback_unless_told_otherwise(tmp_path):
    config = load_site(write_site(tmp_path)).config
    assert (str(config.api.listen), str(config.openflow.listen)) == (
        "127.0.0.1:8653",
        "127.0.0.1:6653",
    )


LAST_KEY = "{ zeek-2 = 7 }\n"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "wan_port = 3\n",
            "wan_prot = 3\n",
            "domains.campus.wan_prot: unknown key; did you mean wan_port?",
        ),
        ("wan_port = 3\n", "", "domains.campus.wan_port: missing"),
        ("wan_port = 3\n", 'wan_port = "3"\n', "wan_port: expected a valid integer (found '3')"),
        ("wan_port = 3\n", "wan_port = 0\n", "wan_port: expected greater than or equal to 1"),
        (
            "wan_port = 3\n",
            "wan_port = 1\n",
            "wan_port: port 1 is already domains.campus.lan[0].port",
        ),
        ("wan_port = 3\n", "wan_port = \n", "not valid TOML: Invalid value (at line 11"),
        (
            "192.0.2.128/25",
            "192.0.2.130/25",
            "lan[1].prefixes[0]: host bits are set; write 192.0.2.128/25",
        ),
        ("192.0.2.128/25", "192.0.2.0/24", "campus.lan: 192.0.2.0/24 overlaps 192.0.2.0/25"),
        ("zeek-2 = 7", "zeek-2 = 6", "zeek-2: port 6 is already domains.campus.sensor_groups.a"),
        ("zeek-2 = 7", "zeek-1 = 7", "b.sensors.zeek-1: group a has a sensor of this name"),
        (LAST_KEY, LAST_KEY + "balancer.max_prefixes = 3", "max_prefixes: 3 is too few"),
        (LAST_KEY, LAST_KEY + "balancer.tolerance = nan", "balancer.tolerance: expected"),
        (LAST_KEY, LAST_KEY + "balancer.interval = 0", "interval: a duration must be above"),
        (LAST_KEY, LAST_KEY + 'default_group = "c"', "default_group: no such sensor group"),
        (LAST_KEY, LAST_KEY + 'sensor_groups.a.capacity = "1GB"', "expected bits a second"),
        (LAST_KEY, LAST_KEY + "sensor_groups.a.capacity = 10", "did you leave out the M or G"),
        (
            LAST_KEY,
            LAST_KEY + 'mode = "tap"',
            "mode: expected 'science-dmz', 'inline', 'passive' or",
        ),
        (LAST_KEY, LAST_KEY + 'mode = "inline"', 'firewall: mode "inline" has none'),
        (LAST_KEY, LAST_KEY + 'mode = "passive"', 'lan: mode "passive" has none'),
        (LAST_KEY, LAST_KEY + "tap_ports = [9]", 'tap_ports: mode "science-dmz" has none'),
        ("192.0.2.128/25", "campus", "expected a prefix such as 192.0.2.0/24"),
        ("192.0.2.128/25", "::/0", "::/0 cannot be local"),
        ('["192.0.2.128/25"]', '"192.0.2.128/25"', "prefixes: expected a list in square brackets"),
        ('["192.0.2.128/25"]', "[]", "lan[1].prefixes: empty"),
        (
            'switch = "border"',
            'switch = "core"',
            "campus.switch: no such switch; use one of border",
        ),
        ('dpid = "01"', 'dpid = "switch-1"', "border.dpid: expected a datapath id"),
        (
            "[domains.campus]",
            "tcp_flags = false\n[domains.campus]\nearly_bypass = true",
            "delete switches.border.tcp_flags",
        ),
        (
            'dpid = "01"',
            'dpid = "01"\nmax_entries = 20',
            "the default paths need 408 entries",
        ),
        ('"other.token"', '"zeek.token"', "clients.other: has the same token as zeek"),
        ('"other.token"', '"lost.token"', "clients.other.token_file: cannot read"),
        ('"other.token"', '"spillway.toml"', "a token is one word"),
        ('token_file = "other.token"', "", "give exactly one of token_file and token_sha256"),
        ('"block"]', '"drop"]', "actions[1]: expected 'bypass', 'whitelist' or 'block'"),
        ('"block"]', '"block"]\nopen_ports = 2', "only an operator may leave both ports open"),
        (
            '"block"]',
            '"block"]\nmax_lifetime = "soon"',
            "max_lifetime: expected a duration such as",
        ),
        ('"block"]', '"block"]\ndomains = ["moon"]', "no domain moon; use campus"),
        ('"block"]', '"block"]\nlocal_nets = ["10.0.0.0/8"]', "is outside the client's domains"),
        ("[clients.other]", '[clients."o\\u001b[2J"]', "clients.o\\x1b[2J: a name is up to 64"),
        (
            "[switches.border]",
            '[api]\nlisten = "8653"\n[switches.border]',
            "api.listen: expected an address",
        ),
        (
            "[switches.border]",
            '[store]\npath = "no/db"\n[switches.border]',
            "store.path: the folder",
        ),
        ("[switches.border]", '[store]\npath = "."\n[switches.border]', "is a folder"),
        (
            "[switches.border]",
            '[api]\nlisten = "127.0.0.1:6653"\n[switches.border]',
            "openflow.listen is the same",
        ),
        pytest.param("wan_port = 3", "wan_port = " + "[" * 5000, "not valid TOML", id="nested"),
        ("[switches.border]", "[[switches]]", "switches: expected a table of names"),
    ],
)
def test_a_fault_names_the_file_the_key_and_what_would_be_right(tmp_path, old, new, message):
    assert old in TOML
    path = write_site(tmp_path, TOML.replace(old, new, 1))
    result = check(path)
    assert result.exit_code == 1
    [line] = result.output.splitlines()
    assert line.startswith(f"Error: {path}: ")
    assert message in line
    assert json.loads(check(path, "--json").output) == {"ok": False, "errors": [line[7:]]}


LAST_KEY = "{ zeek-2 = 7 }\n"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tap_ports = [1, 3]\n", "", 'tap_ports: missing; mode "passive" needs'),
        ("[1, 3]", "[]", 'tap_ports: expected a list of ports in square brackets, or "any"'),
        ("[1, 3]", "[1, 1]", "tap_ports[1]: port 1 is already domains.campus.tap_ports[0]"),
        ("[1, 3]", '"any"', 'tap_ports: "any" would take the traffic of the other domains'),
        ('24", ', '24", "192.0.2.8/29", ', "local_prefixes: 192.0.2.0/24 overlaps 192.0.2.8/29"),
    ],
)
def test_faults_of_a_passive_domain(tmp_path, old, new, message):
    assert old in PASSIVE
    assert message in check(write_site(tmp_path, PASSIVE.replace(old, new) + SECOND_DOMAIN)).output


def test_a_file_that_cannot_be_read(tmp_path):
    assert "No such file" in check(tmp_path / "none.toml").output
    assert "Is a directory" in check(tmp_path).output
    (tmp_path / "latin.toml").write_bytes(b"\n# caf\xe9\n")
    assert "line 2 is not UTF-8" in check(tmp_path / "latin.toml").output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = write_site(tmp_path)
    clean = load_site(path)
    path.write_bytes(TOML.replace("\n", "\r\n").encode(encoding))
    (tmp_path / "zeek.token").write_bytes(f"{token_of('zeek')}\r\n".encode("utf-8-sig"))
    assert load_site(path) == clean


def test_a_token_may_be_given_by_its_hash(tmp_path):
    digest = hashlib.sha256(b"a-token-kept-elsewhere").hexdigest()
    toml = with_keys(TOML + "[clients.script]\n", "clients.script", f'token_sha256 = "{digest}"')
    site = load_site(write_site(tmp_path, toml))
    assert site.client_by_digest[token_digest("a-token-kept-elsewhere")] == "script"


@pytest.mark.parametrize(
    "written",
    [
        0xAB01,
        "ab01",
        "0xAB01",
        "000000000000ab01",
        "00:00:00:00:00:00:ab:01",
        "00-00-00-00-AB-01",
        "0000.0000.ab01",
        "dpid:000000000000ab01",
    ],
)
def test_datapath_ids(written):
    assert parse_dpid(written) == 0xAB01


@pytest.mark.parametrize(
    ("written", "seconds"), [(90, 90), ("0.5s", 0.5), ("1h30m", 5400), ("2D 1s", 172801)]
)
def test_durations(written, seconds):
    assert parse_duration(written) == seconds
    assert seconds < 1 or parse_duration(format_duration(seconds)) == seconds


@pytest.mark.parametrize("page", ["reference/configuration", "how-to/share-traffic-among-sensors"])
def test_the_manuals_example_is_valid(tmp_path, page):
    manual = (REPOSITORY / f"docs/{page}.md").read_text()
    example = re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1]
    assert "is valid" in check(write_site(tmp_path, example)).output
