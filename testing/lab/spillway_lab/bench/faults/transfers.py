"""GridFTP downloads that Zeek's policy allows, read slowly so that faults fall within them."""

import ftplib
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from spillway_lab import gridftp
from spillway_lab.lab import ALLOWED
from spillway_lab.network import DTN, REMOTE
from spillway_lab.sockets import make_socket, on_host

_CHUNK, _PAUSE = 32768, 0.05
_SHORT_BYTES = 30 * _CHUNK
# TCP backs off while the switch is away, so a connection gets a long time to recover.
_TIMEOUT = 60.0


@dataclass
class TransferStats:
    completed: int = 0
    broken: int = 0
    corrupt: int = 0
    bytes: int = 0
    longest_pause_s: float = 0.0


def one_long(stats: TransferStats, stopped: Callable[[], bool]) -> None:
    """Download over one connection for the whole run, unless it breaks.

    The file is sparse, and too large ever to finish.
    """
    source = ALLOWED / "endless"
    with source.open("wb") as file:
        file.truncate(1 << 40)
    _repeat(source, lambda _at, chunk: not chunk.strip(b"\0"), stats, stopped)


def many_short(stats: TransferStats, stopped: Callable[[], bool]) -> None:
    """Download a small file again and again, so that Zeek keeps requesting and ending bypasses."""
    source = gridftp.make_file(ALLOWED / "short", _SHORT_BYTES)
    content = source.read_bytes()
    _repeat(source, lambda at, chunk: content[at : at + len(chunk)] == chunk, stats, stopped)


def _repeat(
    source: Path,
    is_right: Callable[[int, bytes], bool],
    stats: TransferStats,
    stopped: Callable[[], bool],
) -> None:
    while not stopped():
        received, whole, last = 0, True, monotonic()
        try:
            for chunk in _download(source):
                whole &= is_right(received, chunk)
                received += len(chunk)
                stats.bytes += len(chunk)
                stats.longest_pause_s = max(stats.longest_pause_s, round(monotonic() - last, 1))
                last = monotonic()
                if stopped():
                    break
                time.sleep(_PAUSE)
            else:
                whole &= received == source.stat().st_size
                stats.completed += whole
        except ftplib.all_errors:
            stats.broken += 1
            time.sleep(1)
        stats.corrupt += not whole


def _download(source: Path) -> Iterator[bytes]:
    with closing(ftplib.FTP(timeout=_TIMEOUT)) as control:
        with on_host(REMOTE.name):
            control.connect(DTN.ipv4, gridftp.PORT)
        control.login()
        control.voidcmd("TYPE I")
        with make_socket(REMOTE, REMOTE.ipv4) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2 * _CHUNK)
            listener.settimeout(_TIMEOUT)
            listener.listen()
            control.sendport(*listener.getsockname())
            control.sendcmd(f"RETR {source}")
            data, _ = listener.accept()
        with data:
            data.settimeout(_TIMEOUT)
            while chunk := data.recv(_CHUNK):
                yield chunk
        control.voidresp()
        control.quit()
