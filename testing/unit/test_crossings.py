"""What the controller learns from the two copies of a packet."""

from dataclasses import replace
from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spillway.backends.openflow.packet_in import parse_frame
from spillway.model import crossings
from spillway.model.crossings import FirewallObserver
from support import sites
from support.borders import (
    CONFIGURED,
    HOST,
    INSIDE,
    NODES,
    OUTSIDE,
    ROUTED,
    ROUTER,
    TWO_UPLINKS,
    handshake,
    two_switches,
)
from support.model import UDP
from support.model_frames import frame_of

LOCAL, PEER, STRANGER = map(ip_address, ("192.0.2.10", "198.51.100.20", "203.0.113.9"))
OTHER = "02:00:00:00:00:99"


class Border:
    def __init__(self, toml=ROUTED):
        self.observer = FirewallObserver(sites.config(toml).domains["campus"])

    def see(self, packets, at=0.0, switch="border"):
        """Show packets to the observer, and return what it knows of the last one's connection."""
        for packet in packets:
            connection = self.observer.see(
                switch, packet.in_port, parse_frame(frame_of(packet)), at
            )
        return self.observer.connections.get(connection)

    def hops(self, remote=PEER, local=LOCAL):
        """Return each known ingress port, with its egress port and its three MAC addresses."""
        return {
            c.ingress.side.ports[0]: (
                c.egress.ports[0],
                c.firewall_mac,
                c.source_mac,
                c.next_hop_mac,
            )
            for c in self.observer.best_guess(local, remote).values()
        }


BOTH = {1: (3, INSIDE, OUTSIDE, ROUTER), 3: (1, OUTSIDE, INSIDE, HOST)}


@pytest.mark.parametrize("hosts", [(LOCAL, PEER), ("2001:db8:1::10", "2001:db8:2::20")])
@given(st.permutations(range(4)))
def test_a_handshake_shows_both_next_hops_in_whatever_order_its_copies_come(hosts, order):
    border, packets = Border(), handshake(local=hosts[0], remote=hosts[1])
    observed = border.see(packets[n] for n in order)
    assert border.hops(*map(ip_address, reversed(hosts))) == BOTH
    assert (observed.fault, observed.seems_translated, border.observer.mismatch) == (
        None,
        False,
        None,
    )


def test_nothing_is_learned_from_a_packet_that_the_firewall_drops():
    border = Border()
    assert not border.see(handshake()[::2]).seems_translated
    assert border.hops() == {}
    assert "is unknown" in border.observer.why_unknown(LOCAL, [])


def test_copies_that_are_far_apart_are_not_of_one_packet():
    border, (going_in, coming_out, *_) = Border(), handshake()
    border.see([going_in])
    border.see([coming_out], at=2)
    assert border.hops() == {}


def test_a_firewall_may_be_addressed_by_a_virtual_mac():
    border, packets = Border(), handshake()
    border.see([replace(packets[0], dst_mac="00:00:5e:00:01:01"), *packets[1:]])
    assert border.hops()[1] == (3, "00:00:5e:00:01:01", OUTSIDE, ROUTER)


def test_a_translated_connection_shows_its_addresses_on_the_inside_alone():
    border = Border()
    assert border.see(handshake()[::3]).seems_translated
    assert border.hops() == {}


def test_changed_sequence_numbers_are_a_fault_of_that_connection_alone():
    border = Border()
    assert "sequence numbers" in border.see(handshake(seq=77)).fault
    assert border.see(handshake(40001)).fault is None


def test_a_packet_that_changes_its_switch_in_the_firewall_cannot_be_bypassed():
    border, packets = Border(two_switches(NODES)), handshake()
    border.see(packets[:1])
    assert "from switch border to switch west" in border.see(packets[1:2], switch="west").fault
    assert border.hops() == {}


def test_a_transfer_may_leave_by_one_link_and_return_by_another():
    border, packets = Border(TWO_UPLINKS), handshake()
    border.see([*packets[:2], replace(packets[2], in_port=9), packets[3]])
    assert border.hops() == {1: BOTH[1], 9: BOTH[3]}


def test_a_new_peer_gets_its_hosts_next_hop_only_while_there_is_one():
    border = Border()
    border.see(handshake())
    assert border.hops(STRANGER) == BOTH
    assert border.hops(local=ip_address("192.0.2.11")) == {}
    border.see(handshake(remote="198.51.100.21", router=OTHER), at=10)
    assert (border.hops(STRANGER), border.hops()) == ({3: BOTH[3]}, BOTH)
    found = border.observer.best_guess(LOCAL, STRANGER).values()
    assert "several next hops" in border.observer.why_unknown(LOCAL, found)
    border.see(handshake(remote="198.51.100.21", router=OTHER), at=700)
    assert border.hops(STRANGER)[1][-1] == OTHER


def test_a_next_hop_that_is_replaced_is_not_a_second_choice():
    border = Border()
    border.see(handshake())
    border.see(handshake(40001, router=OTHER), at=1)
    assert border.hops()[1][-1] == border.hops(STRANGER)[1][-1] == OTHER


def test_the_configs_next_hops_serve_until_the_firewall_contradicts_them():
    border = Border(CONFIGURED)
    assert border.hops() == border.hops(None) == BOTH
    # The default route does not stand for a local host's MAC address.
    assert border.hops(local=ip_address("192.0.2.11")) == {1: BOTH[1]}
    border.see(handshake(router=OTHER))
    assert border.hops()[1][-1] == OTHER
    [outdated] = border.observer.outdated_next_hops.values()
    assert OTHER in outdated.text
    assert border.observer.mismatch is None
    border.see(handshake(40001))
    assert not border.observer.outdated_next_hops


def test_the_longest_prefix_of_the_config_decides():
    border = Border(CONFIGURED.replace("next_hops = {", f'next_hops = {{ "{PEER}" = "{OTHER}",'))
    assert (border.hops()[1][-1], border.hops(STRANGER)[1][-1]) == (OTHER, ROUTER)
    assert 1 not in border.hops(None)


SYN = handshake()[0]


@pytest.mark.parametrize(
    ("toml", "packets", "code"),
    [
        (sites.TOML, handshake()[:2], "routes"),
        (sites.TOML, [SYN, replace(SYN, in_port=5)], None),
        (sites.TOML, [replace(SYN, vlan=10), replace(SYN, in_port=5, vlan=20)], "retags"),
        (ROUTED, [SYN, replace(SYN, in_port=5)], "bridges"),
    ],
    ids=["routes", "agrees", "retags", "bridges"],
)
def test_a_crossing_checks_the_config(toml, packets, code):
    border = Border(toml)
    border.see(packets)
    [(_, mismatch)] = border.observer.verdicts.values()
    assert (mismatch and mismatch.code) == code
    assert border.hops() == {}


def test_a_scan_fills_no_table_beyond_its_limit(monkeypatch):
    for name in ("MAX_HOST_PAIRS", "MAX_CONNECTIONS", "MAX_UNPAIRED_COPIES"):
        monkeypatch.setattr(crossings, name, 8)
    border = Border()
    for n in range(50):
        border.see(handshake(remote=f"203.0.113.{n}")[:3])
    tables = [each for each in vars(border.observer).values() if isinstance(each, dict)]
    assert max(map(len, tables)) == 8


@given(st.integers(0, 120), st.sampled_from([*handshake(), replace(SYN, proto=UDP, vlan=7)]))
def test_a_frame_that_is_cut_short_is_ignored_or_read_right(length, packet):
    whole = parse_frame(frame_of(packet))
    assert (whole.src, whole.src_port, whole.vlan) == (
        packet.src,
        packet.src_port,
        packet.vlan or 0,
    )
    assert parse_frame(frame_of(packet)[:length]) in (None, whole)


@pytest.mark.parametrize("host", ["192.0.2.10", "2001:db8:1::10"])
@pytest.mark.parametrize("fragment", ["first", "later"])
def test_a_fragment_is_ignored(host, fragment):
    packet = replace(SYN, src=ip_address(host), dst=ip_address(host) + 1, fragment=fragment)
    assert parse_frame(frame_of(packet)) is None
