"""The store's records, and how each becomes a row. etcd keeps the same rows, as JSON."""

import json
import sqlite3
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from ipaddress import ip_network
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from spillway.api.holds import parse_target
from spillway.api.messages import ShuntRequest
from spillway.api.values import spell_prefix
from spillway.interfaces.store import Audit, ClusterRecord, SensorRecord
from spillway.model.assignment import Assignment, Coverage, Piece
from spillway.model.crossings import Crossing
from spillway.model.hold import Hold
from spillway.model.reasons import EndCode, Ending
from spillway.model.shunt import ByteCounters, Key, Shunt, ShuntRecord
from spillway.util.clock import Uptime

# The type of a record, and its name or key.
Subject = tuple[type, str | Key]
# A row's values, by column.
Row = dict[str, object]
StoredRow = sqlite3.Row | Mapping[str, Any]

SHUNT_COLUMNS = (
    *("client", "id", "kind", "request", "domain", "sensor_group", "requested_at", "installed_at"),
    *("lifetime", "idle_timeout", "downgraded", "observed", "boot", "uptime", "crossings"),
    *("bytes_out", "bytes_in", "bytes_complete", "readings"),
    *("ended_at", "end_reason", "end_code", "end_actor", "end_note", "warning"),
)
_HOLD = TypeAdapter(Hold)
_CROSSINGS = TypeAdapter(tuple[Crossing, ...])


@dataclass(frozen=True)
class HoldState:
    id: str
    # None once the hold has expired or been released.
    hold: Hold | None


class Note(NamedTuple):
    """A text that some part of the controller keeps under a name."""

    name: str
    text: str


Record = ShuntRecord | HoldState | SensorRecord | ClusterRecord | Note


class Change(NamedTuple):
    """A record's new value, if there is one, and the audit rows that are written with it."""

    value: Record | None
    audits: tuple[Audit, ...] = ()

    @property
    def subject(self) -> Subject | None:
        """What the change sets. An active shunt has none, because it never waits for a retry."""
        value = self.value
        if isinstance(value, ShuntRecord):
            return None if value.ended_at is None else (ShuntRecord, value.key)
        if isinstance(value, HoldState):
            return HoldState, value.id
        return None if value is None else (type(value), value.name)


def end_change(record: ShuntRecord, at: float) -> Change:
    """Return the change that ends a shunt. An id that was never requested gets no audit row."""
    if (shunt := record.shunt) is None or (ending := record.ending) is None:
        return Change(record)
    audit = Audit(at, ending.actor, "ended", ending.text, (shunt.domain,), record.key)
    return Change(record, (audit,))


def row_of(value: Record) -> tuple[str, Row]:
    """Return a record's table and its row. A hold that has ended has no row."""
    match value:
        case ShuntRecord():
            return "shunts", dict(zip(SHUNT_COLUMNS, shunt_values(value), strict=True))
        case HoldState():
            assert value.hold is not None
            state = _HOLD.dump_json(value.hold, exclude_defaults=True).decode()
            return "holds", {"id": value.id, "state": state}
        case SensorRecord():
            return "domains", _sensors_row(value)
        case ClusterRecord():
            return "clusters", {"domain": value.name, "state": value.model_dump_json()}
        case Note():
            return "notes", value._asdict()


def kind_of(record: ShuntRecord) -> str:
    shunt = record.shunt
    return "unrequested" if shunt is None else "observed" if shunt.observed else "installed"


def shunt_values(record: ShuntRecord) -> tuple[object, ...]:
    """Return a record's values in the order of `SHUNT_COLUMNS`."""
    shunt, counters, ending = record.shunt, record.counters, record.ending
    requested: tuple[object, ...] = (*[None] * 7, False, False, None, None, None)
    if shunt is not None:
        requested = (
            shunt.request.model_dump_json(exclude_defaults=True),
            *(shunt.domain, shunt.sensor_group, shunt.requested_at, shunt.installed_at),
            *(shunt.lifetime, shunt.idle_timeout, shunt.downgraded, shunt.observed),
            *(shunt.requested_uptime or (None, None)),
            _CROSSINGS.dump_json(shunt.crossings).decode() if shunt.crossings else None,
        )
    readings = json.dumps({f"{cookie:x}": count for cookie, count in counters.readings.items()})
    counted = counters.bytes_out, counters.bytes_in, counters.complete, readings
    why = (
        (ending.text, ending.code.value, ending.actor, ending.note)
        if ending
        else ("", None, None, "")
    )
    return *record.key, kind_of(record), *requested, *counted, record.ended_at, *why, record.warning


def record_of(row: StoredRow) -> ShuntRecord:
    key, shunt, ending = Key(row["client"], row["id"]), None, None
    if row["request"] is not None:
        # The check for damage reads rows before they are migrated.
        crossings = row["crossings"] if "crossings" in row.keys() else None  # noqa: SIM118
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
            crossings=_CROSSINGS.validate_json(crossings) if crossings else (),
        )
    if row["ended_at"] is not None:
        code = EndCode(row["end_code"])
        ending = Ending(code, row["end_reason"], row["end_actor"], row["end_note"])
    readings = {int(cookie, 16): count for cookie, count in json.loads(row["readings"]).items()}
    counters = ByteCounters(
        row["bytes_out"], row["bytes_in"], bool(row["bytes_complete"]), readings
    )
    return ShuntRecord(key, shunt, counters, row["ended_at"], ending, row["warning"])


def _sensors_row(record: SensorRecord) -> Row:
    assignment, default_group = record.coverage
    pieces = json.dumps({spell_prefix(prefix): group for prefix, group in assignment.pieces})
    return {
        "name": record.name,
        "assignment": pieces,
        "default_group": default_group,
        "moved_at": record.moved_at,
        "drained": json.dumps(record.drained),
        "reporting": json.dumps(record.reporting),
    }


def sensors_of(row: StoredRow) -> SensorRecord:
    pieces = (Piece(ip_network(net), group) for net, group in json.loads(row["assignment"]).items())
    return SensorRecord(
        row["name"],
        Coverage(Assignment.of(pieces), row["default_group"]),
        row["moved_at"],
        json.loads(row["drained"]),
        json.loads(row["reporting"]),
    )


def cluster_of(row: StoredRow) -> ClusterRecord:
    return ClusterRecord.model_validate_json(row["state"])


def hold_of(row: StoredRow) -> HoldState:
    hold = _HOLD.validate_json(row["state"])
    if hold.revoked is None:
        parse_target(hold.target)
    elif not hold.domains:
        raise ValueError("a lasting revoke must have a domain")
    return HoldState(hold.id, hold)


def _note(row: StoredRow) -> Note:
    return Note(row["name"], row["text"])


# By table, the function that reads a row. It raises an error if the row is damaged.
DECODERS: dict[str, Callable[[StoredRow], Record]] = {
    "shunts": record_of,
    "holds": hold_of,
    "domains": sensors_of,
    "clusters": cluster_of,
    "notes": _note,
}
