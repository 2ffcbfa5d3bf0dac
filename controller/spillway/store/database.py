"""SQLite: shunts, holds, assignments and the audit trail. docs/controller.md has the format."""

import fcntl
import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from ipaddress import ip_network
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter

from spillway import tally
from spillway.api.holds import parse_target
from spillway.api.messages import ShuntRequest
from spillway.api.values import Network, spell_prefix
from spillway.core.assignment import Assignment, Coverage, Piece
from spillway.core.holds import Hold
from spillway.core.shunts import Key, Shunt, Uptime
from spillway.core.table import Meter
from spillway.store import check
from spillway.store.check import APPLICATION_ID as APPLICATION_ID
from spillway.store.check import StoreError as StoreError
from spillway.store.sieve import Sieve
from spillway.store.spare import Spare
from spillway.store.wal import Folder

MAX_ENDED_PER_CLIENT = 100_000
MAX_AUDIT_ROWS = 1_000_000
_FORGET_AT_ONCE = 200

# Step n takes a store from version n to n + 1. A released step is never edited.
MIGRATIONS = (
    """
    CREATE TABLE shunts (
        client TEXT NOT NULL, id TEXT NOT NULL,
        request TEXT, domain TEXT, sensor_group TEXT,
        requested_at REAL, installed_at REAL, lifetime REAL, idle_timeout REAL,
        bytes_out INTEGER NOT NULL, bytes_in INTEGER NOT NULL,
        bytes_complete INTEGER NOT NULL, readings TEXT NOT NULL,
        ended_at REAL, end_reason TEXT,
        PRIMARY KEY (client, id)
    );
    CREATE INDEX shunts_by_end ON shunts (client, ended_at);
    CREATE TABLE audit (
        seq INTEGER PRIMARY KEY, at REAL NOT NULL, actor TEXT, event TEXT NOT NULL,
        client TEXT, id TEXT, detail TEXT NOT NULL
    );
    """,
    """
    ALTER TABLE shunts ADD COLUMN downgraded INTEGER NOT NULL DEFAULT 0;
    CREATE TABLE domains (
        name TEXT PRIMARY KEY, assignment TEXT NOT NULL, default_group TEXT NOT NULL,
        moved_at REAL NOT NULL, drained TEXT NOT NULL, reporting TEXT NOT NULL
    );
    """,
    "ALTER TABLE shunts ADD COLUMN warning TEXT NOT NULL DEFAULT '';",
    "CREATE TABLE clusters (domain TEXT PRIMARY KEY, state TEXT NOT NULL);",
    """
    ALTER TABLE shunts ADD COLUMN observed INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX shunts_by_start ON shunts (requested_at, client, id);
    CREATE TABLE holds (id TEXT PRIMARY KEY, state TEXT NOT NULL);
    """,
    "ALTER TABLE shunts ADD COLUMN boot TEXT; ALTER TABLE shunts ADD COLUMN uptime REAL;",
)
# The columns that a row lacks before it is migrated.
_ADDED = {"downgraded": 0, "warning": "", "observed": 0, "boot": None}
_HOLD = TypeAdapter(Hold)


@dataclass(frozen=True)
class Record:
    key: Key
    # None for an id that was revoked before it was requested.
    shunt: Shunt | None
    meter: Meter
    ended_at: float | None = None
    end_reason: str = ""
    warning: str = ""


@dataclass(frozen=True)
class DomainRecord:
    name: str
    coverage: Coverage
    # When an address last changed its group.
    moved_at: float
    drained: list[str]
    # The sensors that have reported a load, and so are missed if they stop.
    reporting: list[str]


class ClusterRecord(BaseModel):
    name: str
    # Each slot's seat, and each seat's member.
    slots: dict[Network, int]
    members: dict[int, str]
    drained: list[str]
    # An operator's number of active members, and the config's at that time.
    resized: tuple[int, int] | None


@dataclass(frozen=True)
class Audit:
    at: float
    # The token's name, or None where the controller acted by itself.
    actor: str | None
    event: str
    detail: str


class Store:
    """A write that has returned survives `kill -9`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.spare = Spare(path)
        with ExitStack() as stack, self._errors():
            lock = stack.enter_context(path.with_name(f"{path.name}.lock").open("w"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StoreError(f"{path}: another controller is using it") from None
            if not path.exists():
                _create(path)
            self.spare.lend()
            check.check(path, MIGRATIONS, _DECODERS)
            stack.callback(self.spare.reclaim)
            self._db = sqlite3.connect(path, timeout=0.1)
            stack.callback(self._db.close)
            self._db.row_factory = sqlite3.Row
            _migrate(self._db)
            self._keys = Sieve(map(tuple, self._db.execute("SELECT client, id FROM shunts")))
            self._log = Folder(path, self._db)
            stack.callback(self._log.close)
            self._close = stack.pop_all().close

    def close(self) -> None:
        self._close()

    def live(self) -> list[Record]:
        """Oldest first."""
        with self._errors():
            query = "SELECT * FROM shunts WHERE ended_at IS NULL ORDER BY requested_at"
            return [record_of(row) for row in self._db.execute(query)]

    def find(self, key: Key) -> Record | None:
        if key not in self._keys:
            return None
        with self._errors():
            row = self._db.execute(
                "SELECT * FROM shunts WHERE client = ? AND id = ?", key
            ).fetchone()
            return record_of(row) if row else None

    def save(self, changes: Iterable[tuple[Record, Audit | None]]) -> None:
        """Write all of these, or none."""
        with self._errors(), self._db:
            for record, audit in changes:
                self._keys.add(record.key)
                self._db.execute(
                    f"REPLACE INTO shunts VALUES ({', '.join('?' * 20)})", _row(record)
                )
                self._audit(audit, *record.key)
        self._log.fold_if_due()

    def find_domain(self, name: str) -> DomainRecord | None:
        with self._errors():
            row = self._db.execute("SELECT * FROM domains WHERE name = ?", (name,)).fetchone()
            return _domain_record(row) if row else None

    def find_cluster(self, name: str) -> ClusterRecord | None:
        with self._errors():
            row = self._db.execute("SELECT * FROM clusters WHERE domain = ?", (name,)).fetchone()
            return _cluster_record(row) if row else None

    def save_domain(self, record: DomainRecord | ClusterRecord, audit: Audit | None) -> None:
        with self._errors(), self._db:
            if isinstance(record, ClusterRecord):
                row = record.name, record.model_dump_json()
                self._db.execute("REPLACE INTO clusters VALUES (?, ?)", row)
            else:
                self._db.execute(
                    "REPLACE INTO domains VALUES (?, ?, ?, ?, ?, ?)", _domain_row(record)
                )
            self._audit(audit)

    def holds(self) -> list[Hold]:
        """Oldest first."""
        with self._errors():
            return [_hold(row) for row in self._db.execute("SELECT * FROM holds ORDER BY rowid")]

    def save_hold(self, hold_id: str, hold: Hold | None, audits: Iterable[Audit]) -> None:
        """With None, delete it."""
        with self._errors(), self._db:
            if hold is None:
                self._db.execute("DELETE FROM holds WHERE id = ?", (hold_id,))
            else:
                state = _HOLD.dump_json(hold, exclude_defaults=True).decode()
                self._db.execute("REPLACE INTO holds VALUES (?, ?)", (hold_id, state))
            for audit in audits:
                self._audit(audit)

    def save_audit(self, audit: Audit) -> None:
        with self._errors(), self._db:
            self._audit(audit)

    def forget(self, before: float) -> bool:
        """Delete a few of the shunts and audit rows that are older, and say if there were any."""
        changes = self._db.total_changes
        with self._errors(), self._db:
            for table, old in (
                ("shunts", "requested_at < :before AND ended_at < :before"),
                ("shunts", "requested_at IS NULL AND ended_at < :before"),
                ("audit", "seq < (SELECT min(seq) FROM audit) + 10 * :few AND at < :before"),
            ):
                self._db.execute(
                    f"DELETE FROM {table} WHERE rowid IN"
                    f" (SELECT rowid FROM {table} WHERE {old} LIMIT :few)",
                    {"before": before, "few": _FORGET_AT_ONCE},
                )
        return self._db.total_changes > changes

    def prune(self, client: str) -> None:
        """Forget a client's oldest ended shunts, and the oldest audit rows, beyond the limits."""
        with self._errors(), self._db:
            self._db.execute(
                "DELETE FROM shunts WHERE client = :client AND ended_at <= ("
                " SELECT ended_at FROM shunts WHERE client = :client AND ended_at IS NOT NULL"
                " ORDER BY ended_at DESC LIMIT 1 OFFSET :keep)",
                {"client": client, "keep": MAX_ENDED_PER_CLIENT},
            )
            self._db.execute(
                "DELETE FROM audit WHERE seq <= (SELECT max(seq) FROM audit) - ?", (MAX_AUDIT_ROWS,)
            )

    def _audit(self, audit: Audit | None, client: str | None = None, id: str | None = None) -> None:
        if audit is not None:
            self._db.execute(
                "INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, ?, ?)",
                (audit.at, audit.actor, audit.event, client, id, audit.detail),
            )

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, ValueError, OverflowError) as error:
            tally.STORE_ERRORS.inc()
            raise StoreError(f"{self._path}: {_in_words(error)}") from error


def _in_words(error: Exception) -> str:
    if isinstance(error, PermissionError):
        return f"this user may not use {error.filename}; make it the store's owner"
    return str(error)


def _create(path: Path) -> None:
    """It appears whole, so an empty file is always a damaged store and never a new one."""
    path = path.resolve()
    draft = path.with_name(f"{path.name}.new")
    draft.unlink(missing_ok=True)
    draft.touch(mode=0o640)
    with closing(sqlite3.connect(draft)) as db:
        _migrate(db)
    draft.rename(path)


def _migrate(db: sqlite3.Connection) -> None:
    (version,) = db.execute("PRAGMA user_version").fetchone()
    db.execute("PRAGMA journal_mode = WAL")
    db.execute("PRAGMA synchronous = NORMAL")
    for number, step in enumerate(MIGRATIONS[version:], start=version + 1):
        db.executescript(
            f"BEGIN; {step} PRAGMA application_id = {APPLICATION_ID};"
            f"PRAGMA user_version = {number}; COMMIT;"
        )


def _row(record: Record) -> tuple[object, ...]:
    shunt, meter = record.shunt, record.meter
    asked: tuple[object, ...] = (None,) * 7
    if shunt is not None:
        asked = (
            shunt.request.model_dump_json(exclude_defaults=True),
            shunt.domain,
            shunt.sensor_group,
            shunt.requested_at,
            shunt.installed_at,
            shunt.lifetime,
            shunt.idle_timeout,
        )
    readings = json.dumps({f"{cookie:x}": count for cookie, count in meter.readings.items()})
    counted = (meter.bytes_out, meter.bytes_in, meter.complete, readings)
    downgraded = shunt is not None and shunt.downgraded
    ended = record.ended_at, record.end_reason
    observed = shunt is not None and shunt.observed
    uptime = (shunt and shunt.requested_uptime) or (None, None)
    return (*record.key, *asked, *counted, *ended, downgraded, record.warning, observed, *uptime)


def record_of(stored: sqlite3.Row) -> Record:
    row: dict[str, Any] = _ADDED | dict(stored)
    key, shunt = Key(row["client"], row["id"]), None
    if row["request"] is not None:
        shunt = Shunt(
            key,
            ShuntRequest.model_validate_json(row["request"]),
            domain=row["domain"],
            sensor_group=row["sensor_group"],
            requested_at=row["requested_at"],
            lifetime=row["lifetime"],
            idle_timeout=row["idle_timeout"],
            installed_at=row["installed_at"],
            downgraded=bool(row["downgraded"]),
            observed=bool(row["observed"]),
            requested_uptime=Uptime(row["boot"], float(row["uptime"])) if row["boot"] else None,
        )
    readings = {int(cookie, 16): count for cookie, count in json.loads(row["readings"]).items()}
    meter = Meter(row["bytes_out"], row["bytes_in"], bool(row["bytes_complete"]), readings)
    return Record(key, shunt, meter, row["ended_at"], row["end_reason"], row["warning"])


def _domain_row(record: DomainRecord) -> tuple[object, ...]:
    assignment, default_group = record.coverage
    pieces = json.dumps({spell_prefix(prefix): group for prefix, group in assignment.pieces})
    names = json.dumps(record.drained), json.dumps(record.reporting)
    return record.name, pieces, default_group, record.moved_at, *names


def _domain_record(row: sqlite3.Row) -> DomainRecord:
    pieces = (Piece(ip_network(net), group) for net, group in json.loads(row["assignment"]).items())
    return DomainRecord(
        row["name"],
        Coverage(Assignment.of(pieces), row["default_group"]),
        row["moved_at"],
        json.loads(row["drained"]),
        json.loads(row["reporting"]),
    )


def _cluster_record(row: sqlite3.Row) -> ClusterRecord:
    return ClusterRecord.model_validate_json(row["state"])


def _hold(row: sqlite3.Row) -> Hold:
    hold = _HOLD.validate_json(row["state"])
    if hold.revoked is None:
        parse_target(hold.target)
    elif not hold.domains:
        raise ValueError("a revoke has a domain")
    return hold


_DECODERS: check.Decoders = {
    "shunts": record_of,
    "domains": _domain_record,
    "clusters": _cluster_record,
    "holds": _hold,
}
