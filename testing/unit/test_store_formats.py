"""A store of each older format opens whole."""

import sqlite3
from contextlib import closing
from dataclasses import replace
from hashlib import sha256

import pytest

from spillway.interfaces.store import Audit, ClusterRecord, SensorRecord
from spillway.model.hold import Hold
from spillway.model.shunt import ByteCounters, Key, Shunt, ShuntRecord
from spillway.storage import quotas
from spillway.storage.database import APPLICATION_ID, MIGRATIONS, Store
from spillway.util.clock import Uptime
from support import sites
from support.model import first_coverage

# The format that first kept each of these.
DOMAINS, WARNINGS, CLUSTERS, HOLDS, UPTIMES = 2, 3, 4, 5, 6

DOMAIN = SensorRecord("campus", first_coverage(sites.config().domains["campus"]), 9.0, ["b"], [])
CLUSTER = ClusterRecord(name="campus", slots={}, members={0: "fw1"}, drained=["fw2"], resized=None)
HOLD = Hold("h", "all", "incident", "admin", 1000.0, 2000.0, ("campus",))


def records(version):
    """A live block and an ended bypass, with all that this format has room for."""
    uptime = Uptime("boot", 12.5) if version >= UPTIMES else None
    block = Shunt(Key("zeek", "a"), sites.block(), "campus", None, 1000.0, None, None, 1000.5)
    bypass = Shunt(Key("zeek", "b"), sites.bypass(), "campus", "a", 1001.0, 60.0, 30.0, 1001.5)
    block = replace(block, requested_uptime=uptime)
    bypass = replace(bypass, downgraded=version >= DOMAINS, observed=version >= HOLDS)
    warning = "may stall" if version >= WARNINGS else ""
    return [
        ShuntRecord(block.key, block, ByteCounters(1, 2, True, {7: 3})),
        ShuntRecord(bypass.key, bypass, ByteCounters(4, 5, False), 1010.0, "idle", warning),
    ]


def write_old(path, version):
    """The tables of that format, filled from a store of today's."""
    today = path.with_name("today.db")
    with closing(Store(today)) as store:
        store.save((r, Audit(1.0, "zeek", "installed", "")) for r in records(len(MIGRATIONS)))
        store.save_domain(DOMAIN, None)
        store.save_domain(CLUSTER, None)
        store.save_hold(HOLD.id, HOLD, [])
    with closing(sqlite3.connect(path)) as db:
        db.executescript("".join(MIGRATIONS[:version]))
        db.executescript(f"PRAGMA application_id={APPLICATION_ID}; PRAGMA user_version={version}")
        db.execute("ATTACH ? AS today", (str(today),))
        for (table,) in db.execute("SELECT name FROM sqlite_master WHERE type='table'").fetchall():
            names = ", ".join(row[1] for row in db.execute(f"PRAGMA main.table_info({table})"))
            db.execute(f"DELETE FROM main.{table}")
            db.execute(f"INSERT INTO main.{table} SELECT {names} FROM today.{table}")
        db.commit()


@pytest.mark.parametrize("version", range(1, len(MIGRATIONS) + 1))
def test_it_keeps_what_it_had_and_takes_what_is_new(tmp_path, version):
    write_old(path := tmp_path / "old.db", version)
    newest = records(len(MIGRATIONS))
    with closing(Store(path)) as store:
        assert [store.find(record.key) for record in newest] == records(version)
        assert store.live() == records(version)[:1]
        assert store.find_domain("campus") == (DOMAIN if version >= DOMAINS else None)
        assert store.find_cluster("campus") == (CLUSTER if version >= CLUSTERS else None)
        assert store.holds() == [HOLD] * (version >= HOLDS)
        key = Key("zeek", "c")
        newest[1] = replace(newest[1], key=key, shunt=replace(newest[1].shunt, key=key))
        store.save((record, None) for record in newest)
    with closing(Store(path)) as store, closing(sqlite3.connect(path)) as db:
        assert [store.find(record.key) for record in newest] == newest
        assert db.execute("SELECT count(*) FROM audit").fetchone() == (2,)


def test_a_store_that_the_release_of_format_6_wrote_opens_whole(tmp_path, monkeypatch):
    def rows(table, columns="*"):
        return db.execute(f"SELECT {columns} FROM {table} ORDER BY rowid").fetchall()

    path = tmp_path / "old.db"
    with closing(sqlite3.connect(path)) as db:
        db.executescript((sites.REPOSITORY / "testing/unit/store-format-6.sql").read_text())
        columns = {
            table: ", ".join(row[1] for row in db.execute(f"PRAGMA table_info({table})"))
            for table in ("shunts", "audit", "holds", "domains")
        }
        before = {table: rows(table) for table in columns}
    with closing(Store(path)) as store, closing(sqlite3.connect(path)) as db:
        list(store.prune())
        assert {table: rows(table, names) for table, names in columns.items()} == before
        assert [record.key.id for record in store.live()] == ["stop", "wide"]
        assert [domains for (domains,) in rows("audit", "domains")] == [
            *("campus", "campus", "campus", "annex", None, "annex"),
            *("campus", "campus", "campus", None, "*", "annex"),
        ]
        monkeypatch.setattr(quotas, "MAX_ENDED", 2)
        store.save([(records(len(MIGRATIONS))[0], None)])
        store.save([(replace(store.find(Key("zeek", "a")), ended_at=1010.0), None)])
        list(store.prune())
        kept = {name for (name,) in rows("shunts", "id")}
        assert kept == {"annex", "a", "early", "observed", "stop", "wide"}


def test_no_released_step_has_been_edited():
    """The old stores above are made by these steps, so an edit would go unnoticed there."""
    words = "".join(MIGRATIONS[:UPTIMES]).split()
    assert sha256(" ".join(words).encode()).hexdigest()[:16] == "a541d6e6b7985b5f"
