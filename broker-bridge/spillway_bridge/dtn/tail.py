"""Follow a log's lines as they are written, across rotation and truncation."""

import os
import stat
from collections.abc import Container, Iterator
from enum import Enum
from pathlib import Path
from typing import NamedTuple

# Globus truncates a record at 2,048 bytes, and stdio writes up to this many bytes in one piece.
MAX_LINE = 4095
MAX_FILES = 16
_READ_SIZE = 64 * 1024
_COMPARED_BYTES = 256
# A rotated file stays open for at least this long. A server process may open it just before the
# rotation, and write a little later.
_LINGER = 10.0


class Gap(Enum):
    """A reason why lines of the log were lost."""

    LINE_TOO_LONG = "a line of the log is too long"
    TRUNCATED = "the log was truncated"
    DROPPED = "the log was rotated too often"


class Line(NamedTuple):
    # Each file that is opened gets a new number.
    file: int
    content: bytes | Gap


class LogUnreadable(Exception):
    """The log cannot be followed. The message tells the operator why."""


class _File:
    def __init__(self, descriptor: int, number: int, *, from_end: bool) -> None:
        self.descriptor = descriptor
        self.number = number
        self.status = os.fstat(descriptor)
        self.current_at = 0.0
        self._offset = self.status.st_size if from_end else 0
        # These are the bytes just before the offset. If they change, the file was truncated, even
        # if it has grown again since.
        size = min(self._offset, _COMPARED_BYTES)
        self._last_bytes = os.pread(descriptor, size, self._offset - size)
        self._partial = b""
        self._skipping = self._last_bytes[-1:] not in (b"", b"\n")
        self.drained = True

    def read(self) -> Iterator[bytes | Gap]:
        size = len(self._last_bytes)
        data = os.pread(self.descriptor, size + _READ_SIZE, self._offset - size)
        if not data.startswith(self._last_bytes):
            self._offset, self._last_bytes, self._partial, self._skipping = 0, b"", b"", False
            self.drained = False
            yield Gap.TRUNCATED
            return
        self._offset += len(data) - size
        self._last_bytes, self.drained = data[-_COMPARED_BYTES:], len(data) - size < _READ_SIZE
        *lines, self._partial = (self._partial + data[size:]).split(b"\n")
        for line in lines:
            if not self._skipping:
                yield line if len(line) <= MAX_LINE else Gap.LINE_TOO_LONG
            self._skipping = False
        if len(self._partial) > MAX_LINE:
            if not self._skipping:
                yield Gap.LINE_TOO_LONG
            self._partial, self._skipping = b"", True


class Tail:
    """Follows a log from its current end.

    A rotated file stays open, because the sessions that began in it go on writing to it.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._files: list[_File] = []
        self._opened = 0
        try:
            self._open(from_end=True)
        except OSError as error:
            raise self._unreadable(error) from None

    @property
    def drained(self) -> bool:
        """Return whether the last `read` reached the end of every file."""
        return all(file.drained for file in self._files)

    def read(self, now: float, in_use: Container[int]) -> Iterator[Line]:
        """Yield the new lines.

        `in_use` has the numbers of the files that live sessions write to.
        """
        try:
            self._notice_rotation(now)
            if len(self._files) > MAX_FILES:
                yield Line(self._drop(self._files[0]), Gap.DROPPED)
            # Read the newest file first. The daemon logs the end of a session in an older file than
            # the one that the session writes to.
            for file in self._files[::-1]:
                self._check_disk_space(file.descriptor)
                yield from (Line(file.number, content) for content in file.read())
                if now - file.current_at > _LINGER and file.number not in in_use:
                    self._drop(file)
        except OSError as error:
            raise self._unreadable(error) from None

    def close(self) -> None:
        while self._files:
            self._drop(self._files[0])

    def _drop(self, file: _File) -> int:
        self._files.remove(file)
        os.close(file.descriptor)
        return file.number

    def _notice_rotation(self, now: float) -> None:
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return
        known = (file for file in self._files if os.path.samestat(file.status, status))
        (next(known, None) or self._open(from_end=False)).current_at = now

    def _open(self, *, from_end: bool) -> _File:
        descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise LogUnreadable(f"{self._path} is not a plain file; give the server's -l file")
            self._check_disk_space(descriptor)
            self._opened += 1
            self._files.append(_File(descriptor, self._opened, from_end=from_end))
        except (OSError, LogUnreadable):
            os.close(descriptor)
            raise
        return self._files[-1]

    def _check_disk_space(self, descriptor: int) -> None:
        """Raise if the disk is full.

        A server that cannot write its log goes on serving, and would look idle.
        """
        disk = os.fstatvfs(descriptor)
        if disk.f_blocks and not disk.f_bavail:
            raise LogUnreadable(f"the file system of {self._path} is full, so records may be lost")

    def _unreadable(self, error: OSError) -> LogUnreadable:
        return LogUnreadable(
            f"cannot read {self._path}: {error.strerror}. "
            "--log must be the server's -l file, and readable by this account"
        )
