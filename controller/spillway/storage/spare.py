"""The spare file: disk space that is reserved for ends and holds, in case the disk fills up."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from spillway.model.reasons import EndCode, Ending
from spillway.model.shunt import Key, ShuntRecord
from spillway.storage.formats import old_ending
from spillway.storage.rows import HoldState

log = logging.getLogger(__name__)

# This is enough for the ends of about 10,000 shunts.
SIZE = 2 * 1024 * 1024
# Ends may fill this much of the file. The rest is for holds, each of which can end many shunts.
_ENDS_SHARE = 0.9
# SQLite cannot open a store without room for the WAL's index, which it deletes on closing.
_ROOM_TO_OPEN = 64 * 1024
_MAX_TEXT = 200


class End(BaseModel):
    """What the spare file keeps of a shunt's end."""

    key: Key
    at: float
    actor: str | None
    reason: str
    # The versions that wrote formats 6 and 7 left these two out.
    code: EndCode | None = None
    note: str = ""

    @classmethod
    def of(cls, record: ShuntRecord) -> Self:
        assert record.ended_at is not None
        assert record.ending is not None
        ending = record.ending
        return cls(
            key=record.key,
            at=record.ended_at,
            actor=ending.actor,
            reason=ending.text[:_MAX_TEXT],
            code=ending.code,
            note=ending.note[:_MAX_TEXT],
        )

    @property
    def ending(self) -> Ending:
        old = old_ending(self.reason)
        code, note = (self.code, self.note) if self.code else (old.code, old.note)
        return Ending(code, self.reason, self.actor, note)


class _Line(BaseModel):
    note: End | HoldState


class SpareFile:
    """A file of zeros that is overwritten in place, with one line of JSON for each note.

    At the next start its notes overrule the database.
    """

    def __init__(self, store: Path) -> None:
        self._path = store.with_name(f"{store.name}.spare")
        self._used = 0
        # The last note of each hold.
        self._holds: dict[str, HoldState] = {}

    def reserve_room_to_open(self) -> None:
        """Take the room that SQLite has freed on closing, so that a full disk cannot."""
        with suppress(OSError):
            self._grow(SIZE + _ROOM_TO_OPEN)

    def free_room_to_open(self) -> None:
        with suppress(OSError):
            if self._path.stat().st_size > SIZE:
                os.truncate(self._path, SIZE)

    def open(self) -> list[End | HoldState]:
        """Reserve the space, and return the last run's notes, oldest first."""
        try:
            self._grow(SIZE)
        except OSError as error:
            log.warning("%s: no room is set aside for a full disk: %s", self._path, error.strerror)
        written, notes = b"", []
        with suppress(OSError), self._path.open("rb") as file:
            written = file.read(SIZE).partition(b"\0")[0]
        self._used = len(written)
        for line in written.splitlines():
            # A crash may have cut a line short.
            with suppress(ValidationError):
                notes.append(_Line.model_validate_json(line).note)
        self._holds = {note.id: note for note in notes if isinstance(note, HoldState)}
        return notes

    def add(self, note: End | HoldState) -> bool:
        """Append a note, and return whether it was written."""
        room = SIZE * _ENDS_SHARE if isinstance(note, End) else SIZE
        # A note with text that UTF-8 cannot hold raises a ValueError.
        with suppress(ValueError):
            line = b"\n" + _Line(note=note).model_dump_json(exclude_defaults=True).encode()
            if self._used + len(line) <= room and self._write(line, self._used):
                self._used += len(line)
                if isinstance(note, HoldState):
                    self._holds[note.id] = note
                return True
        return False

    def update_hold(self, state: HoldState) -> None:
        """Note a hold that the database has taken, if an older note here would overrule it."""
        if self._holds.get(state.id, state) is not state:
            self.add(state)

    def clear(self) -> None:
        if self._used and self._write(bytes(self._used), 0):
            self._used = 0
            self._holds.clear()

    def _write(self, data: bytes, offset: int) -> bool:
        with suppress(OSError), self._path.open("r+b", buffering=0) as file:
            return os.pwrite(file.fileno(), data, offset) == len(data)
        return False

    def _grow(self, size: int) -> None:
        if not self._path.exists():
            self._path.touch(mode=0o640)
        with self._path.open("ab") as file:
            # The zeros are written out, because a sparse file would reserve nothing.
            file.write(bytes(max(0, size - file.tell())))
