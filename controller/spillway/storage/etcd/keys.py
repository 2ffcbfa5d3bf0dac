"""What a site keeps in etcd, below its prefix.

election/leader            the leader's name, under its lease
election/generation        the number of the latest term
election/position          how far the records have got
election/controllers/NAME  a running controller's profile, under its lease
records/TABLE/ID           a live row of the leader's store, as JSON
"""

import json
from dataclasses import replace
from typing import Self

from pydantic import BaseModel

from spillway.interfaces.store import OWN_NOTE, ClusterRecord, SensorRecord
from spillway.model.shunt import ByteCounters, ShuntRecord
from spillway.storage.rows import DECODERS, HoldState, Note, Record, Subject, row_of

ELECTION, RECORDS = "election/", "records/"
LEADER, GENERATION, POSITION = (ELECTION + name for name in ("leader", "generation", "position"))
CONTROLLERS = f"{ELECTION}controllers/"

# This rises only if an older controller could not read the records.
FORMAT = 1
# This note holds a `LocalPosition`.
POSITION_NOTE = f"{OWN_NOTE}position"
_TABLES: dict[type, str] = {
    ShuntRecord: "shunts",
    HoldState: "holds",
    SensorRecord: "domains",
    ClusterRecord: "clusters",
    Note: "notes",
}


class Position(BaseModel, frozen=True):
    """A point in the sequence of a site's changes. The revision is none: a restore sets it back."""

    format: int = FORMAT
    # A random id of the sequence.
    site: str
    generation: int
    serial: int

    def is_behind(self, other: Self) -> bool:
        return (self.generation, self.serial) < (other.generation, other.serial)

    def encoded(self) -> bytes:
        return self.model_dump_json().encode()


class LocalPosition(BaseModel, frozen=True):
    """How a controller's own store stands to etcd."""

    # The store has every change up to here. None if it has never met etcd.
    position: Position | None = None
    # Whether its last changes were its own, and not copied from a leader.
    led: bool = False
    # When a controller began to use it without etcd, if one has since that position.
    alone_since: float | None = None
    # The keys of the blocks and holds that were made then, and that etcd still lacks.
    kept: frozenset[str] = frozenset()


def key_of(subject: Subject) -> str:
    kind, name = subject
    return f"{RECORDS}{_TABLES[kind]}/{name}"


def subject_of(record: Record) -> Subject:
    if isinstance(record, ShuntRecord):
        return ShuntRecord, record.key
    return type(record), record.id if isinstance(record, HoldState) else record.name


def encode(record: Record) -> tuple[str, bytes | None]:
    """Return a record's key and its value. The value is None if etcd should not have the key."""
    key = key_of(subject_of(record))
    match record:
        case ShuntRecord(ended_at=None):
            # Counters stay local. A new leader starts from those that the device has.
            record = replace(record, counters=ByteCounters(complete=False))
        case ShuntRecord() | HoldState(hold=None):
            return key, None
        case Note() if record.name.startswith(OWN_NOTE):
            return key, None
    return key, json.dumps(row_of(record)[1], separators=(",", ":")).encode()


def decode(key: str, value: bytes) -> Record:
    """Raise `ValueError` for a value that is not a record."""
    try:
        return DECODERS[key.split("/")[1]](json.loads(value))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError(f"etcd's key {key} cannot be read; delete or restore it") from None
