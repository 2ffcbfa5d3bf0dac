"""A store that cannot be trusted is refused, and stays byte for byte as it was."""

import asyncio
import random
import shutil
import sqlite3
from contextlib import closing

import pytest
from click.testing import CliRunner

from spillway.cli.main import main
from spillway.interfaces.store import StoreError
from spillway.model.hold import Hold
from spillway.model.reasons import EndCode, Ending
from spillway.model.shunt import ByteCounters, Key, Shunt, ShuntRecord
from spillway.storage.sqlite import open_copy, open_store
from support import sites

PAGE = 4096
HOLD = Hold("h", "all", "incident", "admin", 1000.0, 2000.0, None)


def record(number):
    key = Key("zeek", str(number))
    shunt = Shunt(key, sites.block(), "campus", None, 1000.0 + number, 60.0, None)
    end = (2000.0, Ending(EndCode.IDLE, "idle")) if number else ()
    return ShuntRecord(key, shunt, ByteCounters(), *end)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "spillway.db"

    async def fill():
        async with open_store(path) as store:
            store.checkpoint([record(n) for n in range(300)])
            store.save_hold(HOLD)

    asyncio.run(fill())
    return path


def execute(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def open_and_close(path, opener=open_store):
    async def run():
        async with opener(path):
            pass

    asyncio.run(run())


def assert_refused(path, message):
    before = path.read_bytes()
    with pytest.raises(StoreError, match=message) as caught:
        open_and_close(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert "has not been changed" in str(caught.value)
    unchanged = path.read_bytes() == before
    assert unchanged


@pytest.mark.parametrize("keep", [0, 1, 50, 100, PAGE, 5 * PAGE, -PAGE, -1])
def test_cut_short(path, keep):
    path.write_bytes(path.read_bytes()[:keep])
    assert_refused(path, "is damaged")


@pytest.mark.parametrize("filler", [bytes, random.Random(1).randbytes], ids=["zeros", "noise"])
def test_any_page_overwritten(path, filler):
    sound = path.read_bytes()
    for start in range(0, len(sound), PAGE):
        path.write_bytes(sound[:start] + filler(PAGE) + sound[start + PAGE :])
        assert_refused(path, "is damaged")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("UPDATE shunts SET request = '{\"action\": 1}' WHERE id = '0'", "row 1 of table shunts"),
        ("UPDATE shunts SET request = NULL WHERE id = '0'", "row 1 of table shunts"),
        ("UPDATE shunts SET readings = '[]' WHERE id = '0'", "row 1 of table shunts"),
        ("UPDATE shunts SET lifetime = 'long' WHERE id = '0'", "row 1 of table shunts"),
        ("UPDATE shunts SET request = '{' WHERE id = '7'", "row 8 of table shunts"),
        ("UPDATE holds SET state = replace(state, 'all', '10.0.0')", "table holds"),
        ("INSERT INTO domains VALUES ('campus', '7', 'a', 0, '[]', '[]')", "table domains"),
        ("INSERT INTO clusters VALUES ('campus', '{}')", "table clusters"),
        ("DROP TABLE holds", "holds is missing"),
        ("PRAGMA user_version = 7", "other columns than its format says"),
        ("PRAGMA user_version = 5", "has format 5, which no released Spillway wrote"),
        ("PRAGMA user_version = 99", "has format 99.*upgrade Spillway"),
    ],
)
def test_bad_contents(path, script, message):
    execute(path, script)
    assert_refused(path, message)


def test_the_log_that_a_newer_controller_left_in_a_crash_is_not_written_back(path, tmp_path):
    crashed = tmp_path / "crashed.db"
    with closing(sqlite3.connect(path)) as db:
        db.executescript("PRAGMA user_version = 99")
        for suffix in ("", "-wal"):
            shutil.copy(f"{path}{suffix}", f"{crashed}{suffix}")
    log = (tmp_path / "crashed.db-wal").read_bytes()
    assert_refused(crashed, "has format 99")
    assert (tmp_path / "crashed.db-wal").read_bytes() == log


def test_an_older_store_is_migrated_only_if_it_is_sound(tmp_path):
    path, script = tmp_path / "old.db", sites.REPOSITORY / "testing/unit/store-format-6.sql"
    execute(path, script.read_text() + "UPDATE shunts SET readings = '7';")
    assert_refused(path, "is damaged")

    execute(path, "UPDATE shunts SET readings = '{}'")
    open_and_close(path)


def test_another_programs_database_is_refused_and_left_as_it_is(tmp_path):
    execute(path := tmp_path / "theirs.db", "CREATE TABLE theirs (x)")
    before = path.read_bytes()
    with pytest.raises(StoreError, match="not a Spillway store"):
        open_and_close(path)
    assert path.read_bytes() == before


def test_an_error_in_a_copy_names_the_real_file(path):
    path.write_bytes(b"precious" * 1000)
    with pytest.raises(StoreError, match=f"^{path}: the store is damaged"):
        open_and_close(path, open_copy)


@pytest.mark.lab
def test_the_controller_says_so_and_stops(path):
    path.write_bytes(b"precious" * 1000)
    result = CliRunner().invoke(main, ["controller", "-c", str(sites.write_site(path.parent))])
    assert result.exit_code != 0
    assert f"{path}: the store is damaged: file is not a database" in result.output
    assert path.read_bytes() == b"precious" * 1000


def test_a_store_of_another_user_is_refused_with_the_remedy(path, monkeypatch):
    def deny(denied, *_):
        raise PermissionError(13, "Permission denied", str(denied))

    monkeypatch.setattr(type(path), "open", deny)
    with pytest.raises(StoreError, match=r"this user may not use \S+\.lock; make it the store's"):
        open_and_close(path)
