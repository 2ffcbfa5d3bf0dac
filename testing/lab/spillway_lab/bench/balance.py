"""How well the balancer does on a simulated campus, beside the split that it starts from."""

import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from statistics import mean, median
from typing import NamedTuple

from spillway.sensors.rounds import Reading
from spillway_lab.bench.campus import Campus, draw_hosts, make_domain

UNEQUAL = (2.5e9, 2.5e9, 5e9, 5e9, 10e9, 10e9, 20e9, 25e9)
IPV6 = "2001:db8:1::/48"
NOISE = 0.05
# Each round, each host's rate changes by about this much, and the changes add up.
DRIFT = 0.05
LATER_ROUNDS = 100


class Run(NamedTuple):
    imbalance: float
    rounds: int
    moved: float
    # That of the first split, on the same traffic.
    fixed: float


class Summary(NamedTuple):
    worst_imbalance: float
    median_imbalance: float
    median_rounds: float
    median_moved: float
    worst_moved: float
    fixed_worst_imbalance: float
    fixed_median_imbalance: float


def steady(campus: Campus) -> Run:
    fixed = campus.imbalance()
    rounds = campus.settle()
    return Run(campus.imbalance(), rounds, campus.moved, fixed)


def placed(placement: str, seed: int) -> Run:
    return steady(Campus(make_domain(), draw_hosts(seed, placement)))


def unequal(seed: int) -> Run:
    return steady(Campus(make_domain(capacities=UNEQUAL), draw_hosts(seed, "clustered")))


def ipv6(seed: int) -> Run:
    return steady(Campus(make_domain(IPV6), draw_hosts(seed, "clustered", IPV6)))


def noisy(seed: int) -> Run:
    """Every reading is off, from the first. Rounds and moves are those after it has settled."""
    campus, chance = Campus(make_domain(), draw_hosts(seed, "clustered")), random.Random(seed)

    def read() -> Reading:
        return Reading([rate * chance.gauss(1, NOISE) for rate in campus.rates()])

    fixed = campus.imbalance()
    campus.settle(read)
    campus.moved = 0.0
    rounds = sum(campus.round(read()) for _ in range(LATER_ROUNDS))
    return Run(campus.imbalance(), rounds, campus.moved, fixed)


def drifting(seed: int) -> Run:
    """From a settled start. The imbalance is the mean over the rounds."""
    campus, chance = Campus(make_domain(), draw_hosts(seed, "clustered")), random.Random(seed)
    unchanged = Campus(campus.domain, campus.hosts)
    total = sum(campus.hosts.values())
    campus.settle()
    campus.moved, rounds, imbalances = 0.0, 0, []
    for _ in range(LATER_ROUNDS):
        hosts = {a: rate * math.exp(chance.gauss(0, DRIFT)) for a, rate in campus.hosts.items()}
        scale = total / sum(hosts.values())
        campus.hosts = unchanged.hosts = {a: rate * scale for a, rate in hosts.items()}
        imbalances.append((campus.imbalance(), unchanged.imbalance()))
        rounds += campus.round()
    adaptive, fixed = map(mean, zip(*imbalances, strict=True))
    return Run(adaptive, rounds, campus.moved, fixed)


def giant(seed: int) -> Run:
    """One host has 15 Gb/s, on sensors of 10. The imbalance is that of the other groups."""
    hosts = draw_hosts(seed, "clustered")
    hosts[host := max(hosts, key=hosts.__getitem__)] = 15e9
    campus = Campus(make_domain(), hosts)
    fixed = campus.imbalance(without=campus.assignment.group_of(host))
    rounds = campus.settle()
    others = campus.imbalance(without=campus.assignment.group_of(host))
    return Run(others, rounds, campus.moved, fixed)


SCENARIOS: dict[str, Callable[[int], Run]] = {
    "uniform": partial(placed, "uniform"),
    "clustered": partial(placed, "clustered"),
    "unequal": unequal,
    "ipv6": ipv6,
    "giant": giant,
    "noisy": noisy,
    "drifting": drifting,
}


def summarise(scenario: str, seeds: Sequence[int]) -> Summary:
    imbalance, rounds, moved, fixed = zip(*map(SCENARIOS[scenario], seeds), strict=True)
    return Summary(
        max(imbalance),
        median(imbalance),
        median(rounds),
        median(moved),
        max(moved),
        max(fixed),
        median(fixed),
    )
