"""Standing bypasses, in the config and in the model of the table."""

from dataclasses import replace
from ipaddress import ip_address, ip_network
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spillway.api.holds import Target
from spillway.api.settings import ConfigError
from spillway.backends.openflow.entries import ACK, FIN, RST, SYN, Row
from spillway.backends.openflow.shunt_entries import count_standing, cover
from spillway.backends.openflow.table import Table
from spillway.backends.openflow.table_diff import TableDiff
from spillway.inspect.matching import matches
from spillway.inspect.needs import count_entries, load_site
from spillway.model.hold import covers_standing
from support import sites
from support.model import TCP, UDP, Packet, fate, table_of
from support.sites import with_keys, with_standing

MASKS = with_keys(sites.TOML, "switches.border", "port_masks = true")
NO_FLAGS = sites.without_flags()
HOST, PEER = ip_address("192.0.2.10"), ip_address("198.51.100.20")
INBOUND = Packet(3, src=PEER, dst=HOST, dst_port=5201)


def fate_in(toml, packet, requests=()):
    config = sites.config(toml)
    return fate(table_of(config, requests), config.domains["campus"], packet)


@given(st.integers(1, 65535), st.integers(1, 65535))
def test_masks_take_exactly_the_range(a, b):
    ports = range(min(a, b), max(a, b) + 1)
    at, found = ports.start, list(cover([ports], masks=True))
    for first, mask in found:
        assert first == at == first & (mask or 0xFFFF)
        at += 0x10000 - (mask or 0xFFFF)
    assert at == ports.stop
    assert len(found) <= 30


@pytest.mark.parametrize("base", [sites.TOML, MASKS], ids=["ports", "masks"])
@pytest.mark.parametrize("side", ["host", "peer", "either"])
@pytest.mark.parametrize(
    ("proto", "host", "peer", "never"),
    [
        ("tcp", "192.0.2.10", "198.51.100.20", "192.0.2.11 192.0.2.200 203.0.113.9 224.0.0.5"),
        ("udp", "2001:db8:1::a", "2001:db8:2::20", "2001:db8:1::b fe80::1 ff02::1"),
    ],
)
def test_it_takes_what_it_names_and_changes_nothing_else(base, side, proto, host, peer, never):
    base = with_keys(base, "domains.campus", 'never_bypass = ["203.0.113.0/24"]')
    config = sites.config(with_standing(base, host=host, proto=proto, side=side, ports=["1-6"]))
    domain = config.domains["campus"]
    plain, entries = table_of(sites.config(base)), table_of(config)
    assert len(entries) - len(plain) == count_standing(domain, config.switches["border"])
    kinds = [{"flags": flags} for flags in (ACK, SYN, SYN | ACK, FIN | ACK, RST)]
    kinds += [{"fragment": "first"}, {"fragment": "later"}, {"proto": UDP}]
    ports = [(1, 7), (7, 6), (4, 4), (7, 7)]
    taken = 0
    for other, (own, theirs), kind in product([peer, *never.split()], ports, kinds):
        out = Packet(1, None, ip_address(host), ip_address(other), TCP, own, theirs)
        out = replace(out, **{"proto": TCP if proto == "tcp" else UDP} | kind)
        named = {"host": own, "peer": theirs, "either": min(own, theirs)}[side] <= 6
        wanted = named and other == peer and not out.fragment
        wanted &= proto == "udp" or (out.proto == TCP and not out.flags & SYN)
        # The last two come in where that source cannot be.
        for packet in (out, out.answer(3), replace(out, in_port=2), out.answer(2)):
            before, after = fate(plain, domain, packet), fate(entries, domain, packet)
            if wanted and packet.in_port != 2:
                closes = proto == "tcp" and out.flags & (FIN | RST)
                sensors = before.sensors if closes else frozenset()
                assert after == replace(before, firewalled=False, sensors=sensors), packet
                taken += 1
            else:
                assert after == before, packet
    assert taken


def test_a_block_wins():
    toml = with_standing()
    assert fate_in(toml, INBOUND).exits == {1}
    for match in (str(PEER), "192.0.2.0/24", sites.flow(5201, 40000)):
        assert not fate_in(toml, INBOUND, [sites.block(match)]).exits


def test_it_is_deleted_before_its_exceptions():
    config = sites.config(with_standing())
    entries = {entry.cookie: entry for entry in table_of(config)}
    survey = TableDiff(Table(config.switches["border"]))
    survey.take((Row(e.cookie, e.outputs, None, 0, e.priority) for e in entries.values()), 0)
    forged = replace(INBOUND, src=ip_address("192.0.2.200")).as_read()
    survey.finish(0)
    assert set(survey.deletions()) == entries.keys()
    for cookie in survey.deletions():
        del entries[cookie]
        hits = [entry for entry in entries.values() if matches(entry.match, forged)]
        assert not hits or max(hits, key=lambda entry: entry.priority).outputs != (1,)


def test_a_syn_passes_only_when_asked_for_by_name():
    for base in (sites.TOML, NO_FLAGS):
        toml = with_standing(base, allow_syn=True)
        assert not fate_in(toml, replace(INBOUND, flags=SYN)).firewalled


@pytest.mark.parametrize(("base", "exits"), [(sites.INLINE, {1}), (sites.PASSIVE, set())])
def test_without_a_firewall_it_skips_the_sensors(base, exits):
    base = sites.without_flags(base)
    found = fate_in(with_standing(base), INBOUND)
    assert (found.exits, found.sensors) == (exits, set())
    assert fate_in(with_standing(base), replace(INBOUND, dst_port=22)).sensors


@pytest.mark.parametrize(
    ("prefix", "covered"),
    [
        ("192.0.2.10/32", True),
        ("198.51.100.0/24", True),
        ("0.0.0.0/0", True),
        ("192.0.2.128/25", False),
        ("2001:db8::/32", False),
    ],
)
def test_which_prefixes_a_hold_suspends_it_for(prefix, covered):
    domain = sites.config(with_standing()).domains["campus"]
    target, bypass = Target(ip_network(prefix)), domain.standing_bypasses["perfsonar"]
    assert covers_standing(target, bypass, domain) is covered


def test_its_entries_count_against_the_table(tmp_path):
    def count(toml):
        return count_entries(load_site(sites.write_site(tmp_path, toml)).config, "border")

    # Each way: two entries for each port or mask, and guards for four prefixes.
    assert count(with_standing()) - count(sites.TOML) == 2 * (2 * 10 + 4)
    assert count(with_standing(MASKS)) - count(sites.TOML) == 2 * (2 * 5 + 4)
    assert count(with_standing(ports=["5201-5205", 5203, "5204 - 5210"])) == count(with_standing())


@pytest.mark.parametrize(
    ("toml", "fault"),
    [
        (with_standing(NO_FLAGS), "perfsonar: any peer could open connections"),
        (with_standing(host="198.51.100.1"), "host: 198.51.100.1 is in none of"),
        (with_standing(host="192.0.2.0/24"), "host: expected an address"),
        (with_standing(proto="udp", allow_syn=True), "allow_syn: only TCP"),
        (with_standing(ports=[]), "ports: empty"),
        (with_standing(ports="5201"), "ports: expected a list"),
        *[
            (with_standing(ports=[ports]), r"ports\[0\]: expected a port from 1")
            for ports in (0, "0-9", "9-8", "1-65536", True, 1.5, "a")
        ],
        (with_standing(ports=["1-65535"]), "need 262148 entries.*port_masks = true"),
        (with_standing(with_standing(), "more", ports=[5210]), "more.ports: perfsonar has some"),
        (
            with_standing(with_keys(sites.TOML, "domains.campus", 'never_bypass = ["192.0.2.10"]')),
            "host: 192.0.2.10 is listed in never_bypass",
        ),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_what_the_config_refuses(tmp_path, toml, fault):
    with pytest.raises(ConfigError, match=fault):
        load_site(sites.write_site(tmp_path, toml))
