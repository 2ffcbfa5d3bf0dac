"""Seeded campuses of every awkward kind: tight budgets, few hosts, unequal sensors, overload."""

import random
from ipaddress import collapse_addresses

from spillway.sensors.rounds import Reading
from spillway_lab.bench.campus import Campus, make_domain

PREFIXES = ["10.0.0.0/16", "10.0.0.0/24 10.0.1.0/25", "10.0.0.0/20 2001:db8::/48"]


def random_campus(seed):
    chance = random.Random(seed)
    groups = chance.choice([2, 2, 3, 4, 8, 16])
    capacities = [
        chance.choice([10e9, 10e9, 1e9, 40e9]) if seed % 2 else 10e9 for _ in range(groups)
    ]
    domain = make_domain(
        chance.choice(PREFIXES),
        capacities,
        max_prefixes=chance.choice([groups + 2, 2 * groups + 4, 48, 96]),
        longest_ipv4=chance.choice([32, 32, 26]),
        longest_ipv6=chance.choice([64, 128]),
    )
    count, skew, crowding = (chance.choice(each) for each in ([3, 20, 200], [0, 1, 1.5], [1, 4]))
    hosts = {}
    for rank in range(1, count + 1):
        prefix = chance.choice(domain.prefixes)
        hosts[prefix[int(prefix.num_addresses * chance.random() ** crowding)]] = 1 / rank**skew
    scale = sum(capacities) * chance.choice([0.1, 0.5, 0.8, 1.5]) / sum(hosts.values())
    return Campus(domain, {host: weight * scale for host, weight in hosts.items()})


def pinning(campus, hosts):
    """Return a source of readings in which these hosts have watched shunts."""
    return lambda: Reading(
        campus.rates(), pinned={campus.assignment.piece_of(host).prefix for host in hosts}
    )


def assert_partition(assignment, domain):
    for root in domain.prefixes:
        inside = [p.prefix for p in assignment.pieces if p.prefix.overlaps(root)]
        assert list(collapse_addresses(inside)) == [root]
        assert sum(prefix.num_addresses for prefix in inside) == root.num_addresses
    assert all(domain.is_local(piece.prefix.network_address) for piece in assignment.pieces)
    assert len(assignment.pieces) < domain.budget
