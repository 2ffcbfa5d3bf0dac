"""From one assignment to the next: in steps through the table, and across a change of config."""

from ipaddress import ip_address, ip_network

import pytest

from spillway.backends.openflow.default_paths import piece_entries
from spillway.model.assignment import Assignment, Piece, carry_over, even_split, steps
from spillway.model.topology import DomainConfig
from spillway.sensors import rounds
from spillway_lab.bench.campus import Campus, domain_keys, draw_hosts, make_domain
from support.campuses import assert_partition, random_campus
from support.model import Packet, outputs

PEERS = {4: ip_address("198.51.100.20"), 6: ip_address("2001:db8:ffff::20")}


def tables_on_the_way(step, table):
    """Apply a step to the pieces in `table`, and yield each prefix as it is added or deleted."""
    for prefix, group in step.add:
        table[prefix] = group
        yield prefix
    for prefix in sorted({p.prefix for p in step.remove} - {p.prefix for p in step.add}, key=str):
        del table[prefix]
        yield prefix


@pytest.mark.parametrize("seed", range(30))
def test_every_table_on_the_way_is_within_the_budget_and_copies_both_directions(seed):
    campus = random_campus(seed)
    domain, table = campus.domain, dict(campus.assignment.pieces)
    for _ in range(8):
        present = old = campus.assignment
        campus.round()
        # The controller also works out the steps again after each one.
        while step := next(steps(present, campus.assignment, domain.budget), None):
            for prefix in tables_on_the_way(step, table):
                assert len(table) <= domain.budget
                near = (Piece(*piece) for piece in table.items() if piece[0].overlaps(prefix))
                entries = [entry for piece in near for entry in piece_entries(domain, piece)]
                for host in (prefix[0], prefix[-1]):
                    packet = Packet(1, src=host, dst=PEERS[host.version])
                    groups = old.group_of(host), campus.assignment.group_of(host)
                    copies = outputs(entries, packet)
                    assert copies in [set(domain.sensor_ports(group)) for group in groups]
                    assert outputs(entries, packet.answer(1)) == copies
            present = step.applied_to(present)
            assert dict(present.pieces) == table
        assert present == campus.assignment


def of(text):
    return Assignment.of(Piece(ip_network(w.split("=")[0]), w.split("=")[1]) for w in text.split())


def test_moves_are_a_step_of_their_own_and_only_they_change_groups():
    old = of("10.0.0.0/24=a 10.0.1.0/24=a 10.0.2.0/24=a")
    new = of("10.0.0.0/24=a 10.0.1.0/24=b 10.0.2.0/25=a 10.0.2.128/25=a")
    move, split = steps(old, new, 10)
    assert (move.add, move.changes_groups) == ([new.pieces[1]], True)
    assert (split.add, split.changes_groups) == (list(new.pieces[2:]), False)


@pytest.fixture(scope="module")
def stored():
    campus = Campus(make_domain(), draw_hosts(1, "clustered"))
    campus.settle()
    return campus.assignment


def restart(stored, domain):
    balance = rounds.begin(carry_over(stored, domain), domain, working=False)
    assignment = rounds.with_groups(balance, domain.enabled_groups, domain).assignment
    assert_partition(assignment, domain)
    return assignment


def test_the_same_config_keeps_the_assignment(stored):
    assert restart(stored, make_domain()) == stored


@pytest.mark.parametrize(
    "prefixes", ["10.0.0.0/16 2001:db8::/48", "10.0.0.0/17", "10.0.0.0/18 10.0.200.7/32"]
)
def test_addresses_that_are_still_local_keep_their_group(stored, prefixes):
    kept = restart(stored, domain := make_domain(prefixes, max_prefixes=400))
    hosts = [host for host in draw_hosts(1, "clustered") if domain.is_local(host)]
    assert [kept.group_of(host) for host in hosts] == [stored.group_of(host) for host in hosts]


@pytest.mark.parametrize("prefix", ["10.0.0.0/15", "172.16.0.0/20"])
def test_a_prefix_that_is_new_or_has_grown_is_split_afresh(stored, prefix):
    assert restart(stored, make_domain(prefix)) == even_split(make_domain(prefix))


def test_a_smaller_budget_and_a_shorter_longest_prefix_take_effect(stored):
    assert len(restart(stored, make_domain(max_prefixes=20)).pieces) == 19
    assert max(piece.prefix.prefixlen for piece in stored.pieces) > 22
    shorter = restart(stored, make_domain(longest_ipv4=22))
    assert max(piece.prefix.prefixlen for piece in shorter.pieces) == 22


def test_turning_the_balancer_off_brings_back_the_fixed_split(stored):
    assert restart(stored, domain := make_domain(adaptive=False)) == even_split(domain)


def test_a_group_that_is_disabled_or_gone_gets_nothing(stored):
    keys = domain_keys(capacities=(10e9,) * 7)
    keys["sensor_groups"]["g00"]["enabled"] = False
    domain = DomainConfig.model_validate(keys)
    for assignment in (even_split(domain), restart(stored, domain)):
        assert {piece.group for piece in assignment.pieces} == {f"g0{n}" for n in range(1, 7)}
