"""Stores and spare files that earlier versions wrote open whole."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from spillway.model.reasons import EndCode, Ending
from spillway.model.shunt import Key
from spillway.storage import database
from spillway.storage.formats import old_ending
from spillway.storage.sqlite import open_store

HERE = Path(__file__).parent


@pytest.fixture(params=[6, 7])
def version(request):
    return request.param


@pytest.fixture
def path(tmp_path, version):
    path = tmp_path / "old.db"
    with closing(sqlite3.connect(path)) as db:
        db.executescript((HERE / f"store-format-{version}.sql").read_text())
    return path


def rows(path, table, columns="*"):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(f"SELECT {columns} FROM {table} ORDER BY rowid").fetchall()


async def test_every_row_is_kept_and_each_end_gets_its_code(path):
    with closing(sqlite3.connect(path)) as db:
        columns = {
            table: ", ".join(row[1] for row in db.execute(f"PRAGMA table_info({table})"))
            for table in ("shunts", "audit", "holds", "domains")
        }
    before = {table: rows(path, table, names) for table, names in columns.items()}
    async with open_store(path) as store:
        assert [record.key.id for record in await store.active_shunts()] == ["stop", "wide"]
        assert [hold.reason for hold in await store.holds()] == ["wrong directory", "drill"]
        assert (await store.domain("campus")).sensors.drained == ["b"]
        assert (await store.find_ended(Key("zeek", "annex"))).ending == Ending(
            EndCode.REVOKED, "revoked by admin: wrong directory", "admin", "wrong directory"
        )
        assert (await store.find_ended(Key("other", "observed"))).ending.code is EndCode.OBSERVED
    assert {table: rows(path, table, names) for table, names in columns.items()} == before
    assert [domains for (domains,) in rows(path, "audit", "domains")] == [
        *("campus", "campus", "campus", "annex", None, "annex"),
        *("campus", "campus", "campus", None, "*", "annex"),
    ]


async def test_old_rows_count_against_a_quota(path, monkeypatch):
    monkeypatch.setattr(database, "MAX_ENDED", 2)
    async with open_store(path) as store:
        key = Key("zeek", "new")
        await store.begin_ends([replace(await store.find_ended(Key("zeek", "annex")), key=key)])
        await store.prune(retention=1e10)
    kept = {name for (name,) in rows(path, "shunts", "id")}
    assert kept == {"annex", "new", "early", "observed", "stop", "wide"}


async def test_an_old_spare_file_overrules_its_store(path, version):
    shutil.copy(HERE / f"store-format-{version}.spare", f"{path}.spare")
    async with open_store(path) as store:
        assert store.unsaved == 0
        assert [record.key.id for record in await store.active_shunts()] == ["stop"]
        assert [hold.id for hold in await store.holds()] == ["h", "new"]
        assert (await store.find_ended(Key("admin", "wide"))).ending == Ending(
            EndCode.REVOKED, "revoked by admin: too wide", "admin", "too wide"
        )


@pytest.mark.parametrize(
    ("text", "code", "actor", "note"),
    [
        ("revoked by zeek", "revoked", "zeek", ""),
        (
            "revoked by admin: idle for 5m: two\nlines",
            "revoked",
            "admin",
            "idle for 5m: two\nlines",
        ),
        ("held by admin (hold h, of all, for 1h): drill", "held", "admin", ""),
        ("admin revoked zeek/a, which stands as hold revoke-1", "held", None, ""),
        ("reached its deadline while the controller was down", "deadline", None, ""),
        ("idle for 5m", "idle", None, ""),
        ("its client was away for 10 s", "unwatched", None, ""),
        ("its client no longer watches it", "unwatched", None, ""),
        ("its control channel has moved to another sensor, or to none", "sensor_moved", None, ""),
        ("its reporter was lost", "reporter_lost", None, ""),
        ("another stream listens to its reporter", "reporter_lost", None, ""),
        ("the bridge to Zeek was lost", "reporter_lost", None, ""),
        ("the config no longer allows it: no such client", "config", None, ""),
        ("the clock has gone back, so its time left is unknown", "clock", None, ""),
        ("the switch refused it: table full", "switch", None, ""),
        ("something else", "unknown", None, ""),
    ],
)
def test_an_old_reason_gives_its_code(text, code, actor, note):
    assert old_ending(text) == Ending(EndCode(code), text, actor, note)
