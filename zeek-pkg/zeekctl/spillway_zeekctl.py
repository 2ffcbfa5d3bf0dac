"""A zeekctl plugin that starts, stops, watches and reports Spillway's programs.

These are the bridge and, on a sensor-only site, a controller and each sensor's agent.
It runs in zeekctl's Python, which may be 3.9, and so uses the standard library alone.
It is a single file, because zeekctl imports every module in this folder as a plugin.
"""

from __future__ import annotations

import fcntl
import json
import os
import signal
import socket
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
_START_TIMEOUT = 30.0
# The pause before a restart doubles, up to 16 s, while a program keeps ending within a minute.
_KEEP_RUNNING = """pause=1
while :; do
    began=$(date +%s)
    "$@"
    echo "$0 ended with status $?; restarting"
    [ $(($(date +%s) - began)) -lt 60 ] || pause=1
    sleep $pause
    [ $pause -ge 16 ] || pause=$((2 * pause))
done"""


class Program:
    """Runs one program under a shell that restarts it.

    Both processes keep the pid file locked. The pid counts only while the file is locked, so a
    stale file can never get another process killed.
    """

    def __init__(self, spool: Path, name: str) -> None:
        self.name = name
        self.log = spool / f"{name}.log"
        self._pid_file = spool / f"{name}.pid"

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
                ["sh", "-c", _KEEP_RUNNING, self.name, *command],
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
        self._pid_file.unlink(missing_ok=True)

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
            ("sensor_only", "bool", False, "Shunt on the sensors with XDP, and use no switch."),
            ("api_port", "int", 8653, "The loopback port of a sensor-only site's controller."),
            ("url", "string", "", "The controller's API. If empty, Zeek only logs its decisions."),
            ("token_file", "string", "", "A file with this cluster's token for the controller."),
            ("ca_file", "string", "", "A PEM file with the CA for https, if not the system's."),
            ("log_format", "string", "text", "How the programs write their logs: text or json."),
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
            f"redef Spillway::Bridge::expected = {'T' if self._url else 'F'};",
            # zeekctl loads this after the site's scripts, and `check` only parses.
            "const spillway_checked_by_zeekctl = Spillway::check_policies();",
            "@endif",
        ]
        if self._zeromq and self._manager.type == "standalone" and self._url:
            # Zeek 8.0 runs ZeroMQ's proxy only on a manager, and no event is delivered without it.
            lines += [
                "@load policy/frameworks/cluster/backend/zeromq",
                "redef Cluster::Backend::ZeroMQ::run_proxy_thread = T;",
            ]
        return "\n".join(lines)

    def cmd_check_pre(self, nodes: list[Any]) -> None:
        # `deploy` runs this check before it stops anything, so a fault leaves the cluster running.
        self._check_settings()
        if self._sensor_only:
            self._call_sensor_site("check")

    def cmd_start_post(self, results: list[tuple[Any, ...]]) -> None:
        if any(node.name == self._manager.name and started for node, started, *_ in results):
            self._start()

    def cmd_stop_post(self, results: list[tuple[Any, ...]]) -> None:
        stopped = any(node.name == self._manager.name and done for node, done, *_ in results)
        if stopped:
            # The controller is last, since the others would complain of its loss.
            for program in sorted(self._programs(), key=lambda each: "controller" in each.name):
                self.message(f"stopping {program.name} ...")
                program.stop()

    def cmd_cron_post(self, arg: str, watch: bool) -> None:
        # Cron restarts nodes without running the hooks of `start`.
        watching = not arg and watch and ZeekControl.config.Config.cronenabled
        if watching and self._url and self._manager.getExpectRunning():
            self._start()

    def cmd_status_post(self, nodes: list[Any]) -> None:
        if not any(node.name == self._manager.name for node in nodes):
            return
        if not self._url:
            self.message("spillway-bridge: not configured (dry run)")
        elif not self._programs():
            self.message("spillway-bridge: stopped")
        for program in self._programs():
            last_line = "".join(program.last_log_lines(1)) or "starting"
            if "; restarting" in last_line:
                self.message(f"{program.name}: failing: {program.last_log_lines(2)[0]}")
            elif (pid := program.pid()) is None:
                self.message(f"{program.name}: stopped")
            else:
                self.message(f"{program.name}: running, pid {pid}: {last_line}")

    def cmd_diag_post(self, nodes: list[Any]) -> None:
        if any(node.name == self._manager.name for node in nodes):
            for program in self._programs(".log"):
                self.message("\n".join([f"==== {program.log}", *program.last_log_lines(30)]))

    @property
    def _sensor_only(self) -> bool:
        return bool(self.getOption("sensor_only"))

    @property
    def _url(self) -> str:
        own = f"http://127.0.0.1:{self.getOption('api_port')}"
        return own if self._sensor_only else str(self.getOption("url"))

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
    def _spool(self) -> Path:
        return Path(self.getGlobalOption("SpoolDir"))

    @property
    def _python(self) -> str:
        return Path(__file__).with_name("programs-python").read_text().strip()

    def _programs(self, suffix: str = ".pid") -> list[Program]:
        """Returns the programs that have been started and not stopped, or that have a log."""
        files = sorted(self._spool.glob(f"spillway-*{suffix}"))
        return [Program(self._spool, file.stem) for file in files]

    def _start(self) -> None:
        if self._programs() and all(each.pid() for each in self._programs()):
            return
        try:
            self._check_settings()
            commands = {}
            # A site that is no longer sensor-only still has filters to take off.
            if self._sensor_only or (self._spool / "spillway").exists():
                commands = json.loads(self._call_sensor_site("prepare"))
        except ConfigurationError as error:
            self.error(f"{error}; its programs are not started")
            return
        if not self._url:
            self.message(
                "neither spillway.sensor_only nor spillway.url is set, "
                "so Spillway logs its decisions and shunts nothing"
            )
            return
        commands["bridge"] = [self._python, "-P", "-m", "spillway_bridge", *self._bridge_options()]
        if self._sensor_only:
            commands["bridge"] += ["--token-file", str(self._spool / "spillway/zeek.token")]
        for name, command in commands.items():
            if (program := Program(self._spool, f"spillway-{name}")).pid() is None:
                self.message(f"starting {program.name} ...")
                program.start(command, self._environment())
                if name == "controller":
                    self._wait_for_controller(program)

    def _wait_for_controller(self, controller: Program) -> None:
        deadline = time.monotonic() + _START_TIMEOUT
        while not self._is_listening():
            if time.monotonic() > deadline:
                self.error(f"{controller.name} has not started; see {controller.log}")
                return
            time.sleep(0.1)

    def _is_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.getOption("api_port"))) == 0

    def _call_sensor_site(self, action: str) -> str:
        """Returns what a command of spillway.sensor_site prints, or raises `ConfigurationError`."""
        hosts: dict[str | None, dict[str, Any]] = {}
        for node in self.nodes() if self._sensor_only else []:
            if node.type in ("worker", "standalone") and node.interface:
                address = None if node.addr in ZeekControl.config.Config.localaddrs else node.addr
                host = {"name": node.host, "address": address, "interfaces": []}
                hosts.setdefault(address, host)["interfaces"].append(node.interface)
        site = {
            "folder": str(self._spool / "spillway"),
            "networks": self.getGlobalOption("LocalNetsCfg"),
            "port": self.getOption("api_port"),
            "log_format": self.getOption("log_format"),
            "hosts": list(hosts.values()),
        }
        return self._call("spillway.sensor_site", action, json.dumps(site))

    def _call(self, module: str, *arguments: str, **variables: str) -> str:
        """Runs one of the package's programs, and passes on its warnings or raises its error."""
        try:
            done = subprocess.run(
                [self._python, "-P", "-m", module, *arguments],
                env={**self._environment(), **variables},
                capture_output=True,
                text=True,
                check=False,
            )
        except OSError as error:
            why = f"its programs are not installed ({error}); install the package with zkg"
            raise ConfigurationError(f"spillway: {why}") from None
        if done.returncode:
            last_line = done.stderr.strip().rpartition("\n")[2]
            raise ConfigurationError(f"spillway: {last_line.removeprefix('Error: ')}")
        for warning in done.stderr.splitlines():
            self.message(f"Warning: spillway: {warning}")
        return done.stdout

    def _bridge_options(self) -> list[str]:
        zeek = f"ws://127.0.0.1:{self.getOption('port')}"
        if self._transport == "broker":
            host = self._manager.addr
            # zeekctl assigns ports at install. A check before that can use any port.
            port = max(self._manager.getPort(), 1)
            zeek = f"broker://{f'[{host}]' if ':' in host else host}:{port}"
        options = ["--zeek", zeek, "--url", self._url, "--log-format", self.getOption("log_format")]
        if token_file := self.getOption("token_file"):
            options += ["--token-file", token_file]
        if ca_file := self.getOption("ca_file"):
            options += ["--ca-file", ca_file]
        return options

    def _environment(self) -> dict[str, str]:
        # An operator's SPILLWAY_CA_FILE would hide a missing option until cron starts the bridge.
        unwanted = ("PYTHON", "SPILLWAY_")
        env = {key: value for key, value in os.environ.items() if not key.startswith(unwanted)}
        if self._transport == "broker":
            env["PYTHONPATH"] = str(Path(self.getGlobalOption("LibDirInternal")))
        return env

    def _check_settings(self) -> None:
        if fault := self._fault():
            raise ConfigurationError(f"spillway: {fault}")
        if self._url:
            # A sensor-only site has no token until its first start, so the check gets a sample.
            self._call(
                "spillway_bridge", *self._bridge_options(), "--check", SPILLWAY_TOKEN=16 * "x"
            )

    def _fault(self) -> str | None:
        """Returns what is wrong with the settings or the cluster layout, and how to fix it."""
        url, token_file = self.getOption("url"), self.getOption("token_file")
        types = {node.type for node in self.nodes()}
        if self._transport not in ("websocket", "broker"):
            return f"spillway.transport is {self._transport}; it must be websocket or broker"
        for name in ("port", "api_port"):
            if not (isinstance(port := self.getOption(name), int) and 0 < port < 65536):
                return f"spillway.{name} is {port}; it must be a number from 1 to 65535"
        if self._sensor_only:
            if url or token_file or self.getOption("ca_file"):
                return (
                    "spillway.sensor_only starts a controller of its own; "
                    "delete spillway.url, spillway.token_file and spillway.ca_file"
                )
            if os.geteuid() != 0:
                return "spillway.sensor_only needs zeekctl to run as root, to attach XDP filters"
            if not any(node.interface for node in self.nodes()):
                return "spillway.sensor_only needs a node with an interface in node.cfg"
            if not any(each.pid() for each in self._programs()) and self._is_listening():
                return f"another program has the port {port}; set spillway.api_port to a free one"
        elif not url and not token_file:
            return None
        elif not url or not Path(token_file).is_absolute():
            return "set both spillway.url and spillway.token_file, an absolute path, in zeekctl.cfg"
        if (ca_file := self.getOption("ca_file")) and not Path(ca_file).is_absolute():
            return f"spillway.ca_file is {ca_file}; it must be an absolute path"
        if self._zeromq and self._transport == "broker":
            return "spillway.transport = broker needs ClusterBackend = Broker; use websocket"
        if self._zeromq and "manager" in types and "logger" not in types:
            return "ClusterBackend = ZeroMQ needs a logger in node.cfg, or the manager would hang"
        return None
