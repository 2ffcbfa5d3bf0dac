"""The lab runs what `spillway init` and the guide give a user."""

import re
import tomllib

import pytest
from click.testing import CliRunner

from spillway.cli.init import init
from spillway_lab.config import Settings, config_for, run_init
from support.sites import REPOSITORY

GUIDE = (REPOSITORY / "docs/how-to/deploy.md").read_text()


@pytest.fixture
def first(tmp_path):
    return run_init(tmp_path)


@pytest.fixture
def by_the_guide(tmp_path):
    """Return the config that the guide ends with, if everything is on one host."""
    command = re.search(r"(?ms)^spillway init /etc/spillway (.*?)^```", GUIDE)[1]
    options = re.sub(r"--(address|dpid) \S+|\\", "", command).split()
    CliRunner().invoke(init, [str(tmp_path / "guide"), "--dpid", "1", *options])
    config = tomllib.loads((tmp_path / "guide/spillway.toml").read_text())
    assert "delete `observe_only` from the config" in GUIDE
    del config["domains"]["campus"]["observe_only"]
    return config


def keys_of(value, path=()):
    """List each key with its value, but not the IPv6 prefixes, which the guide's site lacks."""
    if isinstance(value, list):
        value = dict(enumerate(each for each in value if "2001:db8:" not in each))
    if not isinstance(value, dict):
        return {(".".join(map(str, path)), value)}
    return {pair for key, each in value.items() for pair in keys_of(each, (*path, key))}


def differences(settings, first, by_the_guide):
    differing = keys_of(config_for(settings, first)) ^ keys_of(by_the_guide)
    return {key for key, _ in differing if not key.endswith("token_sha256")}


def test_the_labs_config_is_the_guides_but_for_tls_and_a_reporter(first, by_the_guide):
    assert differences(Settings(), first, by_the_guide) == {
        "store.path",
        "api.listen",
        "api.allow_plaintext",
        "clients.firewall.token_file",
        *(f"clients.dtn.{key}" for key in ("role", "token_file", "addresses.0", "report_to")),
    }


def test_a_setting_changes_only_its_own_key(first, by_the_guide):
    changed = differences(
        Settings(early_bypass=True, groups=False, max_entries=9000), first, by_the_guide
    )
    assert changed - differences(Settings(), first, by_the_guide) == {
        "domains.campus.early_bypass",
        "switches.border.groups",
        "switches.border.max_entries",
    }


def test_the_labs_zeek_changes_only_how_logs_are_written():
    script = (REPOSITORY / "testing/lab/spillway_lab/sensor.zeek").read_text()
    assert re.findall(r"redef (\S+)", script) == ["LogAscii::use_json", "Log::flush_interval"]
