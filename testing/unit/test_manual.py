"""The manual against the code, and against itself."""

import re
import tomllib
from functools import cache

import pytest
import tomli_w
from click.testing import CliRunner

from manual.markdown import anchor
from manual.pages import MARKED, PAGES, PARTS, regenerated
from spillway.backends.openflow.shunt_entries import shunt_entries
from spillway.cli.main import main
from spillway.config.load import load
from spillway.model.shunt import Key, Shunt
from support import sites
from support.certificates import issue
from support.sites import REPOSITORY, block, bypass, flow, whitelist

DOCS = REPOSITORY / "docs"
TLS_GUIDE = (DOCS / "how-to/manage-tokens-and-tls.md").read_text()
UDP, OPEN = flow(proto="udp"), flow(None, None)
ROWS = {
    "TCP bypass or whitelist": [bypass(), whitelist(), bypass(flow(None)), bypass(mirror=True)],
    "UDP bypass or whitelist": [bypass(UDP), whitelist(UDP)],
    "TCP bypass or whitelist with both ports open": [bypass(OPEN), whitelist(OPEN)],
    "Block of a prefix or of two hosts, for each LAN and WAN port": [block(), block(OPEN)],
    "Block that names a port, for each LAN and WAN port": [block(flow()), block(flow(None))],
}


def test_the_guide_counts_each_shunts_entries_as_the_code_does():
    domain = sites.config().domains["campus"]
    plan = (DOCS / "how-to/plan-a-site.md").read_text()
    table = re.findall(r"^\| (.+) \| (\d+) \| (\d+) \|$", plan, re.MULTILINE)
    assert [row[0] for row in table] == list(ROWS)
    for name, *counts in table:
        ports = len(domain.lan) + 1 if "for each" in name else 1
        for request in ROWS[name]:
            shunt = Shunt(Key("zeek", "a"), request, "campus", "a", 0.0, 60.0, None)
            made = [len(shunt_entries(shunt, domain, tcp_flags=each)) for each in (True, False)]
            assert made == [int(count) * ports for count in counts], name


def merge(config, changes):
    for key, value in changes.items():
        if isinstance(value, dict) and key in config and key != "sensor_groups":
            merge(config[key], value)
        else:
            config[key] = value


def test_the_tls_guides_changes_to_the_first_config_are_valid(tmp_path):
    CliRunner().invoke(main, ["init", str(tmp_path)])
    issue(tmp_path, "ca")
    fingerprint = issue(tmp_path, "controller", "ca")
    path = tmp_path / "spillway.toml"
    config = tomllib.loads(path.read_text())
    for example in re.findall(r"```toml\n(.*?)```", TLS_GUIDE, re.DOTALL):
        merge(config, tomllib.loads(example.replace("5A:1F:…", fingerprint)))
    path.write_text(tomli_w.dumps(config))
    assert load(path).endpoints["openflow"].trust


def test_a_standing_bypass_can_be_added_to_the_example_config(tmp_path):
    pages = "reference/configuration.md", "how-to/bypass-for-perfsonar.md"
    text = "".join((DOCS / page).read_text() for page in pages)
    examples = re.findall(r"```toml\n(.*?)```", text, re.DOTALL)
    (tmp_path / "spillway.toml").write_text("\n".join(examples))
    for client in ("admin", "zeek"):
        (tmp_path / f"{client}.token").write_text(sites.token_of(client))
    assert load(tmp_path / "spillway.toml").config.domains["campus"].standing_bypasses


def test_the_sensor_only_example_is_a_whole_config(tmp_path):
    page = (DOCS / "how-to/shunt-on-the-sensors.md").read_text()
    [example] = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    assert load(sites.write_site(tmp_path, example)).config.sensors_of("campus") == ["sensor-1"]


def name_of(page):
    return str(page.relative_to(REPOSITORY))


@pytest.mark.parametrize("page", [p for p in PAGES if MARKED.search(p.read_text())], ids=name_of)
def test_generated_text_is_current(page):
    assert page.read_text() == regenerated(page.read_text()), "run `make docs`"


def test_each_generated_part_is_on_one_page():
    used = [name for page in PAGES for name in MARKED.findall(page.read_text())]
    assert sorted(used) == sorted(PARTS)


def test_every_option_key_and_export_has_a_description():
    # The API's tags, and the parameters in its paths, need none.
    parts = [PARTS[name]() for name in PARTS.keys() - {"routes", "messages"}]
    assert re.findall(r"(?m)^\|.*\|  \|$", "\n".join(parts)) == []


def test_every_name_that_zeek_exports_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    for script in (REPOSITORY / "zeek-pkg/scripts").rglob("*.zeek"):
        for exports in re.findall(r"(?ms)^export \{.*?^\}", script.read_text()):
            for name in re.findall(r"(?m)^\s+(?:option|const|global|type) (\w+)", exports):
                assert re.search(rf"::{name}\b", manual), f"{script.name}: {name}"


def prose_of(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def links_of(page):
    """Return the file and the anchor of each relative link."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page))
    return [((page.parent / name).resolve() if name else page, part) for name, part in found]


@cache
def anchors_of(page):
    return {anchor(each) for each in re.findall(r"(?m)^#+ (.+)", prose_of(page))}


def test_the_index_links_to_every_page():
    index = DOCS / "README.md"
    assert set(PAGES) - {target for target, _ in links_of(index)} == {index}


@pytest.mark.parametrize("page", [*sorted(REPOSITORY.glob("*.md")), *PAGES], ids=name_of)
def test_links_lead_somewhere(page):
    for target, part in links_of(page):
        assert target.exists()
        assert not part or part in anchors_of(target), f"{target}#{part}"


def test_the_pages_that_the_sources_name_exist():
    folders = (
        "controller",
        "broker-bridge",
        "firewall-agent",
        "sensor-agent",
        "testing/lab",
        "zeek-pkg",
        "packaging",
    )
    missing = [
        (name_of(source), page)
        for folder in folders
        for source in (REPOSITORY / folder).rglob("*")
        if source.is_file() and source.suffix != ".pyc"
        for page in re.findall(r"\bdocs/[\w/-]+\.md", source.read_text(errors="replace"))
        if not (REPOSITORY / page).exists()
    ]
    assert missing == []
