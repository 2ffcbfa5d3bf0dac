"""Reads pages of past shunts and of the audit trail, newest first.

A page looks at a bounded number of rows, so it may be short or empty and still have a next one.
"""

import json
import sqlite3
from collections.abc import Callable, Mapping

from spillway.api.queries import AuditPage, AuditQuery, AuditView, HistoryQuery
from spillway.api.values import IPNetwork, parse_network
from spillway.interfaces.store import EVERY_DOMAIN
from spillway.model.shunt import Key, ShuntRecord
from spillway.storage.rows import record_of

MAX_SCANNED = 20_000

# The domains of the token that reads, or None if it may read all.
Domains = tuple[str, ...] | None

_POSITION = "(requested_at, client, id)"
_NEWEST_FIRST = "ORDER BY requested_at DESC, client DESC, id DESC"
_IN_REQUEST = "json_extract(request, '$.{}')".format
_ADDRESSES = ", ".join(_IN_REQUEST(f"match.{name}") for name in ("orig_h", "resp_h", "prefix"))
_END_IS_UNSAVED = "client || '/' || id IN (SELECT value FROM json_each(:unsaved))"
_SHUNT_FILTERS = {
    "since": "(ended_at IS NULL OR ended_at >= :since)",
    "client": "client = :client",
    "id": "id = :id",
    "domain": "domain = :domain",
    "state": f"(ended_at IS NULL AND NOT {_END_IS_UNSAVED}) = (:state = 'live')",
    "action": f"CASE WHEN downgraded THEN 'whitelist' ELSE {_IN_REQUEST('action')} END = :action",
    "policy": f"coalesce({_IN_REQUEST('policy')}, '') = :policy",
    "user": f"coalesce({_IN_REQUEST('user')}, '') = :user",
    "path": f"substr(coalesce({_IN_REQUEST('path')}, ''), 1, length(:path)) = :path",
    "host": f"overlaps({_ADDRESSES})",
    "vlan": f"{_IN_REQUEST('match.vlan')} = :vlan",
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


def read_shunts(
    db: sqlite3.Connection,
    query: HistoryQuery,
    domains: Domains,
    unsaved_ends: Mapping[Key, ShuntRecord],
) -> tuple[list[ShuntRecord], str | None]:
    """Return a page and the next page's cursor. An unsaved end replaces its shunt's row."""
    values = query.model_dump(mode="json", exclude_none=True)
    values["unsaved"] = json.dumps([str(key) for key in unsaved_ends])
    start = float("inf") if query.until is None else query.until, "", ""
    if query.after is not None:
        at, client, shunt_id = query.after.split("/")
        start = min(start, (float(at), client, shunt_id))
    values |= dict(zip("abc", start, strict=True))
    span = [f"{_POSITION} < (:a, :b, :c)"]
    last = db.execute(
        f"SELECT requested_at, client, id FROM shunts WHERE {span[0]} {_NEWEST_FIRST}"
        f" LIMIT 1 OFFSET {MAX_SCANNED - 1}",
        values,
    ).fetchone()
    if last is not None:
        values |= dict(zip("xyz", last, strict=True))
        span.append(f"{_POSITION} >= (:x, :y, :z)")
    if query.host is not None:
        db.create_function("overlaps", 3, _overlap_test(query.host))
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
    records = map(record_of, rows[: query.limit])
    return [unsaved_ends.get(record.key, record) for record in records], after


def _overlap_test(prefix: IPNetwork) -> Callable[..., bool]:
    known: dict[str, bool] = {}

    def overlaps(*ends: str | None) -> bool:
        for end in ends:
            if end and end not in known:
                known[end] = prefix.overlaps(parse_network(end))
        return any(known[end] for end in ends if end)

    return overlaps


def read_audit(
    db: sqlite3.Connection, query: AuditQuery, domains: Domains, reader: str
) -> AuditPage:
    values = query.model_dump(exclude_none=True)
    oldest, newest = db.execute(
        "SELECT (SELECT min(seq) FROM audit), (SELECT max(seq) FROM audit)"
    ).fetchone()
    if newest is None:
        return AuditPage(events=[], next=None)
    top = newest + 1 if query.after is None else min(query.after, newest + 1)
    # Pruning leaves gaps in `seq`, so the bound is found by counting rows.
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
