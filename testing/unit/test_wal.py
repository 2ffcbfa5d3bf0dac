"""The store's write-ahead log."""

import sqlite3
from contextlib import closing

from spillway.model.shunt import ByteCounters, Key, ShuntRecord
from spillway.storage import wal
from spillway.storage.database import Store
from spillway_lab.processes import wait_for


def test_the_log_is_folded_into_the_store_in_the_background(tmp_path):
    def rows_without_the_log():
        with closing(sqlite3.connect(f"file:{path}?immutable=1", uri=True)) as db:
            try:
                return db.execute("SELECT count(*) FROM shunts").fetchone()[0]
            except sqlite3.DatabaseError:
                # It was read in mid-fold.
                return None

    path = tmp_path / "spillway.db"
    records = [
        ShuntRecord(Key("zeek", str(n)), None, ByteCounters(), 1.0)
        for n in range(wal.ROWS_BETWEEN_FOLDS)
    ]
    with closing(Store(path)) as store:
        for record in records[:-1]:
            store.save([(record, None)])
        assert rows_without_the_log() == 0
        store.save([(records[-1], None)])
        wait_for("the fold", lambda: rows_without_the_log() == len(records))


def test_under_writes_that_never_pause_the_log_starts_over_before_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(wal, "MAX_PAGES", 100)
    monkeypatch.setattr(wal, "ROWS_BETWEEN_FOLDS", 5)
    path = tmp_path / "db"
    with (
        closing(sqlite3.connect(path, isolation_level=None)) as db,
        closing(sqlite3.connect(path, isolation_level=None)) as reader,
    ):
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t (n)")
        with closing(wal.Folder(path, db)) as folder:
            for number in range(300):
                is_folded = folder._folding is not None
                if not is_folded:
                    # The thread cannot fold what is newer than this, as if it came meanwhile.
                    reader.executescript("BEGIN; SELECT * FROM t")
                db.execute("INSERT INTO t VALUES (?)", [number])
                folder.fold_if_due()
                if folder._folding is not None:
                    folder._folding.result(20)
                reader.rollback()
        pages = (tmp_path / "db-wal").stat().st_size // 4096
        assert db.execute("SELECT count(*) FROM t").fetchone() == (300,)
    assert 50 < pages < 70
