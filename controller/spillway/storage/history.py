"""Read past shunts and the audit trail, newest first, without holding up the loop.

Each page is read in a thread, on a connection of its own that cannot write. It looks at a bounded
number of rows, so a page may be short, or empty, and still have a next one.
"""

import asyncio
import json
import logging
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from spillway.api.history import AuditPage, AuditQuery, AuditView, HistoryQuery
from spillway.api.messages import Code, Refusal
from spillway.api.values import IPNetwork, parse_network
from spillway.interfaces.store import EVERY_DOMAIN
from spillway.model.shunt import ShuntRecord
from spillway.storage.check import open_to_read
from spillway.storage.database import record_of

log = logging.getLogger(__name__)

MAX_SCANNED = 20_000

T = TypeVar("T")
# Those of the token that reads. None is for all.
Domains = tuple[str, ...] | None

_PLACE = "(requested_at, client, id)"
_NEWEST_FIRST = "ORDER BY requested_at DESC, client DESC, id DESC"
_ASKED = "json_extract(request, '$.{}')".format
_SHUNT_FILTERS = {
    "since": "(ended_at IS NULL OR ended_at >= :since)",
    "client": "client = :client",
    "id": "id = :id",
    "domain": "domain = :domain",
    "state": "(ended_at IS NULL) = (:state = 'live')",
    "action": f"CASE WHEN downgraded THEN 'whitelist' ELSE {_ASKED('action')} END = :action",
    "policy": f"coalesce({_ASKED('policy')}, '') = :policy",
    "user": f"coalesce({_ASKED('user')}, '') = :user",
    "path": f"substr(coalesce({_ASKED('path')}, ''), 1, length(:path)) = :path",
    "host": f"touches({', '.join(_ASKED(f'match.{k}') for k in ('orig_h', 'resp_h', 'prefix'))})",
}
_AUDIT_FILTERS = {
    "since": "at >= :since",
    "until": "at < :until",
    **{name: f"{name} = :{name}" for name in ("client", "id", "actor", "event")},
}
_AUDIT_IN_DOMAINS = """(
    (event = 'refused' AND actor = :reader) OR EXISTS (
        SELECT 1 FROM json_each(:domains) WHERE instr(' ' || domains || ' ', ' ' || value || ' ')
    )
)"""


class History:
    def __init__(self, path: Path) -> None:
        self._path = path
        # More threads would only compete with the loop for the interpreter.
        self._turn = asyncio.Lock()

    async def shunts(
        self, query: HistoryQuery, domains: Domains
    ) -> tuple[list[ShuntRecord], str | None]:
        """A page, and where the next begins."""
        return await self._ask(lambda db: _shunts(db, query, domains))

    async def audit(self, query: AuditQuery, domains: Domains, reader: str) -> AuditPage:
        return await self._ask(lambda db: _audit(db, query, domains, reader))

    async def _ask(self, read: Callable[[sqlite3.Connection], T]) -> T:
        def work() -> T:
            with closing(open_to_read(self._path)) as db:
                return read(db)

        try:
            async with self._turn:
                return await asyncio.to_thread(work)
        except (sqlite3.Error, ValueError) as error:
            log.error("%s: cannot read the history: %s", self._path, error)
            raise Refusal(Code.UNAVAILABLE, f"the store cannot be read: {error}") from None


def _shunts(
    db: sqlite3.Connection, query: HistoryQuery, domains: Domains
) -> tuple[list[ShuntRecord], str | None]:
    values = query.model_dump(mode="json", exclude_none=True)
    start = float("inf") if query.until is None else query.until, "", ""
    if query.after is not None:
        at, client, shunt_id = query.after.split("/")
        start = min(start, (float(at), client, shunt_id))
    values |= dict(zip("abc", start, strict=True))
    span = [f"{_PLACE} < (:a, :b, :c)"]
    last = db.execute(
        f"SELECT requested_at, client, id FROM shunts WHERE {span[0]} {_NEWEST_FIRST}"
        f" LIMIT 1 OFFSET {MAX_SCANNED - 1}",
        values,
    ).fetchone()
    if last is not None:
        values |= dict(zip("xyz", last, strict=True))
        span.append(f"{_PLACE} >= (:x, :y, :z)")
    if query.host is not None:
        db.create_function("touches", 3, _toucher(query.host))
    where = span + [test for name, test in _SHUNT_FILTERS.items() if name in values]
    if domains is not None:
        values["domains"] = json.dumps(domains)
        where.append("domain IN (SELECT value FROM json_each(:domains))")
    rows = db.execute(
        f"SELECT * FROM shunts INDEXED BY shunts_by_start WHERE {' AND '.join(where)}"
        f" {_NEWEST_FIRST} LIMIT :limit + 1",
        values,
    ).fetchall()
    if len(rows) > query.limit:
        last = rows[query.limit - 1]
    after = last and f"{last['requested_at']:.20f}/{last['client']}/{last['id']}"
    return [record_of(row) for row in rows[: query.limit]], after


def _toucher(prefix: IPNetwork) -> Callable[..., bool]:
    known: dict[str, bool] = {}

    def touches(*ends: str | None) -> bool:
        for end in ends:
            if end and end not in known:
                known[end] = prefix.overlaps(parse_network(end))
        return any(known[end] for end in ends if end)

    return touches


def _audit(db: sqlite3.Connection, query: AuditQuery, domains: Domains, reader: str) -> AuditPage:
    values = query.model_dump(exclude_none=True)
    oldest, newest = db.execute(
        "SELECT (SELECT min(seq) FROM audit), (SELECT max(seq) FROM audit)"
    ).fetchone()
    if newest is None:
        return AuditPage(events=[], next=None)
    top = newest + 1 if query.after is None else min(query.after, newest + 1)
    # Pruning leaves gaps, so rows are counted and not numbers.
    [bottom] = db.execute(
        "SELECT seq FROM audit WHERE seq < ? ORDER BY seq DESC LIMIT 1 OFFSET ?",
        (top, MAX_SCANNED - 1),
    ).fetchone() or [oldest]
    where = "".join(f" AND {test}" for name, test in _AUDIT_FILTERS.items() if name in values)
    if domains is not None:
        values |= {"domains": json.dumps([*domains, *EVERY_DOMAIN]), "reader": reader}
        where += f" AND {_AUDIT_IN_DOMAINS}"
    rows = db.execute(
        f"SELECT * FROM audit WHERE seq < :top AND seq >= :bottom{where}"
        " ORDER BY seq DESC LIMIT :limit + 1",
        values | {"top": top, "bottom": bottom},
    ).fetchall()
    if len(rows) > query.limit:
        bottom = rows[query.limit - 1]["seq"]
    events = [AuditView.model_validate(dict(row)) for row in rows[: query.limit]]
    return AuditPage(events=events, next=str(bottom) if bottom > oldest else None)
