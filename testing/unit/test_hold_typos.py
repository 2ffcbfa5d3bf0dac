"""The CLI catches a mistyped hold before it asks any controller."""

import re

import pytest
from click.testing import CliRunner

from spillway.api.holds import Target
from spillway.cli.main import main
from spillway.config.load import load
from support.sites import REPOSITORY


def spillway(line, status):
    result = CliRunner(catch_exceptions=False).invoke(main, line)
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.parametrize(
    ("line", "answer"),
    [
        ("hold all --for 4", "give a unit, as in 4h or 4m"),
        ("audit --event hold", "'held'"),
        ("trace 192.0.2.10:99999 198.51.100.20", "192.0.2.10:99999: a port is at most 65535"),
        ("reload", "systemctl reload spillway"),
        ("history --on friday", "spillway shunts history"),
    ],
)
def test_a_typo_is_answered_with_what_would_be_right(line, answer):
    assert answer in spillway(line, status=2)


@pytest.mark.parametrize(
    ("line", "name", "meant"),
    [
        ("lsit", "lsit", "list"),
        ("lst --json", "lst", "list"),
        ("lisy", "lisy", "list"),
        ("lists", "lists", "list"),
        ("LIST", "LIST", "list"),
        ("ls", "ls", "list"),
        ("--json list", "list", "list"),
        ("relaese all", "relaese", "release"),
        ("realease all", "realease", "release"),
        ("remove 4f2a", "remove", "release"),
        ("ad genomics", "ad", "add"),
        ("al --for 1h", "al", "all"),
        ("add alll", "alll", "all"),
        ("help", "help", "--help"),
    ],
)
def test_a_mistyped_word_holds_no_policy(line, name, meant):
    answer = spillway(f"hold {line}", status=2)
    assert f"did you mean `spillway hold {meant}`" in answer
    assert f"write policy:{name}\n" in answer


@pytest.mark.parametrize("name", ["genomics", "lsst", "nist", "anl", "als", "hall", "release-2"])
def test_a_name_that_resembles_a_word_is_a_policy(name):
    with main.commands["hold"].commands["add"].make_context("add", [name]) as context:
        assert context.params["target"] == Target(policy=name)


@pytest.mark.parametrize("command", ["", "hold", "hold all", "shunts history"])
def test_help_has_its_short_form(command):
    assert spillway(f"{command} -h", status=0) == spillway(f"{command} --help", status=0)


def test_init_takes_the_datapath_id_as_ovs_vsctl_prints_it(tmp_path):
    spillway(["init", str(tmp_path), "--dpid", '"00000000000000ab"'], status=0)
    assert load(tmp_path / "spillway.toml").config.switches["border"].dpid == 0xAB


def test_init_makes_no_folder_of_a_configs_name(tmp_path):
    assert f"such as {tmp_path}\n" in spillway(["init", f"{tmp_path}/spillway.toml"], status=2)
    assert list(tmp_path.iterdir()) == []


def test_audit_offers_the_events_of_the_manual():
    page = (REPOSITORY / "docs/reference/history.md").read_text()
    section = page.partition("\n## The audit trail")[2].partition("\n###")[0]
    named = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]*", section, re.MULTILINE)))
    [option] = [each for each in main.commands["audit"].params if each.name == "event"]
    assert list(option.type.choices) == named
