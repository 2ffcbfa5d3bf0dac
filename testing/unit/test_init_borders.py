"""`spillway init` for a border that is described by options, or by answers at a terminal."""

import json
import os
import pty
import stat
import subprocess
import sys
import tomllib

import pytest
from click.testing import CliRunner

from spillway.api.settings import read_settings
from spillway.api.tokens import read_token, token_digest
from spillway.cli.main import main
from spillway.config.load import load
from spillway_firewall.config import Config as AgentConfig
from spillway_lab.config import guide_config

BRIDGE = (
    "--dpid 1 --lan 1=192.0.2.0/25,2001:db8:1::/49 --lan 2=192.0.2.128/25,2001:db8:1:8000::/49 "
    "--wan 3 --firewall 4,5 --sensor zeek=6 "
    "--transfer-nodes 192.0.2.8/29 --transfer-nodes 2001:db8:1::10/125"
)
TAPS = "--dpid 1 --tap 1 --tap 2 --local 192.0.2.0/24 --sensor w.1=5 --sensor w.2=6"


def init(folder, options, *more, status=0, **variables):
    arguments = ["init", str(folder), *options.split(), *map(str, more)]
    result = CliRunner(env=variables, catch_exceptions=False).invoke(main, arguments)
    assert result.exit_code == status, result.output
    return result


@pytest.mark.parametrize(("topology", "more"), [("bridge", ""), ("routed", " --routed")])
def test_the_options_give_the_manuals_borders_in_observe_only_mode(tmp_path, topology, more):
    init(tmp_path, BRIDGE + more)
    written = tomllib.loads((tmp_path / "spillway.toml").read_text())
    wanted = tomllib.loads(guide_config(topology))
    assert written["domains"]["campus"] == wanted["domains"]["campus"] | {"observe_only": True}
    assert written["clients"]["zeek"]["local_nets"] == wanted["clients"]["zeek"]["local_nets"]
    agent = read_settings(tmp_path / "firewall.toml", AgentConfig)
    digest = token_digest(read_token(tmp_path / agent.token_file))
    assert load(tmp_path / "spillway.toml").client_by_digest[digest] == "firewall"
    assert (agent.routed, agent.url) == (bool(more), "http://127.0.0.1:8653")
    assert ("ip_forward" in (tmp_path / "firewall-sysctl.conf").read_text()) == bool(more)


@pytest.mark.parametrize("options", [TAPS, f"{BRIDGE} --no-agent"])
def test_without_a_linux_firewall_there_is_no_agent(tmp_path, options):
    made = json.loads(init(tmp_path, options, "--json").stdout)
    assert list(made["tokens"]) == ["admin", "zeek", "prometheus"]
    assert sorted(made["files"]) == sorted(str(p) for p in tmp_path.iterdir() if p.is_file())
    assert not list(tmp_path.glob("*firewall*"))


def test_taps_are_shared_among_the_sensors(tmp_path):
    init(tmp_path, TAPS)
    domain = load(tmp_path / "spillway.toml").config.domains["campus"]
    assert (domain.mode, domain.tap_ports, domain.observe_only) == ("passive", (1, 2), True)
    assert domain.group_of_sensor == {"w.1": "a", "w.2": "b"}


@pytest.mark.parametrize(("address", "host"), [("10.0.0.1",) * 2, ("fd00::1", "[fd00::1]")])
def test_an_address_beyond_loopback_gets_tls_and_private_keys(tmp_path, address, host):
    init(tmp_path, BRIDGE, "--address", address)
    assert load(tmp_path / "spillway.toml").endpoints["openflow"].trust
    assert f"spillway.url = https://{host}:8653\n" in (tmp_path / "zeekctl.cfg").read_text()
    verify = "openssl", "verify", "-x509_strict", "-CAfile", "ca.pem", "-verify_ip", address
    subprocess.run([*verify, "controller.pem"], cwd=tmp_path, check=True)
    secrets = [*tmp_path.glob("*.key"), *tmp_path.glob("*.token")]
    assert [stat.S_IMODE(path.stat().st_mode) & 0o037 for path in secrets] == [0] * 7


@pytest.mark.parametrize(
    ("options", "status", "complaint"),
    [
        ("--wan 3", 2, "also needs --dpid, --lan, --firewall, --transfer-nodes, --sensor"),
        (f"{TAPS} --routed", 2, "--tap is for a switch on taps, and --routed"),
        (f"{BRIDGE} --lan 7", 2, "expected a port and its prefixes"),
        (f"{BRIDGE} --lan 7=10.0.0.1/8", 2, "host bits are set"),
        (f"{BRIDGE} --firewall 4", 2, "such as 4,5"),
        (f"{BRIDGE} --wan eth0", 2, "OpenFlow number"),
        (f'{BRIDGE} --sensor a"b=7', 2, "expected a name"),
        (f"{BRIDGE} --address 0.0.0.0", 2, "other hosts reach the controller"),
        (f"{BRIDGE} --wan 4 --address 10.0.0.1", 1, "port 4 is already"),
        (f"{BRIDGE} --transfer-nodes 203.0.113.0/24", 1, "203.0.113.0/24 is outside"),
        (f"{BRIDGE} --sensor zeek=7", 1, "has a sensor of this name"),
    ],
)
def test_a_wrong_description_is_named_and_leaves_nothing(tmp_path, options, status, complaint):
    store = "--store", tmp_path / "var/lib/store.db"
    assert complaint in init(tmp_path / "etc/site", options, *store, status=status).output
    assert list(tmp_path.iterdir()) == []


def test_a_missing_openssl_or_a_taken_name_leaves_nothing(tmp_path):
    said = init(tmp_path / "site", BRIDGE, "--address", "10.0.0.1", status=1, PATH="").output
    assert "openssl cannot be run" in said
    (taken := tmp_path / "firewall-set-up.sh").write_text("mine")
    assert "exists already" in init(tmp_path, BRIDGE, status=1).output
    assert (list(tmp_path.iterdir()), taken.read_text()) == ([taken], "mine")


@pytest.mark.needs("systemd-analyze")
def test_a_folders_name_stays_text_in_the_units_and_the_script(tmp_path):
    folder = tmp_path / 'a "b" %n $HOME'
    assert "the units hide" in init(folder, BRIDGE, "--store", "/tmp/unused.db").stderr
    assert "printable" in init(tmp_path / "a\nb", BRIDGE, status=2).output
    unit = tmp_path / "spillway.service"
    unit.write_text((folder / unit.name).read_text())
    environment = os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}
    command = "systemd-analyze", "verify", unit
    parsed = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    # systemd's dump quotes for a shell, and `$$` stands for `$` until the command runs.
    assert rf'-c "{tmp_path}/a \"b\" %n \$\$HOME/spillway.toml"' in parsed.stdout
    assert "ReadWritePaths: /tmp\n" in parsed.stdout
    [cd] = [x for x in (folder / "firewall-set-up.sh").read_text().splitlines() if x[:3] == "cd "]
    assert subprocess.check_output(["sh", "-c", f"{cd}; pwd"], text=True) == f"{folder}\n"


def at_a_terminal(folder, answers, *options):
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "wb", buffering=0) as keyboard, os.fdopen(theirs, "rb") as terminal:
        keyboard.write("".join(f"{answer}\n" for answer in answers).encode())
        command = sys.executable, "-m", "spillway", "init", folder, *options
        return subprocess.run(
            command, stdin=terminal, capture_output=True, text=True, timeout=60, check=True
        )


def test_at_a_terminal_it_asks_and_asks_again_after_a_mistake(tmp_path):
    lans = "1=192.0.2.0/25,2001:db8:1::/49 2=192.0.2.128/25,2001:db8:1:8000::/49"
    nodes = "192.0.2.8/29 2001:db8:1::10/125"
    answers = "router", "", '"01"', lans, "eth0", "3", "4,5", nodes, "zeek=6", ""
    done = at_a_terminal(tmp_path / "asked", answers)
    assert "OpenFlow number" in done.stderr
    init(tmp_path / "told", f"{BRIDGE} --routed")
    asked, told = (load(tmp_path / name / "spillway.toml").config for name in ("asked", "told"))
    assert (asked.domains, asked.switches, asked.api) == (told.domains, told.switches, told.api)
    assert "firewall" in asked.clients


def test_at_a_terminal_the_form_for_an_example_asks_nothing(tmp_path):
    at_a_terminal(tmp_path, [], "--dpid", "ab", "--store", tmp_path / "store.db")
    names = "admin.token", "prometheus.token", "spillway.toml", "zeek.token"
    assert sorted(path.name for path in tmp_path.iterdir()) == list(names)
