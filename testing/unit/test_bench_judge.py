"""The judge of `spillway bench faults`, on tables written as Open vSwitch prints them."""

import math
from collections import Counter

import pytest

from spillway.api.messages import Action
from spillway_lab.bench.faults import judge
from spillway_lab.bench.faults.campaign import plan
from spillway_lab.bench.faults.kinds import KINDS
from spillway_lab.bench.faults.ledger import Account, download_rules
from spillway_lab.bench.faults.reading import Reading, parse
from spillway_lab.requirements import LabError

BLOCK = Account(1, Action.BLOCK).granted(math.inf, 0, 0)
BYPASS = Account(2, Action.BYPASS).granted(100, 0, 0.1)


def lines(rules, priority, age=10, timeout=None):
    ends = f" hard_timeout={timeout}," if timeout else ""
    head = f" cookie=0x5350, duration={age}s, table=0, n_packets=0, n_bytes=0,{ends}"
    return [f"{head} priority={priority},{rule}" for rule in sorted(rules)]


def block(**options):
    return lines(BLOCK.rules(tcp_flags=True), **{"priority": 7032} | options)


def bypass(**options):
    return lines(BYPASS.rules(tcp_flags=True), **{"priority": 4006, "timeout": 100} | options)


def reading(table, at=10):
    return Reading(at, at + 0.1, parse("\n".join(table)))


def verdict(table, *accounts, at=10):
    ledger = {account.number: account for account in (BLOCK, BYPASS, *accounts)}
    arguments = reading(table, at), judge.Books(ledger, ledger)
    found = (
        *judge.lost_blocks(*arguments),
        *judge.overdue_bypasses(*arguments),
        *judge.wrong_shunts(*arguments, tcp_flags=True),
    )
    return {(finding.harm.name, finding.subject) for finding in found}


def test_a_table_as_confirmed_is_right_and_so_is_one_without_what_has_ended():
    assert verdict(block() + bypass()) == set()
    assert verdict(block(), at=101) == set()


@pytest.mark.parametrize(
    "wrong",
    [[], block()[1:], block(priority=1), [line.replace("drop", "output:3") for line in block()]],
)
def test_a_block_that_is_not_wholly_in_force_is_lost(wrong):
    assert verdict(wrong + bypass()) == {("LOST_BLOCK", "block-1"), ("MISMATCH", "block-1")}


@pytest.mark.parametrize(
    "wrong",
    [
        bypass()[1:],
        bypass() + bypass(priority=4500)[:1],
        bypass(timeout=None),
        bypass(timeout=110),
        bypass(timeout=50),
        bypass(priority=7500),
    ],
)
def test_a_bypass_that_is_not_as_confirmed_is_a_mismatch(wrong):
    assert verdict(block() + wrong) == {("MISMATCH", "bypass-2")}


def test_a_bypass_is_overdue_after_its_deadline_or_a_confirmed_revoke():
    overdue = {("OVERDUE_BYPASS", "bypass-2"), ("MISMATCH", "bypass-2")}
    assert verdict(block() + bypass(), at=101) == set()
    assert verdict(block() + bypass(), at=103) == overdue
    assert verdict(block() + bypass(), BYPASS.ended(5, confirmed=True)) == overdue
    unconfirmed = BYPASS.ended(5, confirmed=False)
    assert verdict(block() + bypass(), unconfirmed) == {("MISMATCH", "bypass-2")}


def test_a_refused_shunt_must_leave_nothing_and_an_open_question_may():
    asked = Account(2, Action.BYPASS)
    assert verdict(block() + bypass(), asked) == verdict(block(), asked) == set()
    assert verdict(block() + bypass(), asked.refused(100, 1)) == {("MISMATCH", "bypass-2")}


def test_the_default_paths_must_be_what_they_were():
    paths = lines(["in_port=1 actions=output:4", "in_port=3 actions=output:5"], 1000)
    intended = judge.default_paths(reading(paths + block()))
    assert list(judge.wrong_defaults(reading(paths + bypass()), intended)) == []
    changed = reading([paths[0], paths[1].replace("output:5", "output:1")])
    assert [f.detail for f in judge.wrong_defaults(changed, intended)] == ["missing", "not wanted"]


def test_zeeks_shunts_are_judged_by_its_log():
    def wrong(table, *statuses):
        log = [{"shunt_id": "S1", "status": each, "resp_p": 50000} for each in statuses]
        return [f.subject for f in judge.wrong_downloads(reading(table), log, log, tcp_flags=True)]

    table = lines(download_rules(None, 50000, tcp_flags=True), 4004)
    assert wrong(table, "requested", "installed") == wrong([], "requested") == []
    assert wrong(table[1:], "requested", "installed") == ["zeek/S1"]
    assert wrong(table, "requested", "installed", "revoked") == wrong(table) == ["port 50000"]


def test_a_line_that_cannot_be_read_is_not_passed_over():
    with pytest.raises(LabError, match="cannot read this entry"):
        parse("something new")


def test_a_plan_follows_its_seed_and_meets_every_kind():
    assert plan(KINDS, 200, 1) == plan(KINDS, 200, 1) != plan(KINDS, 200, 2)
    assert Counter(plan(KINDS, len(KINDS), 3)) == Counter(list(KINDS))
    assert len(plan(KINDS, 2, 1)) == 2
