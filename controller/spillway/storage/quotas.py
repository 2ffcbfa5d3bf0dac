"""Deletes the oldest rows of a client that has too many of one kind, and no one else's.

Each ended shunt and each audit row has an ordinal, which counts the rows of its client and its
kind. Neither another client, nor rows of another kind, nor the clock has any bearing on it.
"""

import sqlite3
from typing import NamedTuple

MAX_ENDED = 100_000
MAX_AUDIT_ROWS = 1_000_000
MAX_REFUSED_ROWS = 100_000
DELETED_AT_ONCE = 200

_COLUMNS = {"shunts": ("client", "kind"), "audit": ("owner", "event")}


class Quota(NamedTuple):
    table: str
    client: str
    kind: str

    @property
    def rows(self) -> int:
        if self.table == "shunts":
            return MAX_ENDED
        return MAX_REFUSED_ROWS if self.kind == "refused" else MAX_AUDIT_ROWS


def last_ordinal(table: str) -> str:
    """SQL for the highest ordinal of `:owner` and `:kind`, or 0."""
    return f"(SELECT coalesce(max(ordinal), 0) FROM {table} WHERE {_its_rows(table)})"


def all_quotas(db: sqlite3.Connection) -> set[Quota]:
    return {
        Quota(table, *row)
        for table, columns in _COLUMNS.items()
        for row in db.execute(
            f"SELECT DISTINCT {', '.join(columns)} FROM {table} WHERE ordinal IS NOT NULL"
        )
    }


def enforce(db: sqlite3.Connection, quota: Quota) -> bool:
    """Delete a few of the rows beyond it, and say if more may be left."""
    table = quota.table
    deleted = db.execute(
        f"DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} WHERE {_its_rows(table)}"
        f" AND ordinal <= {last_ordinal(table)} - :keep ORDER BY ordinal LIMIT :few)",
        {"owner": quota.client, "kind": quota.kind, "keep": quota.rows, "few": DELETED_AT_ONCE},
    )
    return deleted.rowcount == DELETED_AT_ONCE


def _its_rows(table: str) -> str:
    owner, kind = _COLUMNS[table]
    return f"{owner} = :owner AND {kind} = :kind AND ordinal IS NOT NULL"
