"""Follow a log's lines as they are written, across rotation and truncation."""

import os
import stat
from collections.abc import Container, Iterator
from enum import Enum
from pathlib import Path
from typing import NamedTuple

# Globus cuts a record at 2,048 bytes, and stdio writes up to this many in one piece.
MAX_LINE = 4095
MAX_FILES = 16
_READ_SIZE = 64 * 1024
_MARK_SIZE = 256
# A server process may open the old file just before a rotation, and write a little later.
_LINGER = 10.0


class Gap(Enum):
    HUGE = "a line of the log is too long"
    TRUNCATED = "the log was truncated"
    DROPPED = "the log was rotated too often"


class Line(NamedTuple):
    # Tells the files apart.
    file: int
    content: bytes | Gap


class LogUnreadable(Exception):
    pass


class _File:
    def __init__(self, descriptor: int, number: int, *, from_end: bool) -> None:
        self.descriptor = descriptor
        self.number = number
        self.status = os.fstat(descriptor)
        self.current_at = 0.0
        self._offset = self.status.st_size if from_end else 0
        # The bytes before the offset. If they change, the file was cut, however it has grown since.
        size = min(self._offset, _MARK_SIZE)
        self._mark = os.pread(descriptor, size, self._offset - size)
        self._partial = b""
        self._skipping = self._mark[-1:] not in (b"", b"\n")
        self.drained = True

    def read(self) -> Iterator[bytes | Gap]:
        size = len(self._mark)
        data = os.pread(self.descriptor, size + _READ_SIZE, self._offset - size)
        if not data.startswith(self._mark):
            self._offset, self._mark, self._partial, self._skipping = 0, b"", b"", False
            self.drained = False
            yield Gap.TRUNCATED
            return
        self._offset += len(data) - size
        self._mark, self.drained = data[-_MARK_SIZE:], len(data) - size < _READ_SIZE
        *lines, self._partial = (self._partial + data[size:]).split(b"\n")
        for line in lines:
            if not self._skipping:
                yield line if len(line) <= MAX_LINE else Gap.HUGE
            self._skipping = False
        if len(self._partial) > MAX_LINE:
            if not self._skipping:
                yield Gap.HUGE
            self._partial, self._skipping = b"", True


class Tail:
    """Starts at the end. A rotated file is kept open, since its sessions go on writing to it."""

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
        """Whether the last `read` got all that there was."""
        return all(file.drained for file in self._files)

    def read(self, now: float, in_use: Container[int]) -> Iterator[Line]:
        """`in_use` are the files that live sessions write to."""
        try:
            self._notice_rotation(now)
            if len(self._files) > MAX_FILES:
                yield Line(self._drop(self._files[0]), Gap.DROPPED)
            # Newest first: the daemon tells of a session's end in an older file than the session.
            for file in self._files[::-1]:
                self._check_room(file.descriptor)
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
            self._check_room(descriptor)
            self._opened += 1
            self._files.append(_File(descriptor, self._opened, from_end=from_end))
        except (OSError, LogUnreadable):
            os.close(descriptor)
            raise
        return self._files[-1]

    def _check_room(self, descriptor: int) -> None:
        """A server that cannot write its log goes on serving, and only seems to be quiet."""
        disk = os.fstatvfs(descriptor)
        if disk.f_blocks and not disk.f_bavail:
            raise LogUnreadable(f"the file system of {self._path} is full, so records may be lost")

    def _unreadable(self, error: OSError) -> LogUnreadable:
        return LogUnreadable(
            f"cannot read {self._path}: {error.strerror}. "
            "--log must be the server's -l file, and readable by this account"
        )
