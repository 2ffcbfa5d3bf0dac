"""SQLite: shunts, holds, assignments and the audit trail. docs/controller.md has the format."""

import fcntl
import json
import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from ipaddress import ip_network
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from spillway.api.holds import parse_target
from spillway.api.messages import ShuntRequest
from spillway.api.values import spell_prefix
from spillway.interfaces.store import Audit, ClusterRecord, SensorRecord, StoreError
from spillway.model.assignment import Assignment, Coverage, Piece
from spillway.model.hold import Hold
from spillway.model.shunt import ByteCounters, Key, Shunt, ShuntRecord
from spillway.storage import check, quotas
from spillway.storage.check import APPLICATION_ID as APPLICATION_ID
from spillway.storage.formats import MIGRATIONS as MIGRATIONS
from spillway.storage.sieve import Sieve
from spillway.storage.spare import Spare
from spillway.storage.wal import Folder
from spillway.util import metrics
from spillway.util.clock import Uptime

# With less room, writes fail or soon will, though some still fit into the log's old pages.
LEAST_FREE_BYTES = 256 * 1024

_COLUMNS = (
    *("client", "id", "request", "domain", "sensor_group", "requested_at", "installed_at"),
    *("lifetime", "idle_timeout", "bytes_out", "bytes_in", "bytes_complete", "readings"),
    *("ended_at", "end_reason", "downgraded", "warning", "observed", "boot", "uptime"),
)
# A live row follows its own shunt, and no other that has the same id.
_SAVE_SHUNT = f"""
    INSERT INTO shunts ({", ".join(_COLUMNS)}, kind, ordinal)
    VALUES (
        {", ".join(f":{name}" for name in _COLUMNS)}, :kind,
        CASE WHEN :ended_at IS NOT NULL THEN {quotas.last_ordinal("shunts")} + 1 END
    )
    ON CONFLICT (client, id) DO UPDATE
    SET {", ".join(f"{name} = excluded.{name}" for name in (*_COLUMNS[2:], "ordinal"))}
    WHERE ended_at IS NULL AND requested_at = excluded.requested_at
"""
# All that an ended row ever takes: what is learned while its entries leave the switch.
_FINISH_SHUNT = """
    UPDATE shunts SET bytes_out = :bytes_out, bytes_in = :bytes_in,
        bytes_complete = :bytes_complete, readings = :readings, warning = :warning
    WHERE client = :client AND id = :id AND requested_at = :requested_at AND ended_at = :ended_at
"""
_SAVE_AUDIT = f"""
    INSERT INTO audit VALUES (
        NULL, :at, :actor, :kind, :client, :id, :detail, :domains, :owner,
        {quotas.last_ordinal("audit")} + 1
    )
"""
# The columns that a row lacks before it is migrated.
_ADDED = {"downgraded": 0, "warning": "", "observed": 0, "boot": None}
_HOLD = TypeAdapter(Hold)


class Store:
    """A write that has returned survives `kill -9`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # Why the last use failed, until `probe` succeeds.
        self.problem: str | None = None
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
            # Those that may have been exceeded.
            self._grown = quotas.all_quotas(self._db)
            self._log = Folder(path, self._db)
            stack.callback(self._log.close)
            self._file = path.stat()
            self._close = stack.pop_all().close

    def close(self) -> None:
        self._close()

    def probe(self) -> None:
        """Raise `StoreError` unless a write would succeed now, and be found at the next start."""
        with self._errors(), self._db:
            if not (self._path.exists() and os.path.samestat(self._file, self._path.stat())):
                raise OSError("its file has been deleted or replaced")
            if (free := shutil.disk_usage(self._path).free) < LEAST_FREE_BYTES:
                raise OSError(f"its disk is full, with {free} bytes left")
            self._db.execute("UPDATE probe SET count = count + 1")
        self._log.fold_if_due()
        self.problem = None

    def sync(self) -> None:
        """Have all that was written so far survive a power cut. Any thread may call this."""
        # SQLite holds no lock on its log, so closing it here releases none.
        with self._errors(), Path(f"{self._path.resolve()}-wal").open("rb") as log:
            os.fsync(log.fileno())

    def live(self) -> list[ShuntRecord]:
        """Oldest first."""
        with self._errors():
            query = "SELECT * FROM shunts WHERE ended_at IS NULL ORDER BY requested_at"
            return [record_of(row) for row in self._db.execute(query)]

    def find(self, key: Key) -> ShuntRecord | None:
        if key not in self._keys:
            return None
        with self._errors():
            row = self._db.execute(
                "SELECT * FROM shunts WHERE client = ? AND id = ?", key
            ).fetchone()
            return record_of(row) if row else None

    def save(self, changes: Iterable[tuple[ShuntRecord, Audit | None]]) -> None:
        """Write all of these, or none."""
        with self._errors(), self._db:
            for record, audit in changes:
                is_new = self._save_shunt(record)
                if audit is not None:
                    if not is_new and record.ended_at is None:
                        raise ValueError(f"it has another shunt {record.key}; choose a new id")
                    self._audit(audit, record)
        self._log.fold_if_due()

    def find_domain(self, name: str) -> SensorRecord | None:
        with self._errors():
            row = self._db.execute("SELECT * FROM domains WHERE name = ?", (name,)).fetchone()
            return _domain_record(row) if row else None

    def find_cluster(self, name: str) -> ClusterRecord | None:
        with self._errors():
            row = self._db.execute("SELECT * FROM clusters WHERE domain = ?", (name,)).fetchone()
            return _cluster_record(row) if row else None

    def save_domain(self, record: SensorRecord | ClusterRecord, audit: Audit | None) -> None:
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

    def save_audits(self, audits: Iterable[Audit]) -> None:
        with self._errors(), self._db:
            for audit in audits:
                self._audit(audit)
        self._log.fold_if_due()

    def forget(self, before: float) -> bool:
        """Delete a few of the shunts and audit rows that are older, and say if there were any."""
        changes = self._db.total_changes
        oldest = "SELECT seq FROM audit ORDER BY seq LIMIT 10 * :few"
        with self._errors(), self._db:
            for table, old in (
                ("shunts", "requested_at < :before AND ended_at < :before"),
                ("shunts", "requested_at IS NULL AND ended_at < :before"),
                ("audit", f"seq IN ({oldest}) AND at < :before"),
            ):
                self._db.execute(
                    f"DELETE FROM {table} WHERE rowid IN"
                    f" (SELECT rowid FROM {table} WHERE {old} LIMIT :few)",
                    {"before": before, "few": quotas.DELETED_AT_ONCE},
                )
        return self._db.total_changes > changes

    def prune(self) -> Iterator[None]:
        """Delete the rows that are beyond a client's quota, a few at each step."""
        for quota in list(self._grown):
            more = True
            while more:
                with self._errors(), self._db:
                    more = quotas.enforce(self._db, quota)
                if not more:
                    self._grown.discard(quota)
                self._log.fold_if_due()
                yield

    def _save_shunt(self, record: ShuntRecord) -> bool:
        """Say if it made a new row or changed a live one."""
        shunt, client = record.shunt, record.key.client
        kind = "unrequested" if shunt is None else "observed" if shunt.observed else "installed"
        row = _row(record) | {"owner": client, "kind": kind}
        self._keys.add(record.key)
        written = self._db.execute(_SAVE_SHUNT, row).rowcount > 0
        if record.ended_at is not None:
            self._grown.add(quotas.Quota("shunts", client, kind))
            if not written:
                self._db.execute(_FINISH_SHUNT, row)
        return written

    def _audit(self, audit: Audit | None, about: ShuntRecord | None = None) -> None:
        """A shunt's events count against its client, whoever brings them about."""
        if audit is None:
            return
        client, shunt_id = (about.key if about else audit.key) or (None, None)
        domains = (about.shunt.domain,) if about and about.shunt else audit.domains
        owner = (client if about else audit.actor) or ""
        row = {"at": audit.at, "actor": audit.actor, "kind": audit.event, "detail": audit.detail}
        row |= {"client": client, "id": shunt_id, "domains": " ".join(domains) or None}
        self._db.execute(_SAVE_AUDIT, row | {"owner": owner})
        self._grown.add(quotas.Quota("audit", owner, audit.event))

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, ValueError, OverflowError) as error:
            metrics.STORE_ERRORS.inc()
            self.problem = _in_words(error)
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


def _row(record: ShuntRecord) -> dict[str, object]:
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
    values = *record.key, *asked, *counted, *ended, downgraded, record.warning, observed, *uptime
    return dict(zip(_COLUMNS, values, strict=True))


def record_of(stored: sqlite3.Row) -> ShuntRecord:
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
    meter = ByteCounters(row["bytes_out"], row["bytes_in"], bool(row["bytes_complete"]), readings)
    return ShuntRecord(key, shunt, meter, row["ended_at"], row["end_reason"], row["warning"])


def _domain_row(record: SensorRecord) -> tuple[object, ...]:
    assignment, default_group = record.coverage
    pieces = json.dumps({spell_prefix(prefix): group for prefix, group in assignment.pieces})
    names = json.dumps(record.drained), json.dumps(record.reporting)
    return record.name, pieces, default_group, record.moved_at, *names


def _domain_record(row: sqlite3.Row) -> SensorRecord:
    pieces = (Piece(ip_network(net), group) for net, group in json.loads(row["assignment"]).items())
    return SensorRecord(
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
