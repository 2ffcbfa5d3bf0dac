"""Decide whether a file is a sound store, on a connection that cannot change it."""

import sqlite3
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from spillway.interfaces.store import StoreError

APPLICATION_ID = 0x53504C57
_SMALLEST_PAGE = 512

_ADVICE = (
    "It has not been changed. Restore it from a backup, or move it and its -wal, -shm and .spare "
    "files aside to start with no shunts, blocks, holds or history"
)
# Decoding every shunt that has ended would delay each start by seconds.
_ODD_SHUNTS = """
    SELECT rowid FROM shunts WHERE NOT json_valid(readings)
    OR typeof(bytes_out) != 'integer' OR typeof(bytes_in) != 'integer'
    OR typeof(ended_at) NOT IN ('real', 'null')
    OR CASE WHEN request IS NULL THEN ended_at IS NULL ELSE
        NOT json_valid(request) OR typeof(domain) != 'text' OR typeof(requested_at) != 'real'
        OR typeof(installed_at) NOT IN ('real', 'null') OR typeof(lifetime) NOT IN ('real', 'null')
        OR typeof(idle_timeout) NOT IN ('real', 'null') END
"""

Decoders = Mapping[str, Callable[[sqlite3.Row], object]]


class _Damage(Exception):
    pass


def open_to_read(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True, timeout=1.0)
    db.row_factory = sqlite3.Row
    return db


def check(path: Path, migrations: Sequence[str], decoders: Decoders) -> None:
    """Raise `StoreError` unless it is fit to migrate and use. `decoders` read each table's rows."""
    try:
        # SQLite would take it for a new database, and the blocks would be gone unnoticed.
        if (size := path.stat().st_size) < _SMALLEST_PAGE:
            raise _Damage(f"the file has only {size} bytes")
        with closing(open_to_read(path)) as db:
            version = _check_format(path, db, len(migrations))
            _check_pages(path, db)
            tables = _check_tables(db, migrations[:version])
            _check_rows(db, {name: decoders[name] for name in tables if name in decoders})
    except (_Damage, sqlite3.DatabaseError, UnicodeError) as error:
        if getattr(error, "sqlite_errorname", "").startswith(
            ("SQLITE_CANTOPEN", "SQLITE_BUSY", "SQLITE_READONLY", "SQLITE_IOERR", "SQLITE_FULL")
        ):
            raise
        raise StoreError(f"{path}: the store is damaged: {error}. {_ADVICE}") from None


def _check_format(path: Path, db: sqlite3.Connection, newest: int) -> int:
    (owner,) = db.execute("PRAGMA application_id").fetchone()
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if owner != APPLICATION_ID:
        raise StoreError(f"{path}: this database is not a Spillway store")
    if version > newest:
        raise StoreError(
            f"{path}: the store has format {version}, and this Spillway reads "
            f"up to {newest}; upgrade Spillway. The store has not been changed"
        )
    if version < 1:
        raise _Damage(f"its format is {version}")
    return int(version)


def _check_pages(path: Path, db: sqlite3.Connection) -> None:
    # SQLite reads the missing part of a last page as zeros.
    if path.stat().st_size % db.execute("PRAGMA page_size").fetchone()[0]:
        raise _Damage("the file is cut short")
    if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
        raise _Damage(verdict.splitlines()[-1])


def _check_tables(db: sqlite3.Connection, migrations: Sequence[str]) -> list[str]:
    with closing(sqlite3.connect(":memory:")) as model:
        model.executescript("".join(migrations))
        expected, found = _shape(model), _shape(db)
    for name, columns in expected.items():
        if found.get(name) != columns:
            raise _Damage(f"{name} is missing, or has other columns than its format says")
    return list(expected)


def _shape(db: sqlite3.Connection) -> dict[str, list[str]]:
    names = [row[0] for row in db.execute("SELECT name FROM sqlite_master")]
    columns = "SELECT name FROM pragma_table_info(?)"
    return {name: [row[0] for row in db.execute(columns, (name,))] for name in names}


def _check_rows(db: sqlite3.Connection, decoders: Decoders) -> None:
    if odd := db.execute(_ODD_SHUNTS).fetchone():
        raise _Damage(f"row {odd[0]} of table shunts cannot be read")
    for table, decode in decoders.items():
        live = " WHERE ended_at IS NULL" if table == "shunts" else ""
        for row in db.execute(f"SELECT rowid, * FROM {table}{live}"):
            try:
                decode(row)
            except (ValueError, TypeError, AttributeError):
                raise _Damage(f"row {row[0]} of table {table} cannot be read") from None
