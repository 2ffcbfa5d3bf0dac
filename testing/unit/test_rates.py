"""From a switch's counters to rates, none of them false."""

import random

import pytest

from spillway.backends.openflow.counters import Rates
from spillway.backends.openflow.default_paths import default_entries, outside_entries, piece_entries
from spillway.backends.openflow.domain_rates import SensorRates
from spillway.backends.openflow.entries import Row
from spillway.backends.openflow.table import Table
from spillway.backends.openflow.table_diff import TableDiff
from spillway.backends.openflow.v1_0 import OpenFlow10
from spillway.model.topology import SwitchConfig
from support import sites
from support.model import first_coverage


@pytest.mark.parametrize("seed", range(20))
def test_resets_wraps_and_late_or_lost_replies_give_the_true_rate_or_none(seed):
    chance, rates, found = random.Random(seed), Rates(), []
    age, delayed = 0.0, []
    for _ in range(500):
        age += chance.uniform(0.1, 2)
        if chance.random() < 0.03:
            # The entry is added again, and the switch credits some earlier packets to it.
            age = chance.uniform(0, 0.5)
        reading = age, round(1e8 * max(age, 0.9)) % 2**32
        fate = chance.choice(["arrives"] * 8 + ["lost", "late"])
        if fate == "late":
            delayed.append(reading)
        elif fate == "arrives":
            for each in [reading, *delayed]:
                rates.observe(1, *each)
            delayed.clear()
        found.append(rates.take([1], 2.0))
    found = [rate for rate in found if rate is not None]
    assert len(found) > 50
    assert found == pytest.approx([8e8] * len(found))


def test_a_rate_waits_for_all_of_its_entries_and_loses_nothing_meanwhile():
    rates = Rates()
    for cookie, age, count in [(1, 2, 0), (2, 2, 0), (1, 12, 1000)]:
        rates.observe(cookie, age, count)
    assert rates.take([1, 2], 4) is None
    rates.observe(2, 7, 1000)
    assert rates.take([1, 2], 4) == 800 + 1600
    assert rates.take([1, 2], 4) is None


class Counted:
    """Simulate a domain's table, with so many bytes a second on some entries."""

    def __init__(self, can_hold=None):
        self.domain = sites.config().domains["campus"]
        self.coverage = first_coverage(self.domain)
        self.table = Table(SwitchConfig(dpid=1))
        self.table.can_hold = can_hold
        self.table.put_defaults(default_entries(self.domain, self.coverage))
        self.meters = SensorRates(self.domain, self.table, self.coverage.assignment)
        self.piece = [
            e.cookie for e in piece_entries(self.domain, self.coverage.assignment.pieces[0])
        ]
        self.outside = outside_entries(self.domain, "a")[0].cookie

    def read(self, age, speeds, survey=None):
        entries = [self.table.wanted(cookie).entry for cookie in self.table.cookies()]
        rows = (
            Row(e.cookie, e.outputs, None, age * speeds.get(e.cookie, 0), e.priority, age)
            for e in entries
        )
        (survey or TableDiff(self.table)).take(rows, 0.0)

    def piece_rates(self):
        return self.meters.piece_rates(self.coverage.assignment)


def test_two_switches_with_the_same_entries_do_not_mix_their_counters():
    one, other = Counted(), Counted()
    for age in (2, 12):
        one.read(age, dict.fromkeys(one.piece, 100))
        other.read(age + 500, {other.piece[0]: 7})
    assert (one.piece_rates()[0], sum(other.piece_rates())) == (3 * 800, 56)
    assert one.piece_rates() == []


def test_a_reply_that_was_asked_for_before_a_change_says_nothing_of_it():
    site = Counted()
    late = TableDiff(site.table)
    late.changed.update(site.piece)
    site.read(2, {})
    site.read(12, dict.fromkeys(site.piece, 10**9), late)
    assert site.piece_rates()[:2] == [None, 0.0]


def test_copies_of_no_piece_go_on_counting_while_their_entry_is_renewed():
    site = Counted()
    for age in (2, 12):
        site.read(age, {site.outside: 100, site.piece[0]: 999})
    assert site.meters.fixed_rates("ab") == {"a": 800, "b": 0}
    site.table.rates.forget([site.outside])
    assert site.meters.fixed_rates("ab") == {"a": 800, "b": 0}
    site.table.drop_defaults([site.outside])
    assert site.meters.fixed_rates("ab") == {"a": 0, "b": 0}


def test_ipv6_pieces_do_not_hold_up_a_switch_that_cannot_count_them():
    site = Counted(OpenFlow10().can_hold)
    assert site.piece_rates() == []
    for age in (2, 12):
        site.read(age, {})
    assert site.piece_rates() == [0.0] * len(site.coverage.assignment.pieces)
