"""Whether one sensor group has seen a conversation without a break."""

import math
from ipaddress import ip_address, ip_network

import pytest

from spillway.model.assignment import (
    MAX_MOVES,
    NO_GROUP,
    Assignment,
    Coverage,
    Piece,
    SensorCoverage,
)

PEER = ip_address("198.51.100.20")
LOW, HIGH = [ip_address("192.0.2.10"), PEER], [PEER, ip_address("192.0.2.200")]
BOTH_LOCAL = [LOW[0], HIGH[1]]


def coverage(low="a", high="b", default="a"):
    pieces = Piece(ip_network("192.0.2.0/25"), low), Piece(ip_network("192.0.2.128/25"), high)
    return Coverage(Assignment(pieces), default)


@pytest.fixture
def history():
    made = SensorCoverage()
    made.begin(coverage(), -math.inf)
    return made


def test_a_move_breaks_the_coverage_of_what_moved_until_just_after_it_is_confirmed(history):
    history.move(coverage(low="b"))
    assert not history.is_unbroken(LOW, 1e9)
    history.confirm(100)
    assert [history.is_unbroken(LOW, since) for since in (50, 100.5, 102)] == [False, False, True]
    assert history.is_unbroken(HIGH, 0)
    assert history.is_unbroken(BOTH_LOCAL, 0)


def test_moving_back_does_not_repair_the_coverage(history):
    for now, low in ((100, "b"), (200, "a")):
        history.move(coverage(low))
        history.confirm(now)
    assert [history.is_unbroken(LOW, since) for since in (50, 150, 250)] == [False, False, True]


def test_traffic_between_local_hosts_is_seen_by_the_default_group(history):
    history.move(coverage(default="b"))
    assert (history.is_unbroken(BOTH_LOCAL, 0), history.is_unbroken(LOW, 0)) == (False, True)


def test_a_piece_with_no_group_is_not_covered(history):
    history.begin(coverage(low=NO_GROUP), 0)
    assert not history.is_unbroken(LOW, 100)


def test_an_interruption_breaks_the_coverage_though_nothing_moves(history):
    history.interrupt({"a"})
    history.confirm(100)
    assert [history.is_unbroken(each, 50) for each in (LOW, BOTH_LOCAL, HIGH)] == [
        False,
        False,
        True,
    ]
    assert history.is_unbroken(LOW, 102)


@pytest.mark.parametrize("confirmed_each", [True, False])
def test_what_is_no_longer_remembered_counts_as_broken(history, confirmed_each):
    for now in range(100, 110 + MAX_MOVES):
        history.move(coverage(low="ab"[now % 2]))
        if confirmed_each:
            history.confirm(now)
    history.confirm(1000)
    assert (history.is_unbroken(HIGH, 50), history.is_unbroken(HIGH, 1002)) == (False, True)
