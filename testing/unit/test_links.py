"""The config of links, and where their default paths and shunts take a packet."""

import re
from dataclasses import replace
from ipaddress import ip_address

import pytest

from spillway.api.settings import ConfigError
from spillway.inspect.needs import load_site
from spillway.inspect.trace import walk
from spillway_lab.config import guide_config
from support import sites
from support.borders import (
    AGGREGATE,
    CONFIGURED,
    LAN,
    NODES,
    ROUTED,
    TRUNKS,
    TWO_UPLINKS,
    border,
    firewall,
    link,
    two_switches,
)
from support.cables import conversation
from support.model import table_of
from support.sites import block, bypass, flow

OUT, IN = conversation("192.0.2.10")
SENSORS = {6, 7, 8}
BRIDGED_LINK = link("a", LAN, "wan_port = 3", firewall(more=""))


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        (ROUTED.replace(NODES, ""), "transfer_nodes: missing"),
        (ROUTED.replace(", routed = true", ""), "transfer_nodes: only a routing firewall"),
        (ROUTED.replace("192.0.2.8/29", "203.0.113.0/29"), "203.0.113.0/29 is outside"),
        (ROUTED.replace('"192.0.2.8/29"', '"192.0.2.8/29", "192.0.2.9"'), "overlaps 192.0.2.9/32"),
        (sites.with_standing(ROUTED, host="192.0.2.99"), "not among the transfer_nodes"),
        (sites.without_flags(ROUTED), "give each firewall its next_hops"),
        (CONFIGURED.replace("routed = true, ", ""), "lan_mac: only a routing firewall"),
        (CONFIGURED.replace('wan_mac = "02:00:00:00:00:03", ', ""), "firewall.wan_mac: missing"),
        (CONFIGURED.replace("02:00:00:00:00:04", "ff:ff:ff:ff:ff:ff"), "a unicast MAC address"),
        (TRUNKS.replace("wan_vlan = 20", "wan_vlan = 10"), "needs its own VLAN"),
        (TRUNKS.replace("wan_vlan = 20", "wan_vlan = 4095"), "less than or equal to 4094"),
        (TRUNKS.replace("wan_port = 1", "wan_port = [1, 2]"), "the same members"),
        (TRUNKS.replace("wan_port = 1", "wan_port = 6"), "port 6 is already"),
        (AGGREGATE.replace("[3, 9]", "[3, 3]"), "wan_port: a port is listed twice"),
        (AGGREGATE.replace("[3, 9]", '[3, "9"]'), "wan_port[1]: expected a valid integer"),
        (AGGREGATE.replace("[3, 9]", "[]"), "wan_port: empty"),
        (sites.TOML.replace("port = 2,", "port = 2, vlan = 7,"), "firewall.lan_vlan: missing"),
        (
            sites.TOML.replace("port = 1,", "port = 1, vlan = 6,").replace("2,", "2, vlan = 7,"),
            "VLANs 6 and 7 would be joined",
        ),
        (sites.TOML.replace("port = 2,", "port = 1,"), "lan[1].port: another LAN has it"),
        (sites.with_keys(sites.PASSIVE, "domains.campus", "wan_vlan = 3"), "wan_vlan: mode"),
        (sites.CLUSTER.replace("wan_port = 3\n", "wan_port = [3, 9]\n"), "a cluster bridges one"),
        (sites.with_keys(sites.CLUSTER, "domains.campus", "wan_vlan = 3"), "a cluster bridges one"),
        (sites.with_keys(sites.CLUSTER, "domains.campus", BRIDGED_LINK), "cannot go with links"),
        (border("wan_port = 9", BRIDGED_LINK), "wan_port: a domain with links has none"),
        (border(link("a", LAN, "wan_port = 3")), "links.a.firewall: missing"),
        (border('mode = "inline"', BRIDGED_LINK), 'links.a.firewall: mode "inline" has none'),
        (TWO_UPLINKS.replace(", routed = true", "", 1), "all route or all bridge"),
        (TWO_UPLINKS.replace("2.0/24", "2.0/25", 1), "links.commodity.lan: list the same"),
        (TWO_UPLINKS.replace("wan_port = 2", "wan_port = 5"), "port 5 is already"),
        # A bridge could not tell by which of two links a packet from their LAN should leave.
        (TWO_UPLINKS.replace(", routed = true", "").replace(NODES, ""), "port 1 is already"),
        (two_switches(NODES).replace('= "west"', '= "wset"'), "links.west.switch: no such switch"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_border_that_cannot_work_is_refused_with_its_cause(tmp_path, toml, message):
    with pytest.raises(ConfigError) as refusal:
        load_site(sites.write_site(tmp_path, toml))
    assert message in str(refusal.value)


@pytest.mark.parametrize("spelling", ["02-00-00-00-00-0A", "0200.0000.000a", "02000000000A"])
def test_a_mac_address_is_read_as_any_vendor_writes_it(spelling):
    domain = sites.config(CONFIGURED.replace("02:00:00:00:00:02", spelling)).domains["campus"]
    assert domain.firewall.lan_mac == "02:00:00:00:00:0a"


def journey(toml, packet, *requests):
    """Return the ports and VLANs by which a packet leaves the switch, pass by pass."""
    config = sites.config(toml)
    passes = walk(table_of(config, requests), {}, config.domains["campus"], packet)
    return [{each for each in one.leaves if each[0] not in SENSORS} for one in passes]


def test_a_packet_gets_the_vlan_of_each_side_that_it_is_sent_to():
    assert journey(TRUNKS, replace(OUT, vlan=10)) == [{(4, 0)}, {(1, 20)}]
    assert journey(TRUNKS, replace(IN, in_port=1, vlan=20)) == [{(4, 30)}, {(1, 10)}]
    assert journey(TRUNKS, replace(OUT, vlan=10), bypass()) == [{(1, 20)}]


@pytest.mark.parametrize("vlan", [None, 11, 30])
def test_a_vlan_that_the_config_does_not_name_is_dropped(vlan):
    assert journey(TRUNKS, replace(OUT, vlan=vlan), bypass()) == [set()]


@pytest.mark.parametrize("vlan", [0, 30])
def test_on_a_transparent_link_a_shunt_covers_only_its_own_vlan(vlan):
    for other in (0, 30, 31):
        packet, covered = replace(OUT, vlan=other), other == vlan
        usual = [{(4, other)}, {(3, other)}]
        bypassed = journey(sites.TOML, packet, bypass(flow(vlan=vlan)))
        assert bypassed == ([{(3, other)}] if covered else usual)
        assert journey(sites.TOML, packet, block(flow(vlan=vlan))) == (
            [set()] if covered else usual
        )


def test_a_shunts_vlan_chooses_among_links():
    def on(vlan):
        lan = LAN.replace("port = 1", f"port = 1, vlan = {vlan}")
        return link(f"v{vlan}", lan, "wan_port = 3", f"wan_vlan = {vlan}", firewall(more=""))

    toml, request = border(on(10), on(20)), bypass(flow(vlan=20))
    assert journey(toml, replace(OUT, vlan=20), request) == [{(3, 20)}]
    assert journey(toml, replace(OUT, vlan=10), request) == [{(4, 10)}, {(3, 10)}]


def test_the_guides_inline_domain_carries_another_vlan_to_the_firewall_and_to_nothing_else():
    guide = (sites.REPOSITORY / "docs/how-to/describe-your-border.md").read_text()
    staff = re.search(r"(?s)```toml\n(\[domains.staff\].*?)```", guide)[1]
    one_armed = sites.with_keys(
        guide_config("one-armed"), "clients.firewall", 'domains = ["campus"]'
    )
    config = sites.config(f"{one_armed}\n{staff}")
    table = table_of(config)
    packet = replace(OUT, src=ip_address("203.0.113.5"), dst=OUT.src, vlan=11)
    for came, went in (2, 4), (4, 2):
        [step] = walk(table, {}, config.domains["staff"], replace(packet, in_port=came))
        assert step.leaves == ((went, 11),)


def test_each_uplink_has_its_own_way_through_the_firewall():
    out, back = replace(OUT, vlan=0), replace(IN, vlan=0)
    assert journey(TWO_UPLINKS, back) == [{(5, 0)}, {(1, 0)}]
    assert journey(TWO_UPLINKS, replace(back, in_port=9)) == [{(2, 0)}, {(1, 0)}]
    assert journey(TWO_UPLINKS, replace(out, in_port=2)) == [{(9, 0)}]
    assert journey(TWO_UPLINKS, replace(back, in_port=9), block(str(IN.src))) == [set()]


def test_a_routed_bypass_with_no_crossing_leaves_its_packets_on_the_firewall():
    assert journey(ROUTED, replace(OUT, vlan=0), bypass()) == [{(4, 0)}, {(3, 0)}]
