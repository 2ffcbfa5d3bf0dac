"""`spillway init` and `spillway token`, the keys for TLS, and JSON logs."""

import json
import logging
import re
import stat
import sys

import pytest
from click.testing import CliRunner

from spillway.api.settings import ConfigError
from spillway.api.tokens import find_token, read_token, token_digest
from spillway.cli.main import main
from spillway.config.load import load
from spillway.util.logs import JsonFormatter
from spillway_lab.processes import run
from support import sites
from support.certificates import issue


def spillway(*arguments, status=0):
    result = CliRunner(catch_exceptions=False).invoke(main, list(map(str, arguments)))
    assert result.exit_code == status, result.output
    return result.output


def test_init_writes_a_valid_config_that_holds_no_token(tmp_path):
    folder = tmp_path / "new" / "site"
    made = json.loads(spillway("init", folder, "--dpid", "0xab", "--json"))
    assert "is valid" in spillway("check", made["config"])
    tokens = {name: read_token(folder / f"{name}.token") for name in made["tokens"]}
    for name, token in tokens.items():
        assert token not in (folder / "spillway.toml").read_text()
        assert stat.S_IMODE((folder / f"{name}.token").stat().st_mode) == 0o600
        (folder / f"{name}.token").unlink()
    site = load(folder / "spillway.toml")
    assert site.client_by_digest == {token_digest(token): name for name, token in tokens.items()}
    assert site.config.switches["border"].dpid == 0xAB


def test_the_hints_in_the_config_and_the_output_work(tmp_path):
    said = spillway("init", tmp_path, "--store", tmp_path / 'a "$b".db')
    environment = dict([re.search(r"export (\w+)=(.*)", said).groups()])
    assert find_token(None, environment) == read_token(tmp_path / "admin.token")
    issue(tmp_path, "ca")
    issue(tmp_path, "controller", "ca")
    config = tmp_path / "spillway.toml"
    config.write_text(re.sub(r"# (\w+ = )", r"\1", config.read_text()))
    site = load(config)
    assert site.store_path.name == 'a "$b".db'
    assert site.endpoints["openflow"].trust


@pytest.mark.parametrize("taken", ["spillway.toml", "zeek.token"])
def test_init_overwrites_nothing_and_leaves_no_half(tmp_path, taken):
    (tmp_path / taken).write_text("mine")
    assert "exists already" in spillway("init", tmp_path, status=1)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {taken: "mine"}
    assert "cannot make" in spillway("init", tmp_path / taken, status=1)


def test_a_new_token_comes_with_the_line_for_the_config(tmp_path):
    path = tmp_path / "script.token"
    line = spillway("token", "new", path)
    site = load(sites.write_site(tmp_path, f"{sites.TOML}[clients.script]\n{line}"))
    assert site.client_by_digest[token_digest(read_token(path))] == "script"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "exists already" in spillway("token", "new", path, status=1)
    assert spillway("token", "digest", path) == line


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ('[api]\nlisten = "0.0.0.0:8653"', "api.listen: .* allow_plaintext = true"),
        ('[openflow]\nlisten = "[::]:6653"', "openflow.listen: .* allow_plaintext = true"),
        ('[scipass]\nenabled = true\nlisten = "192.0.2.2:80"', "scipass.listen: .* beyond"),
        ("[api]\nallow_plaintext = true\ntls = { OURS }", "speaks nothing else"),
        ("[openflow]\ntls = { OURS }", "openflow.tls.ca: missing"),
        ('[openflow]\ntls = { OURS, ca = "ca.key" }', "openflow.tls.ca: .* no certificate"),
        ('[api]\ntls = { certificate = "no.pem", key = "ca.key" }', "certificate: .* cannot read"),
        ('[api]\ntls = { certificate = "ca.pem", key = "locked.key" }', "key: it has a passphrase"),
        (f'[switches.b]\ndpid = 2\ncertificate_sha256 = "{"AB:" * 31}AB"', "needs openflow.tls"),
        ("[clients.script]\ntoken_sha256 = []", "token_sha256: expected a SHA-256"),
        ('[clients.script]\ntoken_sha256 = ["secret", 1]', "token_sha256: expected a SHA-256"),
        ('[clients.script]\ntoken_sha256 = ["ZEEK"]', "has the same token as zeek"),
    ],
)
def test_a_fault_in_listeners_or_digests_is_named(tmp_path, keys, complaint):
    issue(tmp_path, "ca")
    locked = "-aes128", "-passout", "pass:secret", "-out", tmp_path / "locked.key"
    run("openssl", "pkey", "-in", tmp_path / "ca.key", *locked)
    keys = keys.replace("OURS", 'certificate = "ca.pem", key = "ca.key"')
    keys = keys.replace("ZEEK", token_digest(sites.token_of("zeek")).hex())
    with pytest.raises(ConfigError, match=complaint):
        load(sites.write_site(tmp_path, sites.TOML + keys))


def test_a_token_given_as_a_digest_is_not_repeated(tmp_path):
    toml = sites.TOML + '[clients.script]\ntoken_sha256 = "a-real-token-0123456789"'
    assert "a-real-token" not in spillway("check", sites.write_site(tmp_path, toml), status=1)


def test_a_json_line_is_one_line_with_the_records_fields():
    path = "/a\n\x1b[2J\u202e\udcff"
    try:
        raise ValueError("why")
    except ValueError:
        record = logging.LogRecord("part", logging.ERROR, "", 0, "at %s", (path,), sys.exc_info())
    record.created, record.fields = 0.5, {"path": path, "bytes": 7, "level": "forged"}
    line = JsonFormatter().format(record)
    assert line.isascii()
    assert line.isprintable()
    parsed = json.loads(line)
    assert parsed.pop("exception").endswith("ValueError: why")
    assert parsed == {
        "time": "1970-01-01T00:00:00.500000Z",
        "level": "error",
        "logger": "part",
        "message": f"at {path}",
        "path": path,
        "bytes": 7,
    }
