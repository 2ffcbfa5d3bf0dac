"""Read from /proc which files and TCP connections a server process has open."""

import os
import stat
import struct
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from pathlib import Path
from typing import NamedTuple

from spillway.api.reports import Connection
from spillway.api.values import IPAddress

_SOCKET = "socket:["
_TICKS = os.sysconf("SC_CLK_TCK")


class File(NamedTuple):
    descriptor: int
    # The path has no links in it, and starts from the process's own root.
    path: str


class Holdings(NamedTuple):
    """What a process has open at one moment."""

    files: frozenset[File]
    # The inode of the socket on descriptor 0, which is the control channel, or None.
    control: int | None
    # The inodes of the other sockets.
    sockets: frozenset[int]


class Process:
    """The methods raise `OSError` if the process may not be read, or closes what they read."""

    def __init__(self, pid: int) -> None:
        self._folder = Path(f"/proc/{pid}")

    def started(self) -> float | None:
        """Return when the process began, on `CLOCK_BOOTTIME`, or None if there is none."""
        try:
            fields = (self._folder / "stat").read_bytes().rpartition(b")")[2].split()
        except OSError:
            return None
        return int(fields[19]) / _TICKS

    def holdings(self) -> Holdings:
        root = str((self._folder / "root").readlink()).rstrip("/")
        links = {}
        for entry in (self._folder / "fd").iterdir():
            with suppress(FileNotFoundError):
                links[int(entry.name)] = str(entry.readlink())
        inodes = {
            n: int(to[len(_SOCKET) : -1]) for n, to in links.items() if to.startswith(_SOCKET)
        }
        files = (
            File(n, to.removeprefix(root)) for n, to in links.items() if to.startswith(f"{root}/")
        )
        return Holdings(frozenset(files), inodes.pop(0, None), frozenset(inodes.values()))

    def size_of(self, file: File) -> int | None:
        """Return the size of an open file, or None for a directory."""
        status = (self._folder / f"fd/{file.descriptor}").stat()
        return None if stat.S_ISDIR(status.st_mode) else status.st_size

    def writes(self, file: File) -> bool:
        """Return whether a file is open for writing. The link's own mode shows that."""
        return bool((self._folder / f"fd/{file.descriptor}").lstat().st_mode & stat.S_IWUSR)

    def connections(self, inodes: frozenset[int]) -> dict[int, Connection]:
        """Return those of the sockets that are TCP connections."""
        found = {}
        wanted = set(map(str, inodes))
        for table in (self._folder / "net").glob("tcp*"):
            for row in map(str.split, table.read_text().splitlines()):
                if row[9] in wanted and (remote := _end(row[2]))[1]:
                    local = _end(row[1])
                    found[int(row[9])] = Connection(
                        local_h=local[0], local_p=local[1], remote_h=remote[0], remote_p=remote[1]
                    )
        return found


def _end(text: str) -> tuple[IPAddress, int]:
    """Parse "ADDRESS:PORT", where the address is 32-bit words in the host's byte order."""
    words, port = text.split(":")
    numbers = [int(words[i : i + 8], 16) for i in range(0, len(words), 8)]
    address = ip_address(struct.pack(f"={len(numbers)}I", *numbers))
    mapped = address.ipv4_mapped if isinstance(address, IPv6Address) else None
    return mapped or address, int(port, 16)
