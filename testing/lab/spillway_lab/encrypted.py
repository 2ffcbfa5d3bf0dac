"""Add `gsiftp://` to the lab: a server that logs its transfers, and the reporter that reads it."""

import sys
from collections.abc import Sequence
from pathlib import Path

from spillway_bridge.dtn import records
from spillway_bridge.dtn.sessions import OPTIONS
from spillway_lab import gridftp
from spillway_lab.detectors import Zeek
from spillway_lab.gsi import Authority
from spillway_lab.lab import DOWNLOADS, FOLDER, HERE, Lab
from spillway_lab.network import DTN, Host
from spillway_lab.processes import Daemon
from spillway_lab.requirements import LabError
from spillway_lab.zeek_logs import Row

SERVER_LOG = FOLDER / "gridftp-transfers.log"
TIMED_LOG = OPTIONS.replace("stdio", "stdio_ng")
POLICY = HERE / "encrypted.zeek"


class Encrypted(Zeek):
    """Switches a lab that runs `POLICY` to encrypted transfers.

    The demo uses it as a detector, which is Zeek with a reporter.
    """

    server: Daemon
    reporter: Daemon

    def __init__(self, lab: Lab, log_options: str = OPTIONS) -> None:
        super().__init__(lab)
        self.lab = lab
        self.authority = Authority(FOLDER / "gsi")
        self.server = lab.server
        self.restart_server(log_options)
        self.start_reporter()

    def serve(self, host: Host, options: str = "") -> Daemon:
        # The account has no shell, so the server must be told to accept it.
        options += " -allow-disabled-login"
        env = self.authority.environment("server")
        return self.lab.keep(gridftp.start_server(FOLDER, host, options, env))

    def restart_server(self, log_options: str) -> None:
        self.server.stop()
        self.server = self.serve(DTN, f"{log_options} -l {SERVER_LOG}")

    def start_reporter(self, *options: str, under: Sequence[str] = ()) -> None:
        """Start the reporter beside the switch, where it reaches the log and the controller."""
        command = "-m", "spillway_bridge", "dtn", "--log", SERVER_LOG, "--token-file", "dtn.token"
        self.reporter = self.lab.spawn("reporter", *under, sys.executable, *command, *options)
        self.wait_for_reporter()

    def wait_for_reporter(self) -> None:
        self.reporter.wait_until(
            "the reporter to join", lambda: self.reporter.output().endswith("from now on\n")
        )

    def copy(self, *arguments: object, ports: str = gridftp.DATA_PORTS) -> gridftp.Copy:
        return self.lab.copy(*arguments, ports=ports, env=self.authority.environment("user"))

    def download(
        self, source: Path, *options: str, ports: str = gridftp.DATA_PORTS
    ) -> gridftp.Copy:
        target = DOWNLOADS / source.name
        target.unlink(missing_ok=True)
        return self.copy(*options, url_of(source), f"file://{target}", ports=ports)

    def decided_at(self, row: Row) -> float:
        """Return when the server logged the transfer, so that the reporter's delay is included.

        Only `TIMED_LOG` has the time to a fraction of a second.
        """
        for line in SERVER_LOG.read_text().splitlines():
            record = records.parse(line, row["ts"])
            if record and record.kind is records.Kind.STARTED and record.text == row["path"]:
                return record.time
        raise LabError(f"{SERVER_LOG} does not show the transfer")


def url_of(path: Path, host: Host = DTN) -> str:
    return f"gsiftp://{host.ipv4}:{gridftp.PORT}{path}"
