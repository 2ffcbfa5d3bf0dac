"""`spillway import`, and the `[scipass]` section that it writes."""

import json
import stat
import tomllib

import pytest
from click.testing import CliRunner

from spillway.api.settings import MAX_FILE_BYTES, ConfigError
from spillway.api.tokens import read_token, token_digest
from spillway.api.values import parse_network
from spillway.cli.main import main
from spillway.inspect.needs import count_entries, load_site
from spillway.scipass.importer import convert
from support import sites
from support.scipass import FIREWALL, XML, edited, write_xml

DOMAIN = XML[XML.index("<domain") : XML.index("</switch>")]
SWITCH = XML[XML.index("<switch") : XML.index("</SciPass>")]


def spillway(*arguments, status=0):
    result = CliRunner(catch_exceptions=False).invoke(main, [str(each) for each in arguments])
    assert result.exit_code == status, result.output
    return result


@pytest.fixture
def imported(tmp_path):
    def run(*changes):
        toml, notes = convert(write_xml(tmp_path, edited(*changes)))
        return sites.config(toml), "\n".join(notes)

    return run


def test_the_keys_are_carried_over(tmp_path):
    table = tomllib.loads(convert(write_xml(tmp_path)).toml)
    assert table["switches"] == {"border": {"dpid": "00000000000000a1", "max_entries": 400}}
    assert table["domains"]["R-E"] == {
        "switch": "border",
        "mode": "science-dmz",
        "lan": [
            {"port": 1, "prefixes": ["192.0.2.0/25", "2001:db8:1::/49"]},
            {"port": 2, "prefixes": ["192.0.2.128/25"]},
        ],
        "wan_port": 3,
        "firewall": {"lan_port": 4, "wan_port": 5},
        "balancer": {"max_prefixes": 24, "longest_ipv4": 30, "longest_ipv6": 56, "min_load": 0.05},
        "sensor_groups": {
            "north": {"capacity": "10G", "description": "Bâtiment nord", "sensors": {"zeek-1": 6}},
            "south-hall": {"capacity": "25G", "sensors": {"zeek-2": 7}},
            "old": {"capacity": "1G", "enabled": False, "sensors": {"zeek-3": 8}},
            "reserve": {"capacity": "10G", "enabled": False, "sensors": {"zeek-4": 9}},
        },
    }
    assert table["clients"] == {"scipass": {"actions": ["bypass", "block"], "open_ports": 0}}
    assert table["scipass"] == {
        "enabled": False,
        "client": "scipass",
        "domains": {
            "R-E": {
                "alias": "R&E",
                "idle_timeout": 120,
                "group_aliases": {"south-hall": "south hall"},
                "sensor_aliases": {"zeek-2": "zeek #2"},
            }
        },
    }


def test_what_is_left_out_is_listed(imported):
    _, notes = imported(
        *('type="wan"', 'type="wan" vlan_tag="7" colour="red"'),
        *("2001:DB8:1::/49", "::/128"),
        *('admin_status="active"', 'admin_status="disabled"'),
        *('<sensor of_port_id="8" sensor_id="zeek-3"/>', ""),
    )
    for name in ("hard_timeout", "whitelist_priority", "least_specific_prefix_len"):
        assert f"\n{name} of <domain> is left out" in notes
    for name in ("vlan_tag", "colour", "name", "description"):
        assert f"\n{name} of <port> is left out" in notes
    assert 'port "1": ::/128 is left out' in notes
    assert 'admin_status "disabled" is left out' in notes
    assert '"old": left out; it has no sensor' in notes
    assert '"reserve": a spare is disabled' in notes
    assert "most_specific_prefix_len" not in notes


@pytest.mark.parametrize(
    ("changes", "mode", "taps", "note"),
    [
        ((FIREWALL, ""), "inline", (), "no firewall ports, so its mode is inline"),
        (("SciDMZ", "InlineIDS"), "inline", (), 'port "4": left out; InlineIDS uses no fw_lan'),
        (("SciDMZ", "Balancer"), "passive", (1, 2), 'port "3": left out; Balancer uses no wan'),
        (("SciDMZ", "SimpleBalancer"), "passive", (), "SimpleBalancer uses no wan"),
    ],
)
def test_modes(imported, changes, mode, taps, note):
    config, notes = imported(*changes)
    domain = config.domains["R-E"]
    assert (domain.mode, domain.tap_ports, domain.firewall) == (mode, taps, None)
    assert len(domain.prefixes) == 3
    assert note in notes


def test_taps_may_list_the_same_prefix(imported):
    config, _ = imported("SciDMZ", "Balancer", "192.0.2.128/25", "192.0.2.0/25")
    assert list(map(str, config.domains["R-E"].prefixes)) == ["192.0.2.0/25", "2001:db8:1::/49"]


def test_any_port_gives_way_to_another_domain_on_the_switch(imported):
    other = DOMAIN.replace('port_id="', 'port_id="1').replace("R&amp;E", "annex")
    config, notes = imported("SciDMZ", "SimpleBalancer", "</switch>", other + "</switch>")
    assert config.domains["R-E"].tap_ports == (1, 2)
    assert config.switches["border"].max_entries == 800
    assert "it shares its switch" in notes


def test_a_valid_name_is_never_given_to_another(imported):
    config, _ = imported('"old"', '"south-hall"', '"zeek-3"', '"zeek-1"', '"reserve"', '"予備"')
    domain, old = config.domains["R-E"], config.scipass.of("R-E")
    assert domain.sensor_groups["south-hall"].sensors == {"zeek-1_2": 8}
    assert old.group_aliases == {"south-hall_2": "south hall", "group": "予備"}
    assert old.sensor_name("zeek-1_2") == "zeek-1"


def test_two_switches_may_have_domains_of_one_name(imported):
    config, _ = imported("</SciPass>", SWITCH.replace("a1", "a2") + "</SciPass>")
    assert {n: d.switch for n, d in config.domains.items()} == {
        "R-E": "border",
        "R-E_2": "border_2",
    }
    assert config.scipass.domain_name("R-E_2") == "R&E"


def test_prefixes_give_way_to_the_size_of_the_table(tmp_path):
    toml, notes = convert(write_xml(tmp_path, edited('max_prefixes="24"', 'max_prefixes="900"')))
    site = load_site(sites.write_site(tmp_path, toml))
    assert 250 < count_entries(site.config, "border") <= 260
    assert f"lowered from 900 to {site.config.domains['R-E'].budget}" in "".join(notes)


@pytest.mark.parametrize(
    "dpid", ["a1", "0xA1", "00:00:00:00:00:00:00:a1", "0000-0000-0000-00A1", " dpid:00a1 "]
)
def test_spellings_of_a_dpid(imported, dpid):
    assert imported("00000000000000a1", dpid)[0].switches["border"].dpid == 0xA1


@pytest.mark.parametrize(("bw", "rate"), [("40GE", 40e9), ("2.5 Gbps", 2.5e9), ("1234M", 1234e6)])
def test_spellings_of_a_bandwidth(imported, bw, rate):
    assert imported("25G", bw)[0].domains["R-E"].sensor_groups["south-hall"].capacity == rate


@pytest.mark.parametrize(
    ("declared", "actual"),
    [
        ("UTF-8", "utf-8-sig"),
        ("UTF-8", "utf-16"),
        ("UTF-16", "utf-16"),
        ("UTF-16", "utf-16-be"),
        ("UTF-16", "utf-8"),
        ("ISO-8859-1", "latin-1"),
        ("ISO-8859-1", "utf-8-sig"),
        ("windows-1252", "cp1252"),
        ("GB18030", "gb18030"),
    ],
)
def test_encodings_and_line_ends_read_the_same(tmp_path, declared, actual):
    clean = convert(write_xml(tmp_path))
    saved = edited("UTF-8", declared, "\n", "\r\n").encode(actual)
    assert convert(write_xml(tmp_path, saved)) == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<SciPass>", '<!DOCTYPE SciPass [<!ENTITY a "b">]><SciPass>', "XML entities"),
        ("<SciPass>", '<!DOCTYPE SciPass [<!ENTITY a SYSTEM "x.xml">]><SciPass>', "XML entities"),
        ("R&amp;E", "R&E", "not valid XML: not well-formed (invalid token): line 4"),
        ("</SciPass>", "", "not valid XML: no element found"),
        (XML, "", "it is empty"),
        ("SciPass>", "config>", "it holds <config>, not <SciPass>"),
        ("UTF-8", "klingon", "unknown encoding klingon"),
        ("UTF-8", "US-ASCII", "line 19 is not ascii"),
        ("192.0.2.128/25", "192.0.2.64/26", "192.0.2.0/25 overlaps 192.0.2.64/26"),
        ("192.0.2.128/25", "192.0.2.129/25", 'port "2": prefix "192.0.2.129/25": host bits'),
        ("192.0.2.128/25", "0.0.0.0/0", "0.0.0.0/0 cannot be local"),
        ("192.0.2.128/25", "::/128", 'port "2": it has no prefix'),
        ('<prefix type="ipv4">192.0.2.128/25</prefix>', "192.0.2.128/25", "is in no element"),
        ('of_port_id="7"', 'of_port_id="3"', "port 3 is already domains.R-E.wan_port"),
        ('of_port_id="7"', 'of_port_id="-7"', 'of_port_id "-7": expected a whole number'),
        ('of_port_id="3"', "", "port: of_port_id is missing"),
        ('max_prefixes="24"', 'max_prefixes="3"', "max_prefixes: 3 is too few"),
        ('max_flow_count="400"', 'max_flow_count="20"', "max_flow_count 20 is too few"),
        ("SciDMZ", "Router", 'domain "R&E": mode "Router": expected one of SciDMZ, InlineIDS'),
        ("SciDMZ", "a&#10;b", r'mode "a\nb"'),
        ('"spare"', '"asleep"', 'admin_state "asleep": expected one of'),
        ('"fw_wan"', '"wan"', "2 ports of type wan"),
        ('<port of_port_id="5" type="fw_wan"/>', "", "0 ports of type fw_wan"),
        ('<port of_port_id="5"', '<prot of_port_id="5"', "<prot> does not belong here"),
        ("00000000000000a1", "border", 'dpid "border": expected a datapath id'),
        ("25G", "25000", 'bw "25000": give its unit'),
        ("0.05", "nan", 'sensor_min_load_threshold "nan"'),
        ('"old"', '"north"', 'both answer to "north"'),
        (DOMAIN, "", "it has no <domain>"),
        (SWITCH, "", "it has no <switch>"),
        ("</SciPass>", "</SciPass>" + " " * MAX_FILE_BYTES, "larger than the limit"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_input_is_refused_by_name_and_nothing_is_written(tmp_path, old, new, message):
    path = write_xml(tmp_path, edited(old, new))
    assert message in spillway("import", path, "-o", tmp_path / "out.toml", status=1).stderr
    assert list(tmp_path.iterdir()) == [path]


def test_standard_output_passes_the_check(tmp_path):
    result = spillway("import", write_xml(tmp_path))
    (tmp_path / "out.toml").write_bytes(result.stdout_bytes)
    assert "is valid" in spillway("check", tmp_path / "out.toml").stdout
    assert "note: hard_timeout" in result.stderr
    assert load_site(tmp_path / "out.toml").client_by_digest == {}


def test_a_file_comes_with_a_token_and_nothing_is_overwritten(tmp_path):
    path, out, token = write_xml(tmp_path), tmp_path / "out.toml", tmp_path / "admin.token"
    spillway("import", path, "-o", out)
    secret = read_token(token)
    assert load_site(out).client_by_digest == {token_digest(secret): "admin"}
    assert stat.S_IMODE(token.stat().st_mode) == 0o600

    out.write_text("# mine")
    assert "exists already" in spillway("import", path, "-o", out, status=1).stderr
    assert "already holds" in spillway("import", path, "-o", tmp_path / "second.toml").stderr
    assert (out.read_text(), read_token(token)) == ("# mine", secret)


def test_no_config_is_left_that_would_not_load(tmp_path):
    path, out = write_xml(tmp_path), tmp_path / "out.toml"
    (tmp_path / "admin.token").write_text("short")
    assert "a token is one word" in spillway("import", path, "-o", out, status=1).stderr
    assert not out.exists()
    assert "cannot write it" in spillway("import", path, "-o", out / "x", status=1).stderr


def test_json(tmp_path):
    path = write_xml(tmp_path)
    report = json.loads(spillway("import", path, "--json").stdout)
    assert (report["ok"], report["config"], report["notes"]) == (True, *convert(path))
    report = json.loads(spillway("import", tmp_path / "lost.xml", "--json", status=1).stdout)
    assert not report["ok"]
    assert "cannot read it" in report["errors"][0]


@pytest.mark.parametrize(
    ("source", "listen"),
    [("127.0.0.1", "127.0.0.1:8080"), ("::1", "[::1]:8080"), ("192.0.2.0/28", "0.0.0.0:8080")],
)
def test_open_to_turns_the_routes_on_where_its_sources_reach_them(tmp_path, source, listen):
    result = spillway("import", write_xml(tmp_path), "--open-to", source)
    routes = sites.config(result.stdout).scipass
    assert (routes.enabled, routes.open_to) == (True, (parse_network(source),))
    assert str(routes.listen) == listen
    assert listen in result.stderr


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('open_to = ["127.0.0.1"]', "scipass.client: missing"),
        ('client = "bro"', "scipass.client: there is no bro"),
        ('client = "zeek"\n[clients.bro]', "clients.bro.token_file: give exactly one"),
        ('enabled = true\nlisten = "127.0.0.1:8653"', "scipass.listen: another listener"),
        ('client = "R&E"', "scipass.client: a name is up to 64 letters"),
        ("enabled =\xa0true", r"remove the invisible '\\xa0' there"),
        ("enabled = true\rlifetime = 5", r"remove the invisible '\\r' there"),
        ('domains.annex.alias = "x"', "scipass.domains: there is no annex"),
        ('domains.campus.group_aliases.a = "b"', 'a and b both answer to "b"'),
        ('domains.campus.sensor_aliases.bro = "b"', "sensor_aliases: there is no bro"),
    ],
)
def test_faults_of_the_section(tmp_path, keys, message):
    with pytest.raises(ConfigError, match=message):
        load_site(sites.write_site(tmp_path, f"{sites.TOML}[scipass]\n{keys}\n"))
