"""The SQLite store: what it keeps, how it batches, and what it does when it fails."""

import asyncio
import sqlite3
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from spillway.api.messages import Refusal
from spillway.api.queries import AuditQuery, HistoryQuery
from spillway.interfaces.store import ClusterRecord, SensorRecord, StoreError
from spillway.model.assignment import Coverage, even_split
from spillway.model.hold import Hold
from spillway.model.reasons import EndCode, Ending
from spillway.model.shunt import ByteCounters, Key, Shunt, ShuntRecord
from spillway.storage import database, writer
from spillway.storage.database import Database
from spillway.storage.sqlite import open_copy, open_store
from spillway.util.clock import Uptime
from support import sites

REVOKED = Ending(EndCode.REVOKED, "revoked by admin: a test", "admin", "a test")
HOLD = Hold("h", "all", "incident", "admin", 1000.0, 4e9, ("campus",))
CLUSTER = ClusterRecord(name="campus", slots={}, members={0: "fw1"}, drained=["fw2"], resized=None)


def active(name="a", **changes):
    key = Key("zeek", name)
    path = "/data/'; DROP TABLE shunts; --\x1b"
    request = sites.bypass(sites.flow(None), watched=True, path=path)
    shunt = Shunt(key, request, "campus", "a", 1000.0, 60.0, 30.0, installed_at=1000.002)
    counters = ByteCounters(7, 2**40, False, {0x5350FFFFFFFFFFFF: 9})
    return ShuntRecord(key, replace(shunt, **changes), counters)


def ended(name="a", at=1010.0, **changes):
    return replace(active(name, **changes), ended_at=at, ending=REVOKED)


def unrequested(name="a"):
    return ShuntRecord(Key("zeek", name), None, ByteCounters(), 1010.0, REVOKED)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "spillway.db"


@pytest.fixture
async def store(path):
    async with open_store(path) as opened:
        yield opened


@contextmanager
def failing(path):
    """Make every write fail, by holding the database's write lock."""
    with closing(sqlite3.connect(path)) as rival:
        rival.execute("BEGIN IMMEDIATE")
        yield


def install(store, record):
    return store.grant(record, "installed", "")


async def events(store):
    page = await store.audit_trail(AuditQuery(), None, "admin")
    return [(row.actor, row.event, row.id) for row in reversed(page.events)]


async def test_everything_comes_back_as_it_went_in_even_if_it_was_not_awaited(path):
    coverage = Coverage(even_split(sites.config().domains["campus"]), "a")
    sensors = SensorRecord("campus", coverage, 1000.0, ["b"], ["zeek-1"])
    first = active(downgraded=True, requested_uptime=Uptime("boot", 12.5))
    last = replace(ended("b"), counters=ByteCounters(8, 9), warning="may stall")
    observed = ended("c", observed=True)
    async with open_store(path) as store:
        install(store, first)
        store.begin_ends([ended("b"), unrequested("d")])
        store.finish_ends([last])
        store.grant(observed, "observed", "")
        store.save_domain(sensors)
        store.change_domain(CLUSTER, "admin", "drained", "firewall fw2")
        store.save_hold(HOLD)
    async with open_store(path) as store:
        assert await store.active_shunts() == [first]
        found = [await store.find_ended(Key("zeek", name)) for name in "abcde"]
        assert found == [None, last, observed, unrequested("d"), None]
        assert await store.find_ended(Key("other", "b")) is None
        assert await store.domain("campus") == (sensors, CLUSTER)
        assert await store.domain("annex") == (None, None)
        assert await store.holds() == [HOLD]
        assert await events(store) == [
            ("zeek", "installed", "a"),
            ("admin", "ended", "b"),
            ("zeek", "observed", "c"),
            ("admin", "drained", None),
            ("admin", "held", None),
        ]


async def test_a_read_sees_a_queued_write_with_the_counts_that_it_had_then(store):
    record = ended()
    store.begin_ends([record])
    record.counters.bytes_out += 1
    record.counters.readings.clear()
    assert await store.find_ended(record.key) == ended()
    store.save_hold(HOLD)
    assert not store.has_stored(HOLD)
    assert await store.sync()
    assert store.has_stored(HOLD)


async def test_writes_of_one_pass_share_a_transaction(store, monkeypatch):
    sizes, write = [], Database.write

    def counted(db, changes):
        sizes.append(len(changes))
        write(db, changes)

    monkeypatch.setattr(Database, "write", counted)
    await asyncio.gather(*(install(store, active(str(n))) for n in range(120)))
    assert sizes == [120]
    assert len(await store.active_shunts()) == 120


async def test_a_grant_that_is_at_fault_fails_alone(store):
    await store.begin_ends([ended("used")])
    too_big = replace(active("big"), counters=ByteCounters(2**70))
    grants = [install(store, each) for each in (active("a"), active("used"), too_big, active("b"))]
    a, used, big, b = await asyncio.gather(*grants, return_exceptions=True)
    assert (a, b, big.code) == (None, None, "unavailable")
    assert "another shunt zeek/used" in used.reason
    assert [record.key.id for record in await store.active_shunts()] == ["a", "b"]
    assert [row[2] for row in await events(store)] == ["used", "a", "b"]


async def test_a_write_goes_ahead_when_its_caller_is_cancelled(store):
    install(store, active("a")).cancel()
    await install(store, active("b"))
    assert len(await store.active_shunts()) == 2


async def test_a_checkpoint_that_is_queued_behind_a_renewal_does_not_undo_it(store):
    install(store, active())
    store.grant(active(lifetime=5.0), "renewed", "")
    store.checkpoint([active(sensor_group="b")])
    assert await store.active_shunts() == [active(lifetime=5.0, sensor_group="b")]


async def test_two_controllers_cannot_share_a_store(store):
    with pytest.raises(StoreError, match="another controller"):
        async with open_store(store.path):
            pass


async def test_an_ended_row_takes_its_last_bytes_and_nothing_else(store):
    await store.begin_ends([ended()])
    for intruder in (
        active(),
        active(requested_at=1020.0),
        replace(ended(requested_at=1020.0), counters=ByteCounters()),
        replace(ended(at=1030.0), counters=ByteCounters()),
        unrequested(),
    ):
        await store.checkpoint([intruder])
        assert await store.find_ended(ended().key) == ended()


async def test_an_active_row_is_not_taken_over_by_another_shunt_with_its_id(store):
    await store.checkpoint([active(), active(requested_at=1020.0), unrequested()])
    assert await store.active_shunts() == [active()]


@pytest.mark.parametrize("step", [1, 0, -1], ids=["clock runs", "one batch", "clock goes back"])
async def test_pruning_keeps_exactly_the_last_to_end(path, monkeypatch, step):
    monkeypatch.setattr(database, "MAX_ENDED", 2)
    monkeypatch.setattr(database, "MAX_AUDIT_ROWS", 3)
    monkeypatch.setattr(database, "DELETED_AT_ONCE", 2)
    async with open_store(path) as store:
        store.checkpoint([active("active"), active("6")])
        store.begin_ends([ended(str(n), 2000.0 + n * step) for n in range(7)])
    async with open_store(path) as store:
        await store.prune(retention=1e10)
        assert [n for n in "0123456" if await store.find_ended(Key("zeek", n))] == ["5", "6"]
        assert await store.active_shunts() == [active("active")]
        assert [row[2] for row in await events(store)] == ["4", "5", "6"]


async def test_pruning_deletes_the_ends_that_are_older_than_the_retention(store):
    store.checkpoint([active(), ended("old"), unrequested("early"), ended("new", time.time())])
    await store.prune(retention=3600)
    names = "old", "early", "new"
    assert [name for name in names if await store.find_ended(Key("zeek", name))] == ["new"]
    assert await store.active_shunts() == [active()]


async def test_while_the_store_fails_grants_are_refused_and_the_rest_is_kept(store):
    await install(store, active())
    with failing(store.path):
        with pytest.raises(Refusal, match="store failed: database is locked"):
            await install(store, active("b"))
        store.save_hold(HOLD)
        store.save_domain(CLUSTER)
        results = await asyncio.gather(store.begin_ends([ended()]), store.finish_ends([ended()]))
        assert results == [False, False]
        assert store.problem == "database is locked; 3 changes are waiting for it"
        assert not store.has_stored(HOLD)
        assert not await store.sync()
        assert await store.find_ended(ended().key) == ended()
        assert await store.active_shunts() == []
        assert (await store.holds(), await store.domain("campus")) == ([HOLD], (None, CLUSTER))
        assert await store.history(HistoryQuery(state="ended"), None) == ([ended()], None)
        assert await store.history(HistoryQuery(state="live"), None) == ([], None)
    await store.probe()
    assert (store.problem, store.has_stored(HOLD)) == (None, True)
    assert await store.active_shunts() == []
    assert [row[1] for row in await events(store)] == ["installed", "held", "ended"]


async def test_unsaved_ends_and_holds_survive_a_crash(store):
    released = replace(HOLD, id="released")
    await install(store, active())
    with failing(store.path):
        store.save_hold(released)
        store.save_hold(HOLD)
        await store.begin_ends([ended()])
    await store.release_hold(released, "admin")
    assert store.unsaved == 2
    # A copy of the files is what a crash would leave.
    async with open_copy(store.path) as copy:
        assert await copy.find_ended(ended().key) == ended()
        assert (await copy.holds(), copy.unsaved) == ([HOLD], 0)
        assert (await events(copy))[-1] == ("admin", "ended", "a")


async def test_a_copy_of_no_store_is_empty_and_creates_nothing(path):
    async with open_copy(path) as copy:
        assert await copy.active_shunts() == []
    assert list(path.parent.iterdir()) == []


async def test_while_the_disk_hangs_the_loop_runs_and_the_queue_is_bounded(store, monkeypatch):
    disk, write = threading.Event(), Database.write
    monkeypatch.setattr(writer, "MAX_QUEUED", 2)
    monkeypatch.setattr(Database, "write", lambda *args: (disk.wait(20), write(*args)))
    waiting = [install(store, active(name)) for name in "ab"]
    with pytest.raises(Refusal, match="2 writes are waiting"):
        await install(store, active("c"))
    assert not await store.begin_ends([unrequested("d")])
    waiting.append(store.begin_ends([ended("a")]))
    assert await store.find_ended(Key("zeek", "new")) is None
    disk.set()
    assert await asyncio.gather(*waiting) == [None, None, True]


async def test_the_wal_is_reused_under_writes_that_never_pause(path, monkeypatch):
    monkeypatch.setattr(database, "WAL_PAGES", 50)
    async with open_store(path) as store:
        for number in range(100):
            await install(store, active(str(number)))
        assert path.with_name(f"{path.name}-wal").stat().st_size < 75 * 4096
