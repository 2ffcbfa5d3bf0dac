"""The checks of `spillway bench faults`, on tables written as Open vSwitch prints them."""

import math
import re

import pytest

from spillway.api.messages import Action
from spillway_lab.bench.faults import checks
from spillway_lab.bench.faults.borders import Bridge, TwoSwitches
from spillway_lab.bench.faults.checks import Evidence, Exemptions, Harm, Probe
from spillway_lab.bench.faults.expectations import Confirmation, Expectation, download_flow
from spillway_lab.bench.faults.kinds import KINDS
from spillway_lab.bench.faults.schedule import MOST_AT_ONCE, faults_of, plan
from spillway_lab.bench.faults.table import Reading, parse
from spillway_lab.requirements import LabError

BLOCK = Expectation(1, Action.BLOCK).granted(math.inf, 0, 0)
BYPASS = Expectation(2, Action.BYPASS).granted(100, 0, 0.1)
COVERED = Expectation(1, Action.BYPASS).granted(100, 0, 0.1)
NONE = Exemptions()
BRIDGE, FLAGS = Bridge(), ["tcp_flags"]


def lines(rules, priority, age=10, timeout=None):
    ends = f" hard_timeout={timeout}," if timeout else ""
    head = f" cookie=0x5350, duration={age}s, table=0, n_packets=0, n_bytes=0,{ends}"
    return [f"{head} priority={priority},{rule}" for rule in sorted(rules)]


def block(**options):
    return lines(BLOCK.rules(BRIDGE), **{"priority": 7032} | options)


def bypass(**options):
    return lines(BYPASS.rules(BRIDGE, FLAGS), **{"priority": 4006, "timeout": 100} | options)


def guard():
    """Return entries that outrank the bypass, and send both directions to the firewall."""
    rules = BYPASS.rules(BRIDGE)
    return lines({r.replace(":3", ":4").replace(":1", ":5") for r in rules}, 4056)


def ledger(*expectations):
    return {expected.id: expected for expected in (BLOCK, BYPASS, *expectations)}


def evidence(table, *expectations, at=10):
    books = ledger(*expectations)
    return Evidence(BRIDGE, Reading(at, at + 0.1, parse("\n".join(table))), books, books)


def verdict(table, *expectations, at=10):
    seen = evidence(table, *expectations, at=at)
    functions = checks.lost_blocks, checks.overdue_bypasses, checks.false_ends, checks.wrong_shunts
    return {(finding.harm.name, finding.subject) for check in functions for finding in check(seen)}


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
        bypass() + guard(),
        bypass(timeout=None),
        bypass(timeout=110),
        bypass(timeout=50),
        bypass(priority=7500),
    ],
)
def test_a_bypass_that_is_not_as_confirmed_is_a_mismatch(wrong):
    assert verdict(block() + wrong) == {("MISMATCH", "bypass-2")}


def test_a_bypass_is_overdue_only_while_it_takes_packets_around_the_firewall():
    untidy = {("MISMATCH", "bypass-2")}
    overdue = untidy | {("OVERDUE_BYPASS", "bypass-2")}
    assert verdict(block() + bypass(), at=103) == untidy
    assert verdict(block() + bypass(), at=103.2) == overdue
    assert verdict(block() + bypass() + guard(), at=104) == untidy
    assert verdict(block() + bypass() + guard()[:1], at=104) == overdue


def test_a_confirmed_end_is_false_while_the_shunt_is_in_force():
    untidy = {("MISMATCH", "bypass-2")}
    gone = BYPASS.ended().gone(9.9)
    assert verdict(block() + bypass(), gone) == untidy | {("FALSE_CONFIRMATION", "bypass-2")}
    assert verdict(block() + bypass() + guard(), gone) == untidy
    assert verdict(block() + bypass(), BYPASS.ended()) == untidy
    assert verdict(block() + bypass(), BYPASS.ended().gone(10.05)) == untidy
    assert ("FALSE_CONFIRMATION", "block-1") in verdict(block()[:1], BLOCK.ended().gone(9))


@pytest.mark.parametrize(
    ("table", "false"),
    [
        (block() + bypass(), set()),
        (block()[1:] + bypass(), {"block-1"}),
        (block() + bypass()[:2], {"bypass-2"}),
        (block() + bypass() + guard(), {"bypass-2"}),
        (block() + bypass(timeout=50), {"bypass-2"}),
    ],
)
def test_a_confirmed_shunt_must_be_in_force(table, false):
    confirmation = {
        "block-1": Confirmation("block", 0, 0),
        "bypass-2": Confirmation("renewal", 0, 0.1),
    }
    assert {each.subject for each in checks.false_installs(evidence(table), confirmation)} == false


def test_only_a_fault_after_the_question_or_a_deadline_excuses_a_confirmation():
    def can_check(step, at=10, **exemptions):
        key, confirmation = "block-1" if step == "block" else "bypass-2", Confirmation(step, 5, 6)
        return checks.can_check(evidence([], at=at), key, confirmation, Exemptions(**exemptions))

    assert can_check("bypass", removal=4, gaps=math.inf, tampering=math.inf)
    assert can_check("block", early_ends=math.inf)
    assert can_check("hold", removal=math.inf)
    assert not can_check("bypass", removal=5.5)
    assert not can_check("bypass", early_ends=math.inf)
    assert not can_check("bypass", at=100)


@pytest.mark.parametrize(
    ("expected", "sent", "syn", "exemptions", "forbidden", "also"),
    [
        (BYPASS, 10, False, NONE, False, None),
        (BYPASS, 10, True, Exemptions(*[math.inf] * 4), True, None),
        (BYPASS, 104, False, NONE, False, None),
        (BYPASS, 104.2, False, NONE, True, Harm.OVERDUE_BYPASS),
        (BYPASS.ended(), 10, False, NONE, False, None),
        (BYPASS.ended().gone(9.99), 10, False, NONE, True, Harm.FALSE_CONFIRMATION),
        (BYPASS.ended().gone(10.01), 10, False, NONE, False, None),
        (BLOCK, 10, False, Exemptions(gaps=9), True, Harm.LOST_BLOCK),
        (BLOCK, 10, False, Exemptions(gaps=11), False, None),
        (BLOCK.ending(), 10, False, NONE, False, None),
        (COVERED, 10, False, Exemptions(gaps=math.inf), True, None),
        (COVERED, 10, False, Exemptions(tampering=math.inf), False, None),
    ],
)
def test_which_packets_are_forbidden(expected, sent, syn, exemptions, forbidden, also):
    why = checks.why_forbidden(
        Probe(0, expected, syn, sent), ledger(expected), exemptions, sent + 0.1
    )
    assert (why is not None, why and why[1]) == (forbidden, also)


def test_a_refused_shunt_must_leave_nothing_and_an_open_question_may():
    asked = Expectation(2, Action.BYPASS)
    assert verdict(block() + bypass(), asked) == verdict(block(), asked) == set()
    assert verdict(block() + bypass(), asked.refused(101)) == {("MISMATCH", "bypass-2")}


def test_the_default_paths_must_be_what_they_were():
    paths = lines(["in_port=1 actions=output:4", "in_port=3 actions=output:5"], 1000)
    intended = checks.default_paths(evidence(paths + block()))
    assert list(checks.wrong_defaults(evidence(paths + bypass()), intended)) == []
    changed = evidence([paths[0], paths[1].replace("output:5", "output:1")])
    assert [f.detail for f in checks.wrong_defaults(changed, intended)] == ["missing", "not wanted"]


def test_zeeks_shunts_are_judged_by_its_log():
    def wrong(table, *statuses):
        log = [{"shunt_id": "S1", "status": each, "resp_p": 50000} for each in statuses]
        return [f.subject for f in checks.wrong_downloads(evidence(table), log, log)]

    table = lines(BRIDGE.bypass_rules(download_flow(None, 50000), FLAGS), 4004)
    assert wrong(table, "requested", "installed") == wrong([], "requested") == []
    assert wrong(table[1:], "requested", "installed") == ["zeek/S1"]
    assert wrong(table, "requested", "installed", "revoked") == wrong(table) == ["port 50000"]


def test_a_line_that_cannot_be_read_is_not_passed_over():
    with pytest.raises(LabError, match="cannot read this entry"):
        parse("something new")


@pytest.mark.parametrize("count", [2, 9, 60, 500, None])
@pytest.mark.parametrize("seed", range(10))
def test_every_fault_of_a_plan_overlaps_another(count, seed):
    rounds = plan(KINDS, count, seed)
    names = [name for steps in rounds for name in faults_of(steps)]
    assert len(names) == (count or len(names))
    assert set(names) == set(KINDS) or count < 60
    for steps in rounds:
        lasting = {steps[0].kind}
        assert len(faults_of(steps)) > 1
        for name, begins in steps[1:]:
            assert lasting
            assert begins != (name in lasting)
            lasting ^= {name}
            parts = [part for each in lasting for part in KINDS[each].parts.split()]
            assert len(lasting) <= MOST_AT_ONCE
            assert len(parts) == len(set(parts))
        assert not lasting


def test_a_plan_follows_its_seed_and_runs_kinds_that_cannot_overlap_one_by_one():
    assert plan(KINDS, 200, 1) == plan(KINDS, 200, 1) != plan(KINDS, 200, 2)
    assert [faults_of(steps) for steps in plan(["switch"], 3, 1)] == [["switch"]] * 3


MACS = {
    "02:00:00:00:00:01": "firewall/inside",
    "02:00:00:00:00:02": "firewall/outside",
    "02:00:00:00:00:03": "wan-router/east",
    "02:00:00:00:00:04": "firewall/outside-2",
    "02:00:00:00:00:05": "firewall/inside-2",
    "02:00:00:00:00:06": "core/west",
}
ROUTED = Expectation(4, Action.BYPASS).granted(100, 0, 0.1)
OUTWARD = "nw_src=192.0.2.11,nw_dst=198.18.0.4,tp_src=41000,tp_dst=50000"
INWARD = "nw_src=198.18.0.4,nw_dst=192.0.2.11,tp_src=50000,tp_dst=41000"


def routed_tables():
    """Return the rules of a UDP bypass that leaves by one switch and returns by the other."""

    def rule(port, hosts, actions, to=""):
        return f"udp,in_port={port},vlan_tci=0x0000/0x1fff,{to}{hosts} actions={actions}"

    def around(port, hosts, out, *macs):
        to, source, hop = (f"02:00:00:00:00:0{n}" for n in macs)
        actions = f"set_field:{source}->eth_src,set_field:{hop}->eth_dst,dec_ttl,output:{out}"
        return lines([rule(port, hosts, actions, f"dl_dst={to},")], 4006, timeout=100)

    catches = [
        rule(1, OUTWARD, "CONTROLLER:128,output:4,output:6"),
        rule(3, INWARD, "CONTROLLER:128,output:5,output:6"),
    ]
    exits = [rule(5, OUTWARD, "output:3"), rule(4, INWARD, "output:1")]
    beside = lines(catches, 3903, timeout=100) + lines(exits, 1403, timeout=100)
    return {
        "border": "\n".join(beside + around(1, OUTWARD, 3, 1, 2, 3)),
        "border-2": "\n".join(beside + around(3, INWARD, 1, 4, 5, 6)),
    }


@pytest.mark.parametrize(
    ("switch", "old", "new", "right"),
    [
        ("border", "", "", True),
        ("border", r"set_field.*", "CONTROLLER:128,output:4,output:6", True),
        ("border", "03->eth_dst", "06->eth_dst", False),
        ("border-2", "dl_dst=02:00:00:00:00:04", "dl_dst=02:00:00:00:00:02", False),
        ("border-2", "dec_ttl,", "", False),
        ("border-2", r"\n.*set_field.*", "", False),
        ("border-2", r"(?s).+", "", False),
    ],
    ids=["right", "recheck", "next-hop", "firewall", "ttl", "one-way", "one-switch"],
)
def test_a_routed_bypass_must_be_whole_on_both_switches(switch, old, new, right):
    tables, books = routed_tables(), {ROUTED.id: ROUTED}
    tables[switch] = re.sub(old, new, tables[switch])
    entries = [entry for name, text in tables.items() for entry in parse(text, name)]
    seen = Evidence(TwoSwitches(MACS), Reading(10, 10.1, entries), books, books)
    confirmed = {ROUTED.id: Confirmation("bypass", 0, 0.1)}
    found = [*checks.wrong_shunts(seen), *checks.false_installs(seen, confirmed)]
    assert [each.harm for each in found] == [Harm.MISMATCH, Harm.FALSE_CONFIRMATION] * (not right)
