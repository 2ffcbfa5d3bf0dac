"""Find the conn.log files, and cut each into blocks of rows that have one layout.

DuckDB gets only these blocks. So it never sees a user's file name, which it would read as a
pattern, and a broken gzip file still gives the rows before the break.
"""

import codecs
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from spillway.explain.zeek_logs import (
    MAX_LINE_BYTES,
    READ_ERRORS,
    ZeekLogs,
    describe_read_error,
    open_log,
    unescape,
)

BLOCK_BYTES = 20_000_000
_PIECE_BYTES = 256_000
_HEAD_BYTES = 4096
_MAX_COLUMNS = 1000
_REQUIRED = ("ts", "id.orig_h", "id.resp_h", "id.resp_p", "proto")
_BYTE_COLUMN = re.compile(r"(orig|resp)_(ip_)?bytes")
_CONN_KEY = re.compile(rb'"((orig|resp)_(ip_)?bytes|conn_state)"')
_HEADER = re.compile(rb"#((set_)?separator|(empty|unset)_field|path|open|fields|types|close)\b")
_JSON_ROW = re.compile(rb"^[ \t]*\{", re.MULTILINE)


class NotAConnLog(Exception):
    """The message says why."""


@dataclass(frozen=True)
class Layout:
    """The header of TSV rows. The names of the columns have `_` for `.`."""

    columns: tuple[str, ...] = ()
    separator: str = "\t"
    unset: str = "-"


@dataclass(frozen=True)
class Block:
    path: Path
    first_line: int
    # This is whole lines of valid UTF-8, each of which ends in a line feed.
    text: bytes
    # This is None for JSON.
    layout: Layout | None

    def line_of(self, row: int) -> int:
        """Return the line number of a row, counted from 1. Empty lines are not rows."""
        lines = enumerate(self.text.split(b"\n"), self.first_line)
        return [n for n, line in lines if (line if self.layout else line.strip())][row - 1]


class ConnLogs:
    """The conn.log files of some folders, and the files that were named, whatever their names."""

    def __init__(self, places: Sequence[Path]) -> None:
        self._logs = ZeekLogs(place for place in places if place.is_dir())
        named = {place.resolve() for place in places if not place.is_dir()}
        self.paths: list[Path] = []
        self.size = 0
        alike: dict[bytes, list[Path]] = defaultdict(list)
        for path in sorted(named.union(self._logs.paths("conn"))):
            if path.exists() and not path.is_file():
                self.note(path, "it is not a regular file; save the log to one")
                continue
            try:
                with open_log(path) as file:
                    head = hashlib.sha256(file.read(_HEAD_BYTES)).digest()
            except READ_ERRORS:
                # Reading the file will report the cause.
                head = os.fsencode(path)
            if original := next((each for each in alike[head] if _same(each, path)), None):
                self.note(path, f"it was skipped, since it is a copy of {original}")
            else:
                alike[head].append(path)
                self.paths.append(path)
                self.size += _size(path)

    def note(self, path: Path, problem: str) -> None:
        self._logs.note(path, problem)

    def problems(self) -> list[str]:
        return self._logs.problems()

    def blocks(self, on_progress: Callable[[int], object]) -> Iterator[Block]:
        """Yield the blocks of every file. `on_progress` is told how much of `size` is read."""
        done = 0
        for path in self.paths:
            try:
                yield from _blocks(path, _texts(path, done, on_progress))
            except READ_ERRORS as error:
                self.note(path, describe_read_error(error))
            except NotAConnLog as error:
                self.note(path, str(error))
            done += _size(path)


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _same(one: Path, other: Path) -> bool:
    try:
        with open_log(one) as a, open_log(other) as b:
            while (piece := a.read(_PIECE_BYTES)) == b.read(_PIECE_BYTES):
                if not piece:
                    return True
    except READ_ERRORS:
        pass
    return False


def _texts(path: Path, done: int, on_progress: Callable[[int], object]) -> Iterator[bytes]:
    """Yield whole lines, about `BLOCK_BYTES` at a time. A read error comes after the last."""
    text, line_start = bytearray(), 0
    try:
        with open_log(path) as file:
            while piece := file.read1(_PIECE_BYTES):
                if end := piece.rfind(b"\n") + 1:
                    line_start = len(text) + end
                text += piece
                if len(text) - line_start > MAX_LINE_BYTES:
                    # What is left of the line cannot be a row, so it counts as damaged.
                    text[line_start:] = b"?"
                if line_start >= BLOCK_BYTES:
                    on_progress(done + os.lseek(file.fileno(), 0, os.SEEK_CUR))
                    whole = bytes(memoryview(text)[:line_start])
                    text, line_start = text[line_start:], 0
                    yield _tidy(whole)
            on_progress(done + os.lseek(file.fileno(), 0, os.SEEK_CUR))
    except READ_ERRORS:
        yield _tidy(bytes(text) + b"\n")
        raise
    yield _tidy(bytes(text) + b"\n")


def _tidy(text: bytes) -> bytes:
    if not text.isascii():
        text = text.replace(codecs.BOM_UTF8, b"").decode(errors="replace").encode()
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text


def _blocks(path: Path, texts: Iterator[bytes]) -> Iterator[Block]:
    layout, line, is_json = Layout(), 1, False
    for text in texts:
        for part in _split_at_headers(text):
            # Any other line that begins with `#` is a comment, unless it is among TSV rows.
            if _HEADER.match(part) or (part.startswith(b"#") and not layout.columns):
                layout = _read_header(part[1:-1].decode(), layout)
            elif not part.isspace():
                if layout.columns and not part.startswith(b'{"'):
                    yield Block(path, line, part, layout)
                else:
                    is_json = is_json or _check_json(part)
                    yield Block(path, line, part, None)
            line += part.count(b"\n")


def _split_at_headers(text: bytes) -> Iterator[bytes]:
    """Yield each line that begins with `#` by itself, and the lines between those together."""
    start, has_headers = 0, b"#" in text
    while start < len(text):
        ending = b"\n" if text.startswith(b"#", start) else b"\n#"
        end = (has_headers and text.find(ending, start) + 1) or len(text)
        yield text[start:end]
        start = end


def _read_header(line: str, layout: Layout) -> Layout:
    if line.startswith("separator "):
        separator = unescape(line.removeprefix("separator ").strip("\t").encode())
        if len(separator) != 1 or not separator.isascii() or separator in b"\0\r\n":
            raise NotAConnLog("its #separator is not one ASCII character")
        return replace(layout, separator=separator.decode())
    name, *values = line.rstrip(layout.separator).split(layout.separator)
    if name == "unset_field" and values:
        return replace(layout, unset=values[0])
    if name != "fields":
        return layout
    columns = tuple(value.strip().lower().replace(".", "_") for value in values)
    if missing := [each for each in _REQUIRED if each.replace(".", "_") not in columns]:
        raise NotAConnLog(f"it is not a conn.log, since it has no column {missing[0]}")
    if not any(map(_BYTE_COLUMN.fullmatch, columns)):
        raise NotAConnLog("it is not a conn.log, since it has no orig_bytes or orig_ip_bytes")
    if len(columns) > _MAX_COLUMNS:
        raise NotAConnLog(f"it has more than {_MAX_COLUMNS} columns")
    return replace(layout, columns=columns)


def _check_json(text: bytes) -> bool:
    if not _JSON_ROW.search(text):
        raise NotAConnLog(
            "it has no #fields line and no JSON row; a log must be UTF-8 text with one row on "
            "each line, or be gzipped and named *.gz"
        )
    if not _CONN_KEY.search(text):
        raise NotAConnLog("it is not a conn.log, since no row has conn_state or a count of bytes")
    return True
