"""The manual against the code, and against itself."""

import re
import tomllib

import pytest
import tomli_w
from click.testing import CliRunner

from spillway.backends.openflow.shunt_entries import shunt_entries
from spillway.cli.main import main
from spillway.config.load import load
from spillway.model.shunt import Key, Shunt
from support import sites
from support.certificates import issue
from support.sites import REPOSITORY, block, bypass, flow, whitelist

PAGES = sorted((REPOSITORY / "docs").glob("*.md"))
README = REPOSITORY / "README.md"
GUIDE = (REPOSITORY / "docs/deployment.md").read_text()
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
    table = re.findall(r"^\| (.+) \| (\d+) \| (\d+) \|$", GUIDE, re.MULTILINE)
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


def test_the_guides_changes_to_the_first_config_are_valid(tmp_path):
    CliRunner().invoke(main, ["init", str(tmp_path)])
    issue(tmp_path, "ca")
    fingerprint = issue(tmp_path, "controller", "ca")
    path = tmp_path / "spillway.toml"
    config = tomllib.loads(path.read_text())
    for example in re.findall(r"```toml\n(.*?)```", GUIDE, re.DOTALL):
        merge(config, tomllib.loads(example.replace("5A:1F:…", fingerprint)))
    path.write_text(tomli_w.dumps(config))
    site = load(path)
    assert site.config.domains["campus"].observe_only
    assert site.endpoints["openflow"].trust


@pytest.mark.parametrize("name", ["configuration.md", "balancing.md"])
def test_a_pages_example_config_is_valid(tmp_path, name):
    examples = re.findall(r"```toml\n(.*?)```", (REPOSITORY / "docs" / name).read_text(), re.DOTALL)
    (tmp_path / "spillway.toml").write_text("\n".join(examples))
    for client in ("admin", "zeek"):
        (tmp_path / f"{client}.token").write_text(sites.token_of(client))
    assert "campus" in load(tmp_path / "spillway.toml").config.domains


def test_the_readme_lists_every_page_once():
    listed = re.findall(r"\(docs/([\w-]+\.md)\)", README.read_text().partition("\n## Manual")[2])
    assert sorted(listed) == [page.name for page in PAGES]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
