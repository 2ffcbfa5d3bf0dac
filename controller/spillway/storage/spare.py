"""Room on the store's disk, set aside while there is some, for what must outlast a full one."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from spillway.model.hold import Hold
from spillway.model.shunt import Key

log = logging.getLogger(__name__)

# Enough for the ends of about 10,000 shunts.
SIZE = 2 * 1024 * 1024
# Ends may take this much of it. The rest is for holds, each of which stands for many ends.
_ENDS_SHARE = 0.9
# SQLite cannot open a store without room for the index of its log, which it deletes on closing.
_ROOM_TO_OPEN = 64 * 1024


class End(BaseModel):
    key: Key
    at: float
    actor: str | None
    reason: str


class HoldState(BaseModel):
    id: str
    # None once it is over.
    hold: Hold | None


class _Line(BaseModel):
    note: End | HoldState


class Spare:
    """A file of zeros, overwritten in place with one line of JSON for each note."""

    def __init__(self, store: Path) -> None:
        self._path = store.with_name(f"{store.name}.spare")
        self._used = 0

    def lend(self) -> None:
        """Before the store is opened, free what `reclaim` took."""
        with suppress(OSError):
            if self._path.stat().st_size > SIZE:
                os.truncate(self._path, SIZE)

    def reclaim(self) -> None:
        with suppress(OSError):
            self._grow(SIZE + _ROOM_TO_OPEN)

    def open(self) -> list[End | HoldState]:
        """What the last run noted, oldest first."""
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
        return notes

    def keep(self, note: End | HoldState) -> bool:
        """Say if it was written."""
        line = b"\n" + _Line(note=note).model_dump_json().encode()
        room = SIZE * _ENDS_SHARE if isinstance(note, End) else SIZE
        if self._used + len(line) > room or not self._write(line, self._used):
            return False
        self._used += len(line)
        return True

    def clear(self) -> None:
        if self._used and self._write(bytes(self._used), 0):
            self._used = 0

    def _write(self, data: bytes, offset: int) -> bool:
        with suppress(OSError), self._path.open("r+b", buffering=0) as file:
            return os.pwrite(file.fileno(), data, offset) == len(data)
        return False

    def _grow(self, size: int) -> None:
        if not self._path.exists():
            self._path.touch(mode=0o640)
        with self._path.open("ab") as file:
            # Real zeros, since a hole would take no room.
            file.write(bytes(max(0, size - file.tell())))
