"""A cluster's slots, members and tables, with no switch and no clock."""

from ipaddress import ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spillway.api.firewall import BeatOp, Region, Resend, ResentOp, SyncCheck
from spillway.api.settings import ConfigError
from spillway.backends.openflow.default_paths import most_entries
from spillway.backends.openflow.groups import routes
from spillway.backends.openflow.table import Table
from spillway.config.load import load
from spillway.firewalls.cluster import Demand
from spillway.firewalls.membership import Membership
from spillway.firewalls.replication import StateSync
from spillway.model.slots import SlotAssignment, assign_slots, carry_over, slot_of
from spillway_firewall.cluster.handshakes import PeerCodec
from spillway_firewall.connections import TCP, Key
from support import sites
from support.model import Packet, lan_port_of, outputs, table_of

NAMES, TOML = sites.MEMBERS, sites.CLUSTER
CONFIG = sites.config(TOML)
DOMAIN = CONFIG.domains["campus"]
PEERS = {4: ip_address("198.51.100.20"), 6: ip_address("2001:db8:2::20")}

changes = st.tuples(st.lists(st.sampled_from(NAMES), unique=True), st.integers(1, 4))
hosts = st.sampled_from(DOMAIN.prefixes).flatmap(
    lambda p: st.integers(0, p.num_addresses - 1).map(p.__getitem__)
)


def members_of(assignment):
    return [assignment.member_for(slot) for slot in range(len(DOMAIN.slots))]


@given(st.lists(changes, min_size=1, max_size=6))
def test_slots_are_shared_evenly_and_no_more_of_them_move_than_must(history):
    before = SlotAssignment()
    for usable, wanted in history:
        after = assign_slots(before, usable, wanted, DOMAIN)
        active, old, new = set(after.members.values()), members_of(before), members_of(after)
        assert len(active) == min(wanted, len(usable))
        assert active <= set(usable)
        assert assign_slots(after, usable, wanted, DOMAIN) == after
        for family in (slice(0, 32), slice(32, 64)):
            counts = [new[family].count(name) for name in active]
            assert max(counts, default=0) - min(counts, default=0) <= 1
        stayers = active & set(before.members.values())
        assert not any(a != b for a, b in zip(old, new, strict=True) if {a, b} <= stayers)
        if len(before.members) == len(after.members):
            assert after.shards == before.shards
        before = after


@given(changes, hosts)
def test_both_directions_meet_one_member_and_one_sensor_group(change, host):
    assignment, table = (
        assign_slots(SlotAssignment(), *change, DOMAIN),
        Table(CONFIG.switches["border"]),
    )
    table.put_defaults(table_of(CONFIG))
    table.reroute(routes(assignment, DOMAIN, groups=False))
    entries = [table.wanted(cookie).entry for cookie in table.cookies()]
    assert len(entries) <= most_entries(DOMAIN)
    out = Packet(lan_port_of(DOMAIN, host), src=host, dst=PEERS[host.version])
    there, back = outputs(entries, out), outputs(entries, out.answer(3))
    sensors = there & back
    assert sensors in ({6, 8}, {7})
    if (name := assignment.member_for(slot_of(DOMAIN, host))) is None:
        assert there == back == sensors
    else:
        member = DOMAIN.cluster.members[name]
        assert (there - sensors, back - sensors) == ({member.lan_port}, {member.wan_port})
        assert outputs(entries, out.answer(member.lan_port)) == {out.in_port}


def test_a_second_member_gets_every_other_slot():
    after = assign_slots(assign_slots(SlotAssignment(), NAMES, 1, DOMAIN), NAMES, 2, DOMAIN)
    assert members_of(after) == ["fw1", "fw2"] * 32


def test_a_stored_assignment_outlives_more_slots_and_a_member_that_is_gone():
    before = assign_slots(SlotAssignment(), NAMES, 3, DOMAIN)
    slots = dict(zip(DOMAIN.slots, before.shards, strict=True))
    assert carry_over(slots, before.members, DOMAIN) == before
    finer = sites.config(sites.with_keys(TOML, "domains.campus.cluster", "slots = 64")).domains[
        "campus"
    ]
    after = carry_over(slots, before.members | {2: "gone"}, finer)
    for slot, prefix in enumerate(finer.slots):
        was = before.member_for(slot_of(DOMAIN, prefix.network_address))
        assert after.member_for(slot) in ({was} if was != "fw3" else {"fw1", "fw2"})


def beat(filtering=True):
    return BeatOp(
        filtering=filtering, ruleset=None, epoch=0, synced=True, hears_peers=True, problem=None
    )


def heard(members, names, start, end, active=("fw1", "fw2")):
    for tick in range(int(4 * start), int(4 * end)):
        for name in names:
            members.record_beat(name, beat(), tick / 4, active=name in active, synced=True)
        usable = members.usable(active, tick / 4)
    return usable


def test_silence_counts_only_while_another_member_is_heard():
    members = Membership(DOMAIN.cluster, ["fw1", "fw2"], 0)
    assert heard(members, NAMES, 0, 10) == NAMES
    assert heard(members, [], 10, 100) == NAMES
    # After the outage, one gets through a moment before the others.
    assert sorted(heard(members, ["fw3"], 100, 100.25)) == NAMES
    assert heard(members, NAMES[1:], 100.25, 103) == NAMES[1:]


def test_agents_that_reconnect_one_by_one_after_an_outage_stay_active():
    members = Membership(DOMAIN.cluster, ["fw1", "fw2"], 0)
    heard(members, NAMES, 0, 10)
    assert sorted(heard(members, ["fw3"], 100, 100.75)) == NAMES


def test_a_silent_member_is_used_when_no_other_is_left_unless_it_may_have_rebooted():
    members = Membership(DOMAIN.cluster, ["fw1"], 0)
    heard(members, ["fw1", "fw2"], 0, 5)
    assert heard(members, ["fw2"], 5, 10) == ["fw2"]
    members.update_ports(lambda port: port != 21, 10)
    assert members.usable(["fw2"], 10) == ["fw1"]
    members.update_ports(lambda port: port not in (21, 30), 11)
    members.update_ports(lambda port: port != 21, 12)
    assert members.usable([], 12) == []


def test_a_member_without_rules_or_state_is_not_usable():
    members = Membership(DOMAIN.cluster, [], 0)
    members.record_beat("fw1", beat(filtering=False), 1, active=True, synced=True)
    members.record_beat("fw2", beat(), 1, active=False, synced=False)
    members.record_beat("fw3", beat(), 1, active=True, synced=False)
    assert members.usable(["fw1", "fw3"], 1) == ["fw3"]


def test_a_sync_check_waits_for_every_active_member_and_starts_over_if_they_change():
    sent, region = {name: [] for name in NAMES}, Region(local=[], slots=[], outside=True)
    sync = StateSync({name: events.append for name, events in sent.items()}, lambda _: region)
    sync.step({"fw3": 7}, ["fw1", "fw2"], 0)
    sync.resent("fw1", ResentOp(round=1, sample=[sites.flow(1)]), 1)
    sync.step({"fw3": 7}, ["fw1", "fw4"], 2)
    sync.resent("fw2", ResentOp(round=1, sample=[]), 3)
    sync.resent("fw4", ResentOp(round=2, sample=[sites.flow(4)]), 3)
    assert (sent["fw1"], sent["fw3"]) == ([Resend(round=1), Resend(round=2)], [])
    sync.resent("fw1", ResentOp(round=2, sample=[sites.flow(2)]), 4)
    assert sent["fw3"] == [SyncCheck(epoch=7, sample=[sites.flow(4), sites.flow(2)], region=region)]


@pytest.mark.parametrize(
    ("gbps", "need"),
    [
        ([9, 9], 1),
        ([10, 10, 10, 10], 2),
        ([9, 1], 1),
        ([7, 7], 0),
        ([3, 3], 0),
        ([2, 2], -1),
        ([0], 0),
    ],
)
def test_a_need_is_advised_only_once_it_has_lasted(gbps, need):
    demand, rates = Demand(DOMAIN.cluster), [1e9 * each for each in gbps]
    advised = [(demand.observe(rates, now), demand.need)[1] for now in (1000, 1299, 1300)]
    assert advised == [0, 0, need]


ITEMS = [
    (Key(TCP, net[1].packed, 1, net[2].packed, 65535), 0x1234)
    for net in map(ip_network, ("10.0.0.0/8", "2001:db8::/32"))
]


@given(st.data())
def test_a_peer_takes_only_what_a_member_has_signed_and_only_once(data):
    number, datagram = PeerCodec("10.0.0.1", "secret").state(ITEMS)
    peer, at = PeerCodec("10.0.0.2", "secret"), data.draw(st.integers(0, len(datagram) - 1))
    changed = datagram[:at] + bytes([datagram[at] ^ 1]) + datagram[at + 1 :]
    assert [peer.read(each, "10.0.0.1") for each in (changed, datagram[:at])] == [None, None]
    assert peer.read(datagram, "10.0.0.3") is None
    assert PeerCodec("10.0.0.2", "another").read(datagram, "10.0.0.1") is None
    assert peer.read(datagram, "10.0.0.1") == (number, ITEMS)
    assert peer.read(datagram, "10.0.0.1") is None


def with_cluster(keys):
    return sites.with_keys(TOML, "domains.campus.cluster", keys)


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        (with_cluster("active = 4\nstandby = 1"), "cluster.active: there are 4 members"),
        (with_cluster("active = 5"), "cluster.active: there are 4 members"),
        (with_cluster("standby = 4"), "one must be active"),
        (with_cluster("slots = 1\nactive = 4"), "cluster.slots: 3 are too few"),
        (with_cluster('level = "none"\nhold = "written"'), "no state to wait for"),
        (with_cluster('silence = "300ms"'), "three times heartbeat"),
        (with_cluster('ruleset = "missing.nft"'), "cluster.ruleset: .*cannot read it"),
        (with_cluster('ruleset = "empty.nft"'), "would let everything through"),
        (TOML.replace("10.0.0.2", "10.0.0.1"), "member fw1 has it too"),
        (TOML.replace("lan_port = 21", "lan_port = 3"), "port 3 is already"),
        (TOML.replace("[clients.fw2]", "[clients.fw7]"), r"add \[clients.fw2\]"),
        (sites.with_keys(TOML, "domains.campus", 'mode = "inline"'), "takes the place of firewall"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_wrong_cluster_is_refused_by_name(tmp_path, toml, message):
    (tmp_path / "empty.nft").write_text("# To do.\n")
    with pytest.raises(ConfigError, match=message):
        load(sites.write_site(tmp_path, toml))
