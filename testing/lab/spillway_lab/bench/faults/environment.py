"""The lab for the fault benchmark.

It adds a relay in front of each switch, and gives the controller a disk and a clock of its own.
"""

import asyncio
import errno
import secrets
import shutil
import signal
import socket
import sqlite3
import sys
import time
import tomllib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import tomli_w

from spillway.api.client import Client, Unreachable
from spillway.api.messages import DEFAULT_PORT
from spillway_lab.bench.faults.borders import Border, Bridge, TwoSwitches
from spillway_lab.bench.faults.routers import Neighbours
from spillway_lab.bench.faults.switches import SECOND_OPENFLOW_PORT, RelayedSwitch, vsctl
from spillway_lab.lab import FOLDER, Lab, Settings, running
from spillway_lab.processes import Daemon, run

_DISK, _CLOCK, _CONFIG = FOLDER / "disk", FOLDER / "clock", FOLDER / "faults.toml"
_DISK_SIZE, _DISK_MARGIN = 1 << 30, 8 << 20
_STORE, _FILLER = _DISK / "spillway.db", _DISK / "filler"
_SECOND_API_PORT = 8654


def find_libfaketime() -> Path | None:
    places = "lib/*/faketime", "lib*/faketime", "local/lib/faketime"
    found = (path for place in places for path in Path("/usr").glob(f"{place}/libfaketimeMT.so.1"))
    return next(found, None)


class Environment:
    def __init__(self, lab: Lab, cleanup: ExitStack, source: Path | None) -> None:
        """Restart the lab's controller. `source` is another checkout to run it from, if any."""
        self.lab = lab
        self.token = secrets.token_hex(16)
        self.clock_offset = 0
        layout = lab.settings.layout
        self.switches = [cleanup.enter_context(closing(RelayedSwitch(s))) for s in layout.switches]
        self.neighbours = Neighbours(lab.network) if layout.links else None
        self.border: Border = (
            TwoSwitches(self.neighbours.interfaces) if self.neighbours else Bridge()
        )
        self._variables = {"PYTHONPATH": str(source / "controller")} if source else {}
        # The new controller has another store, so it must find the switch without an owner.
        lab.controller.stop()
        for switch in self.switches:
            switch.change("delete")
            switch.reconnect()
        # Without the datapath's cache, a packet meets the table as it is at that moment.
        vsctl("set Open_vSwitch . other_config:flow-limit=0")
        _DISK.mkdir()
        run("mount", "-t", "tmpfs", "-o", f"size={_DISK_SIZE}", "tmpfs", _DISK)
        cleanup.callback(run, "umount", "--lazy", _DISK)
        (FOLDER / "churn.token").touch(0o600)
        (FOLDER / "churn.token").write_text(self.token)
        self._config = _config()
        _CONFIG.write_text(tomli_w.dumps(self._config))
        self.step_clock(0)
        # The controller's log is on that disk too.
        command = *_with_own_clock(), *_controller(_CONFIG)
        lab.controller = lab.keep(Daemon(_DISK / "controller.log", command, env=self._variables))
        self.wait_for_controller()
        for switch in self.switches:
            switch.reconnect()
        lab.wait_for_switch()

    def wait_for_controller(self) -> None:
        self.lab.controller.wait_until("the controller to start", lambda: _listens(DEFAULT_PORT))

    def keep_reconnecting(self, stopped: Callable[[], bool]) -> None:
        """Make each switch reconnect at once, instead of after its back-off of up to 8 s."""
        while not stopped():
            away = [s for s in self.switches if not s.relay.in_session and not s.relay.refusing]
            if away and _listens(DEFAULT_PORT):
                for switch in away:
                    switch.reconnect()
                time.sleep(0.5)
            time.sleep(0.1)

    def reload(self, never_block: list[str]) -> None:
        self._config["domains"]["campus"]["never_block"] = never_block
        # SIGHUP ends a controller that has only just started.
        self.wait_for_controller()
        self.lab.api(Client.status)
        draft = _CONFIG.with_suffix(".new")
        draft.write_text(tomli_w.dumps(self._config))
        draft.replace(_CONFIG)
        self.lab.controller.process.send_signal(signal.SIGHUP)

    def step_clock(self, seconds: int) -> None:
        self.clock_offset += seconds
        draft = _CLOCK.with_suffix(".new")
        draft.write_text(f"{self.clock_offset:+d}\n")
        draft.replace(_CLOCK)

    @contextmanager
    def full_disk(self) -> Iterator[None]:
        if self.lab.controller.process.poll() is None:
            # SQLite could go on writing for a long time inside its existing WAL, so that is emptied
            # first. The controller must have the store open, or this would delete the WAL's files.
            self.wait_for_controller()
            with closing(sqlite3.connect(_STORE, timeout=10)) as store:
                store.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        run("mount", "-o", f"remount,size={shutil.disk_usage(_DISK).used + _DISK_MARGIN}", _DISK)
        try:
            self.top_up_disk()
            yield
        finally:
            _FILLER.unlink()
            run("mount", "-o", f"remount,size={_DISK_SIZE}", _DISK)

    def top_up_disk(self) -> None:
        with _FILLER.open("ab", buffering=0) as filler:
            try:
                while True:
                    filler.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def start_second(self) -> None:
        """Start another controller for the same site, with its own store."""
        config = _config() | {
            "api": {"listen": f"127.0.0.1:{_SECOND_API_PORT}"},
            "openflow": {"listen": f"127.0.0.1:{SECOND_OPENFLOW_PORT}"},
            "store": {"path": "second.db"},
        }
        (path := FOLDER / "second.toml").write_text(tomli_w.dumps(config))
        self._second = self.lab.spawn("second", *_controller(path), env=self._variables)
        self._second.wait_until("the second controller", lambda: _listens(_SECOND_API_PORT))

    def second_is_connected(self, switch: RelayedSwitch) -> bool:
        async def ask() -> bool:
            async with Client(f"http://127.0.0.1:{_SECOND_API_PORT}", self.lab.token) as second:
                states = {each.name: each.state for each in (await second.status()).switches}
                return states[switch.name] in ("ready", "disputed")

        return asyncio.run(ask())

    def missing_part(self) -> str | None:
        """Describe a part that the controller's status shows not to have recovered, if any."""
        with suppress(Unreachable):
            status = self.lab.api(Client.status)
            for switch in status.switches:
                # For some seconds, the controller warns of a second controller or a spare switch.
                warns = switch.state == "degraded" and (switch.problem or "").startswith("another ")
                if switch.state != "ready" and not warns:
                    return f"switch {switch.name} is {switch.state}: {switch.problem}"
            if status.reload_problem:
                return f"a reload has failed: {status.reload_problem}"
            if not self.lab.settings.zeek:
                return None
            if not self.lab.zeek.has_said("listening on"):
                return "Zeek does not listen"
            in_step = self.lab.bridge.output().rstrip().endswith("in step")
            return None if in_step and "zeek" in status.streams else "the bridge is not in step"
        return "the controller does not answer"


@contextmanager
def fault_lab(topology: str, *, zeek: bool, source: Path | None = None) -> Iterator[Environment]:
    settings = Settings(topology, zeek=zeek, max_entries=100_000, rtt_ms=0, firewall_mbps=None)
    with running(settings) as lab, ExitStack() as cleanup:
        yield Environment(lab, cleanup, source)


def _config() -> dict[str, Any]:
    """Return the lab's config, with a client that may request thousands of shunts."""
    config = tomllib.loads((FOLDER / "spillway.toml").read_text())
    config["store"] = {"path": str(_STORE)}
    config["clients"]["churn"] = {
        "token_file": "churn.token",
        "actions": ["bypass", "block"],
        "permanent_blocks": True,
        "rate": 10_000,
        "burst": 10_000,
    }
    return config


def _controller(config: Path) -> list[str]:
    return [sys.executable, "-m", "spillway", "controller", "-c", str(config)]


def _listens(port: int) -> bool:
    with socket.socket() as caller:
        return caller.connect_ex(("127.0.0.1", port)) == 0


def _with_own_clock() -> list[str]:
    """Return a command prefix that offsets the wall clock, and no other, by what `_CLOCK` says."""
    if (library := find_libfaketime()) is None:
        return []
    return [
        # If it were killed, the library would leave its semaphores in the host's /dev/shm.
        *("unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec env "$@"', "sh"),
        f"LD_PRELOAD={library}",
        f"FAKETIME_TIMESTAMP_FILE={_CLOCK}",
        "FAKETIME_NO_CACHE=1",
        "FAKETIME_DONT_FAKE_MONOTONIC=1",
        # Otherwise the library makes a thread spin while it waits for the interpreter's lock.
        "FAKETIME_FORCE_MONOTONIC_FIX=0",
    ]
