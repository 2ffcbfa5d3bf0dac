"""The lab runs what `spillway init` and the guide give a user."""

import re
import tomllib

import pytest

from spillway_lab.config import Settings, config_for, merge, run_init
from support.sites import REPOSITORY

GUIDE = (REPOSITORY / "docs/how-to/deploy.md").read_text()


@pytest.fixture
def first(tmp_path):
    return run_init(tmp_path)


def by_the_guide(first):
    config = tomllib.loads(first)
    without_tls = re.sub(r"(?s)\n## \d+\. Set up TLS\n.*?(?=\n## )", "", GUIDE)
    for example in re.findall(r"```toml\n(.*?)```", without_tls, re.DOTALL):
        merge(config, tomllib.loads(example))
    # The guide's last steps say this in words.
    assert "delete `observe_only` from the config" in GUIDE
    del config["domains"]["campus"]["observe_only"]
    assert r'[clients.firewall]\nrole = "firewall"' in GUIDE
    config["clients"]["firewall"] = {"role": "firewall"}
    return config


def keys_of(value, path=()):
    """List each key with its value, but not the IPv6 prefixes, which the guide's site lacks."""
    if isinstance(value, list):
        value = dict(enumerate(each for each in value if "2001:db8:" not in each))
    if not isinstance(value, dict):
        return {(".".join(map(str, path)), value)}
    return {pair for key, each in value.items() for pair in keys_of(each, (*path, key))}


def differences(settings, first):
    return {key for key, _ in keys_of(config_for(settings, first)) ^ keys_of(by_the_guide(first))}


def test_the_labs_config_is_the_guides_but_for_tls_and_a_reporter(first):
    assert differences(Settings(), first) == {
        "api.listen",
        "api.allow_plaintext",
        "clients.firewall.token_file",
        *(f"clients.dtn.{key}" for key in ("role", "token_file", "addresses.0", "report_to")),
    }


def test_a_setting_changes_only_its_own_key(first):
    changed = differences(Settings(early_bypass=True, groups=False, max_entries=9000), first)
    assert changed - differences(Settings(), first) == {
        "domains.campus.early_bypass",
        "switches.border.groups",
        "switches.border.max_entries",
    }


def test_the_labs_zeek_changes_only_how_logs_are_written():
    script = (REPOSITORY / "testing/lab/spillway_lab/sensor.zeek").read_text()
    assert re.findall(r"redef (\S+)", script) == ["LogAscii::use_json", "Log::flush_interval"]
