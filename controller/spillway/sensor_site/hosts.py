"""Run the sensor agent on a host of node.cfg.

Another host is reached as zeekctl reaches it, by ssh. It gets a copy of this Python environment by
rsync, and its agent reaches the controller through the ssh connection.
"""

import shlex
import subprocess
import sys
from pathlib import Path

from pydantic import BaseModel

_SSH = "ssh -o BatchMode=yes -o LogLevel=error -o ConnectTimeout=10 -o ServerAliveInterval=5"
_AGENT = sys.executable, "-P", "-m", "spillway_sensor"
_SSH_FAILED = 255
_TIMEOUT = 600
# The packet sources that read what the kernel has received, and so come after XDP.
_SOURCES = "", "pcap", "af_packet", "pf_ring"


class HostError(Exception):
    """The agent cannot run on a host."""


class HostAway(HostError):
    """The host cannot be reached."""


def interface_of(spec: str) -> str:
    """Return the interface that node.cfg names, as in af_packet::eth1."""
    source, _, name = spec.rpartition("::")
    if source not in _SOURCES or ":" in name:
        raise HostError(
            f"node.cfg: {spec} takes its packets past the kernel, where XDP cannot drop them; "
            "use af_packet or libpcap"
        )
    return name


class Host(BaseModel):
    name: str
    # This is None for zeekctl's own host.
    address: str | None
    interfaces: list[str]

    @property
    def client(self) -> str:
        return f"sensor-{self.name}"

    def agent_command(self, token: Path, port: int, log_format: str) -> list[str]:
        """Return the command that runs the agent until the controller or the host is lost."""
        options = ["--url", f"http://127.0.0.1:{port}", "--log-format", log_format]
        if self.address is None:
            return [*_AGENT, "run", *options, "--token-file", str(token), "--", *self.interfaces]
        # The token goes through standard input, so that it is in no file or command line there.
        with_token = 'read -r SPILLWAY_TOKEN && export SPILLWAY_TOKEN && exec "$@"', "sh"
        agent = ["sh", "-c", *with_token, *_AGENT, "run", *options, "--once", "--"]
        tunnel = f"-o ExitOnForwardFailure=yes -R 127.0.0.1:{port}:127.0.0.1:{port}"
        line = self._by_ssh([*agent, *self.interfaces], tunnel)
        return ["sh", "-c", f"{line} <{shlex.quote(str(token))}"]

    def call(self, action: str) -> None:
        """Run the agent's `check` or `detach`, or raise `HostError`."""
        command = [*_AGENT, action, "--", *self.interfaces]
        try:
            done = subprocess.run(
                command if self.address is None else ["sh", "-c", self._by_ssh(command)],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=_TIMEOUT,
            )
        except subprocess.TimeoutExpired:
            raise HostAway(f"{self.name} did not answer within {_TIMEOUT} s") from None
        if done.returncode:
            why = " ".join(done.stderr.strip().splitlines()[-3:]).removeprefix("Error: ")
            kind = HostAway if done.returncode == _SSH_FAILED else HostError
            raise kind(f"on {self.name}: {why}")

    def _by_ssh(self, command: list[str], options: str = "") -> str:
        assert self.address is not None
        if sys.prefix == sys.base_prefix:
            raise HostError(f"{sys.prefix} is no Python environment of Spillway's own to copy")
        target = f"[{self.address}]:/" if ":" in self.address else f"{self.address}:/"
        copy = ["rsync", "-rRlpt", "--no-implied-dirs", "--delete", "--exclude=__pycache__"]
        copy += ["--rsh", _SSH, sys.prefix, target]
        remote = shlex.join([self.address, shlex.join(command)])
        return f"{shlex.join(copy)} </dev/null && exec {_SSH} {options} {remote}"
