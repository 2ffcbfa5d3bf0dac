"""Claims on entries, byte counts, timeouts and reconciliation, with no switch and no clock."""

import pytest

from spillway.api.messages import Refusal
from spillway.backends.openflow.entries import Row
from spillway.backends.openflow.table import Claim, Table
from spillway.backends.openflow.table_diff import MAX_TIMEOUT, TableDiff, hard_timeout
from spillway.model.shunt import ByteCounters, Key
from spillway.model.topology import SwitchConfig
from support import sites
from support.model import table_of

CONFIG = sites.config()
DEFAULTS = table_of(CONFIG)
DAY = 86400


def make_table(**switch):
    table = Table(SwitchConfig(dpid=1, **switch))
    table.put_defaults(DEFAULTS)
    return table


def claim(name, request, deadline=100.0):
    entries = table_of(CONFIG, [request])[len(DEFAULTS) :]
    return Claim(
        Key(*name.split("/")), {e.cookie: e for e in entries}, deadline, ByteCounters(active_at=0.0)
    )


def admit(table, new, share=1.0):
    table.check_room(new, share)
    table.add(new)
    return new


def rows_of(table, now=0.0, counts=None):
    """Return what a switch would report if it was given the whole table at `now`."""
    return [
        Row(
            c,
            table.wanted(c).entry.outputs,
            hard_timeout(table.wanted(c), now) or None,
            (counts or {}).get(c, 0),
            table.wanted(c).entry.priority,
        )
        for c in table.cookies()
    ]


def repairs(table, rows, now=0.0):
    survey = TableDiff(table)
    survey.take(rows, now)
    return to_send(survey, now)


def to_send(survey, now):
    paths, found = survey.finish(now), list(survey.repairs(now))
    shunts = [cookie for kind in zip(*found, strict=True) for some in kind for cookie in some]
    return [*paths, *shunts, *survey.deletions()]


def test_an_entry_lasts_as_long_as_its_last_claim():
    table = make_table()
    short = admit(table, claim("zeek/a", sites.bypass(), 50.0))
    reversed_flow = sites.flow(50000, 40000, "198.51.100.20", "192.0.2.10")
    long = admit(table, claim("other/a", sites.bypass(reversed_flow), 90.0))
    assert len(table) == len(DEFAULTS) + 4
    assert {table.wanted(c).deadline for c in short.entries} == {90.0}
    table.release(long)
    assert {table.wanted(c).deadline for c in short.entries} == {50.0}
    table.release(short)
    assert len(table) == len(DEFAULTS)


def test_a_permanent_claim_outlasts_any_other():
    table = make_table()
    admit(table, claim("admin/a", sites.block(), None))
    brief = admit(table, claim("other/a", sites.block(), 5.0))
    assert {hard_timeout(table.wanted(c), 0.0) for c in brief.entries} == {0}


def test_a_full_table_refuses_a_bypass_and_keeps_room_for_blocks():
    table = make_table(max_entries=len(DEFAULTS) + 16, block_reserve=8 / (len(DEFAULTS) + 16))
    for port in (1, 2):
        admit(table, claim(f"zeek/{port}", sites.bypass(sites.flow(port))))
    with pytest.raises(Refusal, match=r"table is full.*8 of them kept for blocks"):
        admit(table, claim("zeek/3", sites.bypass(sites.flow(3))))
    admit(table, claim("other/same-entries", sites.bypass(sites.flow(1))))
    admit(table, claim("admin/b", sites.block()))
    with pytest.raises(Refusal, match="table is full"):
        admit(table, claim("admin/c", sites.block("198.51.100.67")))


def test_other_programs_entries_take_room_too():
    table = make_table(max_entries=len(DEFAULTS) + 4, block_reserve=0.0)
    assert repairs(table, [*rows_of(table), Row(7, (), None, 0)]) == []
    with pytest.raises(Refusal, match="table is full"):
        admit(table, claim("zeek/a", sites.bypass()))


def test_foreign_entries_that_can_take_our_packets_are_counted():
    table = make_table()
    repairs(table, [*rows_of(table), Row(7, (), None, 0, 999), Row(8, (), None, 0, 1000)])
    assert (table.foreign_entries, table.rival_entries) == (2, 1)


def test_a_client_keeps_to_its_share():
    table = make_table(max_entries=1000, block_reserve=0.01)
    first = admit(table, claim("zeek/a", sites.bypass()), share=0.005)
    with pytest.raises(Refusal, match="share, 5 entries"):
        admit(table, claim("zeek/b", sites.bypass(sites.flow(2))), share=0.005)
    admit(table, claim("other/b", sites.bypass(sites.flow(2))), share=0.005)
    table.release(first)
    admit(table, claim("zeek/b", sites.bypass(sites.flow(3))), share=0.005)
    admit(table, claim("zeek/block", sites.block()), share=0.005)


@pytest.mark.parametrize(
    ("request_", "left", "timeout"),
    [
        (sites.bypass(), 0.2, 1),
        (sites.bypass(), -3, 1),
        (sites.bypass(), 59.9, 60),
        (sites.bypass(), 30 * DAY, MAX_TIMEOUT),
        (sites.block(), 3600, 3600),
        (sites.block(), 30 * DAY, 0),
    ],
)
def test_the_switchs_timeout(request_, left, timeout):
    table = make_table()
    shunt = admit(table, claim("zeek/a", request_, 1000.0 + left))
    assert {hard_timeout(table.wanted(c), 1000.0) for c in shunt.entries} == {timeout}


@pytest.mark.parametrize("request_", [sites.bypass(), sites.block()])
def test_a_lifetime_of_days_holds_throughout_and_ends_on_time(request_):
    table, deadline = make_table(), 3 * DAY + 17
    shunt = admit(table, claim("zeek/a", request_, deadline))
    expires, additions = {}, 0
    for now in range(0, deadline, 600):
        assert all(at is None or at > now for at in expires.values())
        held = ((table.wanted(cookie).entry, at) for cookie, at in expires.items())
        rows = [Row(e.cookie, e.outputs, at and at - now, 0, e.priority) for e, at in held]
        for cookie in repairs(table, rows, now):
            timeout = hard_timeout(table.wanted(cookie), now)
            expires[cookie] = now + timeout if timeout else None
            additions += cookie in shunt.entries
    assert {expires[cookie] for cookie in shunt.entries} == {deadline}
    assert additions <= 10 * len(shunt.entries)


def test_reconciling_adds_paths_then_blocks_deletes_last_and_spares_other_programs():
    table = make_table()
    passing = admit(table, claim("zeek/a", sites.bypass()))
    blocking = admit(table, claim("admin/b", sites.block()))
    stale = claim("zeek/gone", sites.bypass(sites.flow(9)))
    rows = [Row(cookie, (3,), 50, 0, 4006) for cookie in (*stale.entries, 0, 0x1234)]
    order = repairs(table, rows)
    groups = [[e.cookie for e in DEFAULTS], blocking.entries, passing.entries, stale.entries]
    for group in groups:
        assert set(order[: len(group)]) == set(group)
        order = order[len(group) :]
    assert order == []


@pytest.mark.parametrize(
    "damage", [{"outputs": (9,)}, {"outputs": None}, {"time_left": None}, {"time_left": 500}]
)
def test_an_entry_that_was_altered_is_put_right(damage):
    table = make_table()
    admit(table, claim("zeek/a", sites.bypass()))
    *sound, last = rows_of(table)
    assert repairs(table, [*sound, last]) == []
    assert repairs(table, [*sound, last._replace(**damage)]) == [last.cookie]


@pytest.mark.parametrize("request_", [sites.bypass(), sites.block()])
def test_an_entry_that_the_switch_has_timed_out_is_not_added_back(request_):
    table = make_table()
    rows = rows_of(table)
    shunt = admit(table, claim("zeek/a", request_, 100.0))
    assert set(repairs(table, rows, 99.9)) == shunt.entries.keys()
    assert repairs(table, rows, 100.0) == []


def test_what_changes_during_a_reading_is_left_alone():
    table = make_table()
    old = admit(table, claim("zeek/old", sites.bypass()))
    survey, rows = TableDiff(table), rows_of(table)
    table.release(old)
    new = admit(table, claim("zeek/new", sites.bypass(sites.flow(2))))
    survey.changed |= {*old.entries, *new.entries}
    survey.take(rows, 0.0)
    assert to_send(survey, 0.0) == []
    assert new.counters.complete


def test_bytes_are_counted_by_direction_from_the_claim_on_and_across_a_reset():
    table = make_table()
    first = admit(table, claim("zeek/a", sites.bypass()))
    out_data, out_close, in_data, _ = first.entries
    repairs(table, rows_of(table, 1.0, {out_data: 1000, out_close: 60, in_data: 70}), 1.0)
    second = admit(table, claim("other/a", sites.bypass()))
    repairs(table, rows_of(table, 2.0, {out_data: 1500, out_close: 60, in_data: 70}), 2.0)
    repairs(table, rows_of(table, 3.0, {out_data: 1500, out_close: 60, in_data: 70}), 3.0)
    assert (first.counters.bytes_out, first.counters.bytes_in, first.counters.active_at) == (
        1560,
        70,
        2.0,
    )
    assert (second.counters.bytes_out, second.counters.bytes_in) == (500, 0)
    assert first.counters.complete

    repairs(table, [], 4.0)
    repairs(table, rows_of(table, 5.0, {out_data: 2000}), 5.0)
    assert (first.counters.bytes_out, first.counters.complete) == (3560, False)
