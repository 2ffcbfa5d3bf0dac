"""Run a Globus GridFTP server on the data transfer node, and clients on the remote host."""

import hashlib
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from spillway_lab.network import DTN, REMOTE, Host
from spillway_lab.processes import Daemon, run, wait_for
from spillway_lab.requirements import LabError

PORT = 2811
DATA_PORTS = "50000,51000"
# policy.nft marks the first half of the data ports, and not the second.
MARKED_PORTS, UNMARKED_PORTS = "50000,50499", "50500,51000"
_PORT_RANGE = "GLOBUS_TCP_PORT_RANGE"
_EXPORT = Path("/srv")


def without_dns(folder: Path) -> tuple[str | Path, ...]:
    """Return a wrapper for a command on one of the hosts. The lab has no DNS to wait for."""
    names = folder / "nsswitch.conf"
    names.write_text("passwd: files\ngroup: files\nhosts: files\n")
    return "sh", "-c", 'mount --bind "$0" /etc/nsswitch.conf && exec "$@"', names


def exported(path: Path, folder: Path) -> Path:
    """Return the name that a file of the lab's data has on the server alone."""
    return _EXPORT / path.relative_to(folder / "data")


def start_server(
    folder: Path, host: Host = DTN, options: str = "", env: Mapping[str, str] | None = None
) -> Daemon:
    options += f" -port {PORT} -allow-anonymous -anonymous-user nobody -disable-usage-stats"
    # Without this option, the server answers PASV with 127.0.0.1.
    options += f" -data-interface {host.ipv4}"
    # Without a config file of its own, the server would read the host's from /etc.
    config = folder / "gridftp.conf"
    config.touch()
    # The server also has the lab's data under the name that the shipped policies use.
    (folder / "data").mkdir(exist_ok=True)
    export = "sh", "-c", f'mount --bind "$0" {_EXPORT} && exec "$@"', folder / "data"
    command = [*without_dns(folder), *export, "globus-gridftp-server", "-c", config]
    command += options.split()
    env = {_PORT_RANGE: DATA_PORTS, **(env or {})}
    server = Daemon(folder / "gridftp.log", command, host=host.name, env=env)
    server.wait_until(
        "the GridFTP server", lambda: run("ss", "-Htln", f"sport = {PORT}", host=host.name)
    )
    return server


def url_of(path: Path, *, ipv6: bool = False) -> str:
    return f"ftp://{f'[{DTN.ipv6}]' if ipv6 else DTN.ipv4}:{PORT}{path}"


def make_file(path: Path, size: int) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(os.urandom(size))
    return path


def same_checksum(first: Path, second: Path) -> bool:
    with first.open("rb") as a, second.open("rb") as b:
        return (
            hashlib.file_digest(a, "sha256").digest() == hashlib.file_digest(b, "sha256").digest()
        )


class Copy:
    """A running `globus-url-copy`."""

    def __init__(
        self, log: Path, arguments: Sequence[object], ports: str, env: Mapping[str, str]
    ) -> None:
        self._started = time.monotonic()
        self._ended: float | None = None
        command = ["globus-url-copy", *arguments]
        self.client = Daemon(log, command, host=REMOTE.name, env={_PORT_RANGE: ports, **env})

    @property
    def seconds(self) -> float:
        return (self._ended or time.monotonic()) - self._started

    def done(self) -> bool:
        """Return whether the copy has finished. Raise `LabError` if it has failed."""
        if self.client.process.poll():
            raise LabError(f"globus-url-copy failed: {self.client.output().strip()}")
        if self._ended is None and self.client.process.returncode == 0:
            self._ended = time.monotonic()
        return self._ended is not None

    def wait(self, timeout: float = 60.0) -> None:
        wait_for("globus-url-copy to finish", self.done, timeout)

    def stop(self) -> None:
        self.client.stop()
