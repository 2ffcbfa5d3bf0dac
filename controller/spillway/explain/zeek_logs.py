"""Find and read Zeek's logs: current or rotated, plain or gzipped, TSV or JSON."""

import codecs
import gzip
import io
import json
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
# A row by column, with `_` for `.` in the names. Unset columns are left out.
Row = Mapping[str, Any]

MAX_LINE_BYTES = 1_000_000
READ_ERRORS = (OSError, EOFError, zlib.error)
_MOST_PROBLEMS = 10
# The tools that rotate logs put a date or a time between the log's name and its extension, or
# a number after both.
_NAME = re.compile(
    r"(spillway|spillway_status|conn)(?:[._-]+\d.*)?\.(?:log|json)(?:[._-]\d[\d_-]*)?(\.\w+)?"
)
_ESCAPE = re.compile(rb"\\(\\|x[0-9a-fA-F]{2})")
_YEAR_5000 = 1e11
# The one column that is read as a list.
_LIST = "policies"


class Only(NamedTuple):
    """Selects rows by a column that needs no escapes. The others are skipped unparsed."""

    column: str
    values: Collection[str]


class ZeekLogs:
    """The logs in some files and folders. Whatever cannot be read is noted, and skipped."""

    def __init__(
        self, places: Iterable[Path], on_read: Callable[[Path], object] = lambda _: None
    ) -> None:
        self._on_read = on_read
        self._problems: dict[Path, str] = {}
        self._starts: dict[Path, float | None] = {}
        self._files: dict[str, set[Path]] = defaultdict(set)
        for path in (each for place in places for each in self._walk(place)):
            if named := _NAME.fullmatch(path.name.lower()):
                if named[2] in (None, ".gz"):
                    self._files[named[1]].add(path.resolve())
                else:
                    self._problems[path] = "only plain and gzipped logs can be read"

    def has(self, log: str) -> bool:
        return bool(self._files[log])

    def paths(self, log: str) -> list[Path]:
        return sorted(self._files[log])

    def note(self, path: Path, problem: str) -> None:
        self._problems[path] = problem

    def problems(self) -> list[str]:
        found = [f"{path}: {problem}" for path, problem in sorted(self._problems.items())]
        more = len(found) - _MOST_PROBLEMS
        return found[:_MOST_PROBLEMS] + [f"{more} more files have problems."] * (more > 0)

    def newest_start(self) -> float | None:
        """Return the time of the first row in the newest file of Spillway's own logs."""
        starts = map(self._start, self._files["spillway"] | self._files["spillway_status"])
        return max((start for start in starts if start is not None), default=None)

    def files(self, log: str, since: float, until: float) -> list[Path]:
        """Return the files that may have rows of this span, oldest first."""
        starts = {path: self._start(path) for path in self._files[log] if _changed(path, since)}
        wanted = [(at, path) for path, at in starts.items() if at is not None and at <= until]
        return [path for _, path in sorted(wanted)]

    def read(self, path: Path, parse: Callable[[Row], T], only: Only | None = None) -> Iterator[T]:
        """Yield a file's rows as `parse` returns them. A row that it fails on counts as damaged."""
        self._on_read(path)
        damaged, first = 0, ""
        try:
            with io.BufferedReader(open_log(path)) as file:
                decoder = _Decoder(only)
                for number, line in enumerate(iter(partial(file.readline, MAX_LINE_BYTES), b""), 1):
                    try:
                        if (row := decoder.decode(line)) is not None:
                            yield parse(row)
                    except (ValueError, KeyError, TypeError, RecursionError) as error:
                        # Zeek may be in the middle of writing the last line.
                        if line.endswith(b"\n"):
                            damaged, first = damaged + 1, first or _describe(number, error)
                            self._problems[path] = f"damaged lines were skipped: {damaged}; {first}"
        except READ_ERRORS as error:
            self._problems[path] = describe_read_error(error)

    def _start(self, path: Path) -> float | None:
        if path not in self._starts:
            self._starts[path] = next(self.read(path, lambda row: parse_time(row["ts"])), None)
        return self._starts[path]

    def _walk(self, place: Path) -> Iterator[Path]:
        if not place.is_dir():
            if not _NAME.fullmatch(place.name.lower()):
                self._problems[place] = "its name is not that of a spillway or conn log"
            yield place
            return
        seen = set[str]()
        # zeekctl's folder `current` is a symbolic link.
        for folder, below, names in os.walk(place, onerror=self._unlisted, followlinks=True):
            if (real := os.path.realpath(folder)) in seen:
                below.clear()
            seen.add(real)
            ours = (name for name in names if name.lower().startswith(("spill", "conn")))
            yield from (Path(folder, name) for name in ours)

    def _unlisted(self, error: OSError) -> None:
        self._problems[Path(error.filename)] = f"it cannot be listed: {error.strerror}"


def parse_time(value: str | float) -> float:
    """Read a time in any form that Zeek writes: seconds, milliseconds or ISO 8601."""
    if isinstance(value, str) and "T" in value:
        return datetime.fromisoformat(value).timestamp()
    if not 0 <= (number := float(value)) < _YEAR_5000 * 1000:
        raise ValueError(f"{number} is not a time")
    return number / 1000 if number > _YEAR_5000 else number


def describe_read_error(error: Exception) -> str:
    return f"it could not be read to its end: {getattr(error, 'strerror', None) or error}"


def _describe(number: int, error: Exception) -> str:
    why = f"it has no column {error}" if isinstance(error, KeyError) else str(error)[:200]
    return f"the first is line {number}: {why}"


def _changed(path: Path, since: float) -> bool:
    try:
        return path.stat().st_mtime >= since
    except OSError:
        # Reading the file will report the cause.
        return True


def open_log(path: Path) -> io.BufferedIOBase:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


class _Decoder:
    """Turns the lines of one file into rows. It remembers the last TSV header."""

    def __init__(self, only: Only | None) -> None:
        self._only = only
        self._separator = b"\t"
        self._header = {b"set_separator": b",", b"unset_field": b"-", b"empty_field": b"(empty)"}
        self._columns: list[str] = []
        self._position = 0
        if only:
            self._wanted = {value.encode() for value in only.values}
            name = only.column.replace("_", "[._]")
            self._in_json = re.compile(rf'"{name}":\s*"([^"]*)"'.encode())

    def decode(self, line: bytes) -> Row | None:
        if not (line := line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")):
            return None
        if line.startswith(b"{"):
            return self._json(line)
        if line.startswith(b"#"):
            self._read_header(line[1:])
            return None
        return self._tsv(line)

    def _json(self, line: bytes) -> Row | None:
        if self._only and (found := self._in_json.search(line)) and found[1] not in self._wanted:
            return None
        row = json.loads(line.decode(errors="backslashreplace"), strict=False)
        return {name.replace(".", "_"): value for name, value in row.items() if value is not None}

    def _read_header(self, line: bytes) -> None:
        if line.startswith(b"separator "):
            self._separator = unescape(line.removeprefix(b"separator "))
            return
        name, _, value = line.partition(self._separator)
        if name in self._header:
            self._header[name] = value
        elif name == b"fields":
            self._columns = value.decode().replace(".", "_").split(self._separator.decode())
            self._position = self._columns.index(self._only.column) if self._only else 0

    def _tsv(self, line: bytes) -> Row | None:
        if not self._columns:
            raise ValueError("it is not JSON, and no #fields line comes before it")
        cells = line.split(self._separator)
        if len(cells) != len(self._columns):
            raise ValueError(
                f"it has {len(cells)} columns, and the header has {len(self._columns)}"
            )
        if self._only and cells[self._position] not in self._wanted:
            return None
        absent = (self._header[b"unset_field"], self._header[b"empty_field"])
        text = _text if b"\\" in line or not line.isascii() else bytes.decode
        pairs = zip(self._columns, cells, strict=True)
        row: dict[str, Any] = {name: text(cell) for name, cell in pairs if cell not in absent}
        if _LIST in row:
            members = cells[self._columns.index(_LIST)].split(self._header[b"set_separator"])
            row[_LIST] = [text(member) for member in members]
        return row


def unescape(cell: bytes) -> bytes:
    return _ESCAPE.sub(lambda m: b"\\" if m[1] == b"\\" else bytes([int(m[1][1:], 16)]), cell)


def _text(cell: bytes) -> str:
    return unescape(cell).decode(errors="backslashreplace")
