"""A zeekctl plugin that starts, stops, watches and reports spillway-bridge.

It runs in zeekctl's Python, which may be 3.9, and so uses the standard library alone.
It is a single file, because zeekctl imports every module in this folder as a plugin.
"""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import ZeekControl.config
import ZeekControl.plugin
from ZeekControl.exceptions import ConfigurationError

_MAX_LOG_BYTES = 10_000_000
_STOP_TIMEOUT = 5.0
_KEEP_RUNNING = (
    'while :; do "$@"; echo "the bridge ended with status $?; restarting"; sleep 1; done'
)


class BridgeProcess:
    """Runs the bridge under a shell that restarts it.

    Both processes keep the pid file locked. The pid counts only while the file is locked, so a
    stale file can never get another process killed.
    """

    def __init__(self, spool: Path) -> None:
        self.log = spool / "spillway-bridge.log"
        self._pid_file = spool / "spillway-bridge.pid"

    def pid(self) -> int | None:
        with suppress(FileNotFoundError), self._pid_file.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return int(file.read())
        return None

    def start(self, command: list[str], env: dict[str, str]) -> None:
        if self.log.exists() and self.log.stat().st_size > _MAX_LOG_BYTES:
            self.log.replace(self.log.with_suffix(".log.old"))
        with self._pid_file.open("w") as pid_file, self.log.open("ab") as log:
            fcntl.flock(pid_file, fcntl.LOCK_EX)
            process = subprocess.Popen(
                ["sh", "-c", _KEEP_RUNNING, "spillway-bridge", *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.log.parent,
                env=env,
                pass_fds=[pid_file.fileno()],
                start_new_session=True,
            )
            pid_file.write(f"{process.pid}\n")

    def stop(self) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            if (pid := self.pid()) is not None:
                with suppress(ProcessLookupError):
                    os.killpg(pid, number)
            deadline = time.monotonic() + _STOP_TIMEOUT
            while self.pid() is not None and time.monotonic() < deadline:
                time.sleep(0.05)

    def last_log_lines(self, count: int) -> list[str]:
        if not self.log.exists():
            return []
        return self.log.read_text(errors="replace").splitlines()[-count:]


class Spillway(ZeekControl.plugin.Plugin):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(apiversion=1)

    def name(self) -> str:
        return "spillway"

    def pluginVersion(self) -> int:
        return 1

    def options(self) -> list[tuple[str, str, object, str]]:
        return [
            ("url", "string", "", "The controller's API. If empty, Zeek only logs its decisions."),
            ("token_file", "string", "", "A file with this cluster's token for the controller."),
            ("ca_file", "string", "", "A PEM file with the CA for https, if not the system's."),
            ("log_format", "string", "text", "How the bridge writes its log: text or json."),
            (
                "transport",
                "string",
                "websocket",
                "How the bridge reaches Zeek: websocket or broker.",
            ),
            ("port", "int", 27750, "The loopback port of the manager's WebSocket for the bridge."),
        ]

    def zeekctl_config(self) -> str:
        port = self.getOption("port") if self._transport == "websocket" else 0
        lines = [
            "@ifdef ( Spillway::Bridge::listen_port )",
            f"redef Spillway::Bridge::listen_port = {port}/tcp;",
            f"redef Spillway::Bridge::expected = {'T' if self.getOption('url') else 'F'};",
            # zeekctl loads this after the site's scripts, and `check` only parses.
            "const spillway_checked_by_zeekctl = Spillway::check_policies();",
            "@endif",
        ]
        if self._zeromq and self._manager.type == "standalone" and self.getOption("url"):
            # Zeek 8.0 runs ZeroMQ's proxy only on a manager, and no event is delivered without it.
            lines += [
                "@load policy/frameworks/cluster/backend/zeromq",
                "redef Cluster::Backend::ZeroMQ::run_proxy_thread = T;",
            ]
        return "\n".join(lines)

    def cmd_check_pre(self, nodes: list[Any]) -> None:
        # `deploy` runs this check before it stops anything, so a fault leaves the cluster running.
        if fault := self._fault():
            raise ConfigurationError(f"spillway: {fault}")

    def cmd_start_post(self, results: list[tuple[Any, ...]]) -> None:
        if any(node.name == self._manager.name and started for node, started, *_ in results):
            self._start()

    def cmd_stop_post(self, results: list[tuple[Any, ...]]) -> None:
        stopped = any(node.name == self._manager.name and done for node, done, *_ in results)
        if stopped and self._bridge.pid() is not None:
            self.message("stopping spillway-bridge ...")
            self._bridge.stop()

    def cmd_cron_post(self, arg: str, watch: bool) -> None:
        # Cron restarts nodes without running the hooks of `start`.
        watching = not arg and watch and ZeekControl.config.Config.cronenabled
        if watching and self.getOption("url") and self._manager.getExpectRunning():
            self._start()

    def cmd_status_post(self, nodes: list[Any]) -> None:
        if not any(node.name == self._manager.name for node in nodes):
            return
        if not self.getOption("url"):
            self.message("spillway-bridge: not configured (dry run)")
        elif (pid := self._bridge.pid()) is None:
            self.message("spillway-bridge: stopped")
        else:
            last_line = "".join(self._bridge.last_log_lines(1)) or "starting"
            self.message(f"spillway-bridge: running, pid {pid}: {last_line}")

    def cmd_diag_post(self, nodes: list[Any]) -> None:
        if any(node.name == self._manager.name for node in nodes):
            self.message("\n".join([f"==== {self._bridge.log}", *self._bridge.last_log_lines(30)]))

    @property
    def _transport(self) -> str:
        return str(self.getOption("transport")).lower()

    @property
    def _zeromq(self) -> bool:
        return str(self.getGlobalOption("ClusterBackend")).lower() == "zeromq"

    @property
    def _manager(self) -> Any:
        return next(node for node in self.nodes() if node.type in ("manager", "standalone"))

    @property
    def _bridge(self) -> BridgeProcess:
        return BridgeProcess(Path(self.getGlobalOption("SpoolDir")))

    def _start(self) -> None:
        if self._bridge.pid() is not None:
            return
        if fault := self._fault():
            self.error(f"spillway-bridge is not started: {fault}")
        elif not self.getOption("url"):
            self.message(
                "spillway.url is not set, so Spillway logs its decisions and shunts nothing"
            )
        else:
            self.message("starting spillway-bridge ...")
            self._bridge.start(self._command(), self._environment())

    def _command(self) -> list[str]:
        zeek = f"ws://127.0.0.1:{self.getOption('port')}"
        if self._transport == "broker":
            host = self._manager.addr
            # zeekctl assigns ports at install. A check before that can use any port.
            port = max(self._manager.getPort(), 1)
            zeek = f"broker://{f'[{host}]' if ':' in host else host}:{port}"
        python = Path(__file__).with_name("bridge-python").read_text().strip()
        options = ["--url", self.getOption("url"), "--token-file", self.getOption("token_file")]
        options += ["--log-format", self.getOption("log_format")]
        if ca_file := self.getOption("ca_file"):
            options += ["--ca-file", ca_file]
        return [python, "-P", "-m", "spillway_bridge", "--zeek", zeek, *options]

    def _environment(self) -> dict[str, str]:
        # An operator's SPILLWAY_CA_FILE would hide a missing option until cron starts the bridge.
        unwanted = ("PYTHON", "SPILLWAY_")
        env = {key: value for key, value in os.environ.items() if not key.startswith(unwanted)}
        if self._transport == "broker":
            env["PYTHONPATH"] = str(Path(self.getGlobalOption("LibDirInternal")))
        return env

    def _fault(self) -> str | None:
        """Returns what is wrong with the settings or the cluster layout, and how to fix it."""
        url, token_file = self.getOption("url"), self.getOption("token_file")
        types = {node.type for node in self.nodes()}
        if self._transport not in ("websocket", "broker"):
            return f"spillway.transport is {self._transport}; it must be websocket or broker"
        if not (isinstance(port := self.getOption("port"), int) and 0 < port < 65536):
            return f"spillway.port is {port}; it must be a number from 1 to 65535"
        if not url and not token_file:
            return None
        if not url or not Path(token_file).is_absolute():
            return "set both spillway.url and spillway.token_file, an absolute path, in zeekctl.cfg"
        if (ca_file := self.getOption("ca_file")) and not Path(ca_file).is_absolute():
            return f"spillway.ca_file is {ca_file}; it must be an absolute path"
        if self._zeromq and self._transport == "broker":
            return "spillway.transport = broker needs ClusterBackend = Broker; use websocket"
        if self._zeromq and "manager" in types and "logger" not in types:
            return "ClusterBackend = ZeroMQ needs a logger in node.cfg, or the manager would hang"
        try:
            check = subprocess.run(
                [*self._command(), "--check"],
                env=self._environment(),
                capture_output=True,
                text=True,
                check=False,
            )
        except OSError as error:
            return f"the bridge is not installed ({error}); install the package with zkg"
        last_line = check.stderr.strip().rpartition("\n")[2]
        return last_line.removeprefix("Error: ") if check.returncode else None
