"""Packets pushed through a model of the table."""

from dataclasses import replace
from ipaddress import ip_address
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spillway.api.messages import Action, Prefix
from spillway.backends.openflow.entries import ACK, FIN, RST, SYN, Band
from spillway.model.assignment import even_split
from support import sites
from support.model import (
    TCP,
    UDP,
    Fate,
    Packet,
    fate,
    first_coverage,
    lan_port_of,
    table_of,
)
from support.strategies import (
    FORWARDING,
    MODES,
    TAPS,
    WAN,
    any_packets,
    configs,
    ip_packets,
    whole_sites,
)

DTN, CAMPUS, PEER = map(ip_address, ("192.0.2.10", "192.0.2.200", "198.51.100.20"))
OUT = Packet(1, src=DTN, dst=PEER)
IN = OUT.answer(3)
GROUP_A = frozenset({6, 8})


def covers(request, packet):
    """Return whether a request names this packet, without looking at any entry."""
    match, read = request.match, packet.as_read()
    if read.src is None:
        return False
    if isinstance(match, Prefix):
        return read.src in match.prefix or read.dst in match.prefix
    if request.action is Action.BLOCK and packet.fragment:
        match = match.model_copy(update={"orig_p": None, "resp_p": None})
    ends = [(read.src, read.src_port), (read.dst, read.dst_port)]
    return match.proto in (None, {TCP: "tcp", UDP: "udp"}.get(read.proto, "other")) and any(
        (a, b) == (match.orig_h, match.resp_h)
        and match.orig_p in (None, p)
        and match.resp_p in (None, q)
        for (a, p), (b, q) in (ends, ends[::-1])
    )


def actions_on(site, packet):
    return {request.action for request in site.requests if covers(request, packet)}


@given(st.data(), whole_sites(modes=FORWARDING))
def test_a_block_always_wins_and_no_other_packet_loops_or_is_lost(data, site):
    table = table_of(site.config, site.requests)
    for packet in data.draw(st.lists(any_packets(site), min_size=8, max_size=8)):
        result = fate(table, site.domain, packet)
        if Action.BLOCK in actions_on(site, packet):
            assert result == Fate(frozenset(), frozenset(), False)
        else:
            assert result.exits
            assert packet.in_port not in result.exits


@given(st.data(), whole_sites(modes=MODES))
def test_only_what_a_shunt_names_skips_the_firewall_or_the_sensors(data, site):
    table, domain = table_of(site.config, site.requests), site.domain
    flags = site.config.switches["border"].tcp_flags
    for packet in data.draw(st.lists(ip_packets(site), min_size=8, max_size=8)):
        actions = actions_on(site, packet)
        if Action.BLOCK in actions:
            continue
        if packet.fragment or (flags and packet.proto == TCP and packet.flags & SYN):
            actions = set()
        result = fate(table, domain, packet)
        assert result.exits == (
            {lan_port_of(domain, packet.dst) or WAN} if domain.forwards else set()
        )
        assert result.firewalled == (domain.firewall is not None and actions != {Action.BYPASS})
        assert result.sensors or actions


@given(st.data(), whole_sites(shunts=0, modes=MODES))
def test_both_directions_reach_one_whole_sensor_group(data, site):
    table, domain = table_of(site.config), site.domain
    packet = data.draw(ip_packets(site, anywhere=True))
    near, far = lan_port_of(domain, packet.src), lan_port_of(domain, packet.dst)
    answer = packet.answer(far or WAN if domain.forwards else data.draw(st.sampled_from(TAPS)))
    there, back = fate(table, domain, packet), fate(table, domain, answer)
    assert there.sensors in [set(domain.sensor_ports(group)) for group in domain.sensor_groups]
    # Hosts behind one LAN port reach each other without the switch.
    if near != far or not domain.forwards:
        assert there.sensors == back.sensors
        seeing = first_coverage(domain).group_seeing([packet.src, packet.dst])
        assert there.sensors == set(domain.sensor_ports(seeing))


@given(st.data(), whole_sites(shunts=0, modes=MODES))
def test_ip_outside_every_local_prefix_is_copied_to_the_default_group(data, site):
    domain, packet = site.domain, data.draw(any_packets(site))
    strangers = data.draw(st.sampled_from([("203.0.113.1", "224.0.0.5"), ("fe80::1", "ff02::5")]))
    packet = Packet(packet.in_port, None, *map(ip_address, strangers), proto=89)
    result = fate(table_of(site.config), domain, packet)
    assert result.sensors == set(domain.sensor_ports("g0"))
    assert bool(result.exits) == domain.forwards


def test_inline_traffic_from_the_wan_reaches_its_own_lan_port():
    """SciPass sent it back out of the WAN port."""
    assert campus_fate(IN, toml=sites.INLINE) == Fate({1}, GROUP_A, False)
    assert campus_fate(replace(IN, dst=CAMPUS), toml=sites.INLINE).exits == {2}
    assert campus_fate(replace(IN, multicast=True), toml=sites.INLINE).exits == {1, 2}


@pytest.mark.parametrize("toml", [sites.INLINE, sites.PASSIVE])
def test_without_a_firewall_a_bypass_hides_only_the_data_from_the_sensors(toml):
    assert campus_fate(OUT, sites.bypass(), toml=toml).sensors == set()
    for flags in (SYN, FIN | ACK):
        assert campus_fate(replace(OUT, flags=flags), sites.bypass(), toml=toml).sensors == GROUP_A


def test_a_tap_on_any_port_ignores_what_the_sensors_send():
    toml = sites.PASSIVE.replace("[1, 3]", '"any"')
    assert campus_fate(replace(OUT, in_port=99), toml=toml).sensors == GROUP_A
    assert campus_fate(replace(OUT, in_port=7), toml=toml).sensors == set()


def test_priorities_stay_in_their_bands_however_many_prefixes_there_are():
    """SciPass's priorities grew with each prefix, and overflowed on a /14."""
    toml = sites.PASSIVE.replace("192.0.2.0/24", "10.0.0.0/14")
    toml = sites.with_keys(toml, "domains.campus", "balancer.max_prefixes = 8000")
    toml += "".join(
        f"[domains.campus.sensor_groups.g{n}]\nsensors.s{n} = {100 + n}\n" for n in range(200)
    )
    table = table_of(sites.config(toml))
    assert len(table) > 10_000
    assert max(entry.priority for entry in table) < Band.BYPASS


@given(configs())
def test_the_split_gives_every_local_address_to_one_group_and_about_evenly(config):
    domain = config.domains["campus"]
    pieces = even_split(domain).pieces
    for prefix in domain.prefixes:
        parts = sorted(p.prefix for p in pieces if p.prefix.overlaps(prefix))
        assert sum(part.num_addresses for part in parts) == prefix.num_addresses
        assert not any(a.overlaps(b) for a, b in pairwise(parts))
    for version in (4, 6):
        sizes = dict.fromkeys(domain.sensor_groups, 0)
        for prefix, group in pieces:
            sizes[group] += prefix.num_addresses * (prefix.version == version)
        mean = sum(sizes.values()) / len(sizes)
        assert all(abs(size - mean) <= mean / 4 + 1 for size in sizes.values())
    assert len(pieces) < domain.budget


def campus_fate(packet, *requests, toml=sites.TOML):
    config = sites.config(toml)
    return fate(table_of(config, requests), config.domains["campus"], packet)


@pytest.mark.parametrize(("packet", "exit_port"), [(OUT, 3), (IN, 1)])
@pytest.mark.parametrize("match", [sites.flow(), sites.flow(orig_p=None), sites.flow(None, None)])
@pytest.mark.parametrize(
    ("flags", "copied", "firewalled"),
    [
        (ACK, False, False),
        (FIN | ACK, True, False),
        (RST, True, False),
        (SYN, True, True),
        (SYN | ACK, True, True),
    ],
)
def test_a_tcp_bypass_shows_the_close_and_leaves_the_syn_to_the_firewall(
    packet, exit_port, match, flags, copied, firewalled
):
    result = campus_fate(replace(packet, flags=flags), sites.bypass(match))
    assert result == Fate({exit_port}, GROUP_A if copied else frozenset(), firewalled)


def test_the_more_cautious_of_two_shunts_decides():
    wide = sites.flow(orig_p=None)
    assert campus_fate(OUT, sites.bypass(), sites.bypass(wide, mirror=True)) == Fate(
        {3}, GROUP_A, False
    )
    assert campus_fate(OUT, sites.bypass(), sites.whitelist(wide)) == Fate({3}, frozenset(), True)


def test_local_to_local_goes_direct_and_is_copied():
    assert campus_fate(Packet(1, src=DTN, dst=CAMPUS)) == Fate({2}, GROUP_A, False)


def test_arp_crosses_the_firewall_and_reaches_the_other_lan_ports():
    assert campus_fate(Packet(1, eth_type=0x0806, multicast=True)) == Fate(
        {2, 3}, frozenset(), True
    )


def test_a_broadcast_comes_back_to_every_lan_port():
    broadcast = Packet(3, src=PEER, dst=ip_address("192.0.2.255"), multicast=True)
    assert campus_fate(broadcast).exits == {1, 2}


def test_a_block_stays_in_its_own_domain():
    config = sites.config(sites.TOML + sites.SECOND_DOMAIN)
    table = table_of(config, [sites.block(str(PEER))])
    assert not fate(table, config.domains["campus"], IN).exits
    to_annex = Packet(12, src=PEER, dst=ip_address("203.0.113.5"))
    assert fate(table, config.domains["annex"], to_annex) == Fate({11}, {15}, True)


def test_cookies_never_change():
    """A running switch holds the cookies of the version before."""
    entry = table_of(sites.config(), [sites.bypass(sites.flow(None, None))])[-3]
    assert str(entry.match) == (
        "in_port=3,eth_type=2048,src=198.51.100.20/32,dst=192.0.2.10/32,proto=6,tcp_flags=0x10/0x17"
    )
    assert entry.cookie == 0x535034C5D02308F4
