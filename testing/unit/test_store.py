"""The store, and the journal's conduct when it fails."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from spillway.api.messages import Refusal
from spillway.interfaces.store import Audit, SensorRecord, StoreError
from spillway.model.shunt import ByteCounters, Key, Shunt, ShuntRecord
from spillway.storage import database, quotas, sieve
from spillway.storage.database import Store
from spillway.storage.journal import Journal
from support import sites
from support.model import first_coverage


def record(name="a", **options):
    key = Key("zeek", name)
    request = sites.bypass(
        sites.flow(None), watched=True, path="/data/'; DROP TABLE shunts; --\x1b"
    )
    shunt = Shunt(key, request, "campus", "a", 1000.0, 60.0, 30.0, installed_at=1000.002)
    return ShuntRecord(
        key, shunt, ByteCounters(7, 2**40, False, {0x5350FFFFFFFFFFFF: 9}), **options
    )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "spillway.db"


def test_a_shunt_comes_back_as_it_went_in(path):
    ended = record("b", ended_at=1010.0, end_reason="idle")
    with closing(Store(path)) as store:
        store.save([(record(), None), (ended, None)])
    with closing(Store(path)) as store:
        assert store.live() == [record()]
        assert store.find(ended.key) == ended
        assert store.find(Key("other", "a")) is None


@pytest.mark.parametrize("bits", [8, sieve.BITS])
def test_exactly_the_stored_ids_are_found_however_full_the_sieve(path, monkeypatch, bits):
    monkeypatch.setattr(sieve, "BITS", bits)
    records = [record(f"s{number}") for number in range(300)]
    with closing(Store(path)) as store:
        store.save((each, None) for each in records[:100])
    with closing(Store(path)) as store:
        store.save((each, None) for each in records[100:200])
        assert [store.find(each.key) for each in records] == records[:200] + [None] * 100


def test_a_store_of_format_1_gains_assignments_and_downgraded_shunts(path):
    domain = SensorRecord(
        "campus", first_coverage(sites.config().domains["campus"]), 1000.0, ["b"], ["zeek-1"]
    )
    downgraded = replace(record("c"), shunt=replace(record("c").shunt, downgraded=True))
    with closing(sqlite3.connect(path)) as db:
        db.executescript((sites.REPOSITORY / "testing/unit/store-format-1.sql").read_text())
    with closing(Store(path)) as store:
        assert store.find_domain("campus") is None
        store.save_domain(domain, None)
        store.save([(downgraded, None)])
    with closing(Store(path)) as store:
        assert (store.find_domain("campus"), store.find(downgraded.key)) == (domain, downgraded)


def test_a_store_of_format_1_opens_whole(path):
    with closing(sqlite3.connect(path)) as db:
        db.executescript((sites.REPOSITORY / "testing/unit/store-format-1.sql").read_text())
    with closing(Store(path)) as store:
        assert store.live() == [record()]
        assert store.find(Key("zeek", "b")).end_reason == "idle"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (
            f"PRAGMA application_id = {database.APPLICATION_ID}; PRAGMA user_version = 99",
            "format 99",
        ),
        ("CREATE TABLE theirs (x)", "not a Spillway store"),
        (None, "not a database"),
    ],
)
def test_a_file_that_is_not_our_store_is_refused_and_left_as_it_is(path, script, message):
    if script is None:
        path.write_bytes(b"precious" * 1000)
    else:
        with closing(sqlite3.connect(path)) as db:
            db.executescript(script)
    before = path.read_bytes()
    with pytest.raises(StoreError, match=message):
        Store(path)
    assert path.read_bytes() == before


def test_two_controllers_cannot_share_a_store(path):
    with closing(Store(path)), pytest.raises(StoreError, match="another controller"):
        Store(path)


def test_an_ended_row_takes_its_last_bytes_and_nothing_else(path):
    ended = record(ended_at=1010.0, end_reason="idle")
    other = replace(
        record(), shunt=replace(record().shunt, requested_at=1020.0), meter=ByteCounters()
    )
    with closing(Store(path)) as store:
        store.save([(ended, None)])
        for intruder in (
            record(),
            other,
            replace(other, ended_at=1010.0),
            replace(ended, ended_at=1030.0, end_reason="again", meter=ByteCounters()),
            ShuntRecord(ended.key, None, ByteCounters(), 1010.0, "revoked"),
        ):
            store.save([(intruder, None)])
            assert store.find(ended.key) == ended
        with pytest.raises(StoreError, match="another shunt zeek/a"):
            store.save([(other, Audit(1020.0, "zeek", "installed", ""))])
        finished = replace(ended, meter=ByteCounters(8, 9), warning="may stall")
        store.save([(finished, None)])
        assert store.find(ended.key) == finished


def test_a_live_row_is_not_taken_over_by_another_shunt_with_its_id(path):
    other = replace(record(), shunt=replace(record().shunt, requested_at=1020.0))
    with closing(Store(path)) as store:
        store.save(
            [
                (record(), None),
                (other, None),
                (ShuntRecord(other.key, None, ByteCounters(), 1.0), None),
            ]
        )
        assert store.live() == [record()]


@pytest.mark.parametrize("step", [1, 0, -1], ids=["clock runs", "one batch", "clock goes back"])
def test_pruning_keeps_exactly_the_last_to_end(path, monkeypatch, step):
    monkeypatch.setattr(quotas, "MAX_ENDED", 2)
    monkeypatch.setattr(quotas, "MAX_AUDIT_ROWS", 3)
    monkeypatch.setattr(quotas, "DELETED_AT_ONCE", 2)
    with closing(Store(path)) as store:
        store.save([(record("live"), None), (record("6"), None)])
        ends = [record(str(n), ended_at=2000.0 + n * step) for n in range(7)]
        store.save((each, Audit(0.0, None, "ended", "")) for each in ends)
    with closing(Store(path)) as store, closing(sqlite3.connect(path)) as db:
        list(store.prune())
        kept = [name for name in ("live", *"0123456") if store.find(Key("zeek", name))]
        assert kept == ["live", "5", "6"]
        assert db.execute("SELECT id FROM audit").fetchall() == [("4",), ("5",), ("6",)]


def test_while_the_store_fails_grants_are_refused_and_ends_are_kept_for_later(path):
    with closing(Store(path)) as store, closing(sqlite3.connect(path)) as rival:
        journal = Journal(store)
        journal.grant(record(), "zeek", "installed", "")
        rival.execute("BEGIN IMMEDIATE")
        with pytest.raises(Refusal, match="store failed: database is locked"):
            journal.grant(record("b"), "zeek", "installed", "")
        ended = replace(record(), ended_at=1010.0, end_reason="revoked")
        journal.end(ended, "admin")
        assert journal.ended(ended.key) == ended
        rival.rollback()
        journal.tidy()
        assert store.live() == []
        assert rival.execute("SELECT actor, event FROM audit").fetchall() == [
            ("zeek", "installed"),
            ("admin", "ended"),
        ]
