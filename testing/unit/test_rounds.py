"""Rounds of balancing, on simulated campuses."""

import random
from dataclasses import replace
from ipaddress import ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spillway.model.assignment import NO_GROUP, even_split
from spillway.sensors import rounds
from spillway.sensors.rounds import MoveBudget, Reading
from spillway.sensors.shares import GroupCapacity, fair_shares
from spillway_lab.bench.campus import Campus, draw_hosts, make_domain
from support.campuses import assert_partition, pinning, random_campus

IPV6 = "2001:db8:1::/48"


def clustered(seed=1, scale=1.0, **domain):
    hosts = draw_hosts(seed, "clustered", count=2000)
    return Campus(make_domain(**domain), {host: rate * scale for host, rate in hosts.items()})


def settled(campus, read=None):
    campus.settle(read)
    campus.moved = 0.0
    return campus


def changes(campus, count, read=None):
    return sum(campus.round(read() if read else None) for _ in range(count))


def serve(campus, groups):
    campus.balance = rounds.with_groups(campus.balance, groups, campus.domain)


def busiest(campus):
    return max(campus.hosts, key=campus.hosts.get)


@pytest.mark.parametrize("seed", [*range(60), 70, 96, 135, 144, 145, 225, 250, 253, 324])
def test_any_campus_stays_a_partition_gets_no_worse_and_comes_to_rest(seed):
    campus, quiet = random_campus(seed), 0
    first = campus.imbalance()
    for _ in range(400):
        if campus.round():
            quiet = 0
            assert_partition(campus.assignment, campus.domain)
        elif (quiet := quiet + 1) == 15:
            break
    assert quiet == 15
    assert campus.imbalance() <= first * 1.01
    assert campus.moved < 1.2


def test_the_first_assignment_uses_every_enabled_group():
    assert {piece.group for piece in clustered().assignment.pieces} == {f"g0{n}" for n in range(8)}


@pytest.mark.parametrize("capacities", [(10e9,) * 8, (5e9, 10e9, 40e9)])
def test_skewed_traffic_is_shared_by_capacity(capacities):
    campus = clustered(capacities=capacities)
    assert campus.imbalance() > 1.2
    assert settled(campus).imbalance() <= 1.03


def test_more_traffic_than_all_can_take_overloads_them_alike():
    assert settled(clustered(3, scale=2.5)).imbalance() <= 1.03


def test_neighbours_in_one_ipv6_subnet_are_told_apart():
    hosts = {ip_address("2001:db8:1:5::") + n: 4e9 / (n + 3) for n in range(1, 60)}
    assert settled(Campus(make_domain(IPV6, max_prefixes=128), hosts)).imbalance() <= 1.03


def test_no_piece_is_longer_than_the_config_allows():
    campus = settled(clustered(longest_ipv4=24))
    assert max(piece.prefix.prefixlen for piece in campus.assignment.pieces) == 24


def test_nothing_moves_once_every_group_is_within_the_aim():
    campus = clustered(capacities=(10e9,) * 16, scale=0.1, min_load=0.0)
    campus.hosts = {piece.prefix[1]: 1e8 for piece in campus.assignment.pieces}
    light = next(piece for piece in campus.assignment.pieces if piece.group == "g00")
    campus.hosts[light.prefix[1]] = 0.0
    campus.hosts |= {piece.prefix[2]: 1e7 for piece in campus.assignment.pieces}
    assert campus.imbalance() < 1.029
    assert changes(campus, 10) == 0


@pytest.mark.parametrize("seed", range(1, 4))
def test_noise_moves_nothing_once_settled(seed):
    campus, chance = clustered(seed), random.Random(seed)

    def read():
        return Reading([rate * chance.gauss(1, 0.05) for rate in campus.rates()])

    assert changes(settled(campus, read), 60, read) == 0
    assert campus.imbalance() < 1.07


def test_traffic_that_rises_and_falls_as_a_whole_is_not_taken_for_noise():
    campus, chance = settled(clustered()), random.Random(1)

    def read():
        factor = chance.uniform(0.5, 1.5)
        return Reading([rate * factor for rate in campus.rates()])

    assert changes(campus, 30, read) == 0
    campus.hosts = draw_hosts(2, "uniform")
    assert settled(campus, read).imbalance() < 1.1


def test_a_burst_moves_nothing_and_a_lasting_change_does():
    campus = settled(clustered())
    calm = campus.hosts
    storm = calm | {host: 10 * rate for host, rate in list(calm.items())[20:24]}
    storm[busiest(campus)] *= 1.5
    campus.hosts = storm
    assert changes(campus, 1) == 0
    campus.hosts = calm
    assert changes(campus, 10) == 0
    campus.hosts = storm
    assert 0 < changes(campus, 20) <= 6
    assert campus.moved < 0.15


def test_new_traffic_renews_a_move_budget_that_was_used_up():
    campus = Campus(make_domain(max_prefixes=20), draw_hosts(1, "clustered"))
    settled(campus)
    campus.balance = replace(campus.balance, move_budget=MoveBudget(best=0.0, left=0.0))
    campus.hosts = draw_hosts(2, "uniform")
    before = campus.imbalance()
    assert settled(campus).imbalance() < before / 1.2


def test_a_quiet_network_is_left_alone():
    assert changes(clustered(scale=0.001), 10) == 0


def test_a_piece_that_was_not_measured_keeps_its_rate():
    campus = settled(clustered())
    before = campus.balance.rates()
    assert changes(campus, 5, lambda: Reading([None] * len(campus.assignment.pieces))) == 0
    assert campus.balance.rates() == before


def test_copies_that_cannot_move_count_against_their_group():
    campus = clustered()
    settled(campus, lambda: Reading(campus.rates(), fixed={"g01": 4e9}))
    assert campus.loads()["g01"] + 4e9 <= 1.03 * 44e9 / 8


@pytest.mark.parametrize("seed", range(1, 6))
def test_pinned_hosts_stay_while_the_rest_is_balanced_around_them(seed):
    campus = clustered(seed)
    hosts = list(campus.hosts)[3:40:6]
    homes, read = [campus.assignment.group_of(host) for host in hosts], pinning(campus, hosts)
    for _ in range(25):
        campus.round(read())
        assert [campus.assignment.group_of(host) for host in hosts] == homes
    assert campus.imbalance() <= 1.1


@pytest.mark.parametrize(
    ("rate", "others", "separated"), [(4e9, 0, False), (7e9, 0, True), (7e9, 12e9, False)]
)
def test_pinned_hosts_are_separated_only_if_that_ends_an_overload(rate, others, separated):
    campus = Campus(make_domain(capacities=(10e9, 10e9)), {})
    first, second, *_ = (p.prefix[1] for p in campus.assignment.pieces if p.group == "g00")
    elsewhere = next(p.prefix[1] for p in campus.assignment.pieces if p.group == "g01")
    campus.hosts = {first: rate, second: rate, elsewhere: others}
    settled(campus, pinning(campus, campus.hosts))
    assert (campus.assignment.group_of(first) != campus.assignment.group_of(second)) == separated


@pytest.mark.parametrize("seed", range(1, 4))
def test_a_host_larger_than_a_sensor_is_isolated_and_reported(seed):
    campus = clustered(seed)
    campus.hosts[heavy := busiest(campus)] = 15e9
    [piece] = settled(campus).balance.oversized(campus.domain)
    assert (piece.prefix, piece.rate) == (ip_network(heavy), pytest.approx(15e9))
    assert campus.loads()[piece.group] == pytest.approx(15e9)
    assert campus.imbalance(without=piece.group) <= 1.04


def reporting(campus, idle, capacity):
    """Return a source of readings in which group g03 can take less than its config says."""

    def read():
        loads = {name: rate / 10e9 for name, rate in campus.loads().items()}
        return Reading(campus.rates(), loads=loads | {"g03": idle + loads["g03"] * 10e9 / capacity})

    return read


@pytest.mark.parametrize(("idle", "capacity"), [(0.0, 2e9), (0.5, 4e9), (0.68, 3e9)])
def test_a_sensor_that_reports_too_much_load_is_relieved_for_good(idle, capacity):
    campus = settled(clustered())
    read = reporting(campus, idle, capacity)
    settled(campus, read)
    assert 0.6 < read().loads["g03"] <= 0.9
    assert changes(campus, 60, read) == 0


def test_a_sensor_that_stays_overloaded_is_emptied_and_filled_again_when_it_recovers():
    campus = settled(clustered())
    changes(campus, 60, reporting(campus, 0.95, 1e9))
    assert campus.loads()["g03"] < 0.1e9
    # It had an eighth of the traffic.
    assert campus.moved < 0.3
    assert changes(campus, 30, reporting(campus, 0.95, 1e9)) == 0
    changes(campus, 60, reporting(campus, 0.05, 10e9))
    assert campus.loads()["g03"] > 2.5e9


@pytest.mark.parametrize("group", ["g00", "g01", "g02"])
def test_no_host_is_left_behind_on_a_sensor_that_goes_on_dropping(group):
    domain = make_domain("192.0.2.0/25 192.0.2.128/25 " + IPV6, (1e8,) * 3, max_prefixes=40)
    sizes = [14, 11, 9, 7, 5, 4, 3, 3, 2, 2, 1.5, 1.5]
    hosts = {ip_address("192.0.2.1") + n: size * 8e5 for n, size in enumerate(sizes)}
    campus = settled(Campus(domain, hosts))
    changes(campus, 30, lambda: Reading(campus.rates(), loads={group: 2.0}))
    assert campus.loads()[group] == 0


def test_reported_load_can_be_ignored():
    campus = settled(clustered(use_load=False))
    assert changes(campus, 10, reporting(campus, 0.0, 1e9)) == 0


def test_a_group_that_leaves_gives_up_its_pieces_and_nothing_else_moves():
    campus = settled(clustered())
    before = campus.assignment
    serve(campus, campus.balance.ramp.keys() - {"g02"})
    for old, new in zip(before.pieces, campus.assignment.pieces, strict=True):
        assert new.prefix == old.prefix
        assert (new.group != old.group) == (old.group == "g02")
    assert settled(campus).imbalance() < 1.15
    assert "g02" not in {piece.group for piece in campus.assignment.pieces}


@pytest.mark.parametrize("adaptive", [True, False])
def test_a_group_that_returns_is_filled_gradually(adaptive):
    campus = Campus(make_domain(capacities=(40e9,) * 4, adaptive=adaptive), {})
    campus.hosts = {ip_address("10.0.0.0") + n: 1e8 for n in range(0, 65536, 128)}
    everyone, share = set(campus.balance.ramp), sum(campus.hosts.values()) / 4
    serve(campus, everyone - {"g02"})
    settled(campus)
    serve(campus, everyone)
    filled = [campus.loads()["g02"] / share]
    for _ in range(12):
        campus.round()
        filled.append(campus.loads()["g02"] / share)
    assert filled == sorted(filled)
    assert filled[0] == 0 < filled[1] < 0.4
    assert filled[-1] > 0.9
    assert adaptive or campus.assignment == even_split(campus.domain)


def test_a_group_that_returns_to_an_idle_network_gets_addresses_and_no_rate_is_made_up():
    campus = Campus(make_domain(capacities=(10e9,) * 2), {})
    serve(campus, {"g00"})
    serve(campus, {"g00", "g01"})
    for _ in range(6):
        campus.round()
        assert sum(campus.balance.rates().values()) < 1
    held = sum(p.prefix.num_addresses for p in campus.assignment.pieces if p.group == "g01")
    assert held == pytest.approx(32768, rel=0.1)


def test_with_no_group_left_the_pieces_wait_for_the_first_to_return():
    campus = settled(clustered())
    serve(campus, set())
    assert changes(campus, 2) == 0
    assert {piece.group for piece in campus.assignment.pieces} == {NO_GROUP}
    serve(campus, {"g05"})
    assert {piece.group for piece in campus.assignment.pieces} == {"g05"}


def test_a_fixed_split_does_not_follow_the_traffic():
    assert changes(clustered(adaptive=False), 10) == 0


def test_falling_back_keeps_what_the_sensors_said():
    campus = clustered()
    before = campus.assignment
    assert campus.round(reporting(campus, 0.95, 1e9)())
    back = rounds.fall_back(campus.balance, before, campus.domain)
    assert back.assignment == before
    assert back.ceilings["g03"] < 10e9


any_capacity = st.builds(
    GroupCapacity, st.floats(1, 40), st.floats(0.01, 40), st.sampled_from([0.0, 0.0, 3.0])
)


@given(st.lists(any_capacity, min_size=1, max_size=6), st.floats(0, 200))
def test_shares_add_up_and_stay_under_the_ceilings_if_they_can(each, movable):
    total = movable + sum(capacity.fixed for capacity in each)
    shares = list(fair_shares(dict(enumerate(each)), total, {}).values())
    assert sum(shares) == pytest.approx(total, abs=1e-6)
    most = [max(capacity.ceiling, capacity.fixed) for capacity in each]
    if total < sum(most):
        assert all(share <= limit for share, limit in zip(shares, most, strict=True))
