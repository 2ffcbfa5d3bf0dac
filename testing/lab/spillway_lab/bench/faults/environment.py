"""The lab for the fault benchmark.

It adds a relay in front of the switch, and gives the controller a disk and a clock of its own.
"""

import asyncio
import errno
import itertools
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
from spillway_lab.bench.faults.relay import CONTROLLER_PORT, RELAY_PORTS, Relay
from spillway_lab.bench.faults.table import ofctl
from spillway_lab.lab import FOLDER, Lab, Settings, running
from spillway_lab.network import BRIDGE
from spillway_lab.processes import Daemon, run
from spillway_lab.requirements import LabError

_DISK, _CLOCK, _CONFIG = FOLDER / "disk", FOLDER / "clock", FOLDER / "faults.toml"
_DISK_SIZE, _DISK_MARGIN = 1 << 30, 8 << 20
_STORE, _FILLER = _DISK / "spillway.db", _DISK / "filler"
_SECOND_API_PORT, _SECOND_OPENFLOW_PORT = 8654, 6656
_SPARE = "spare"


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
        self.relay = cleanup.enter_context(closing(Relay()))
        self._variables = {"PYTHONPATH": str(source / "controller")} if source else {}
        self._ports = itertools.cycle(RELAY_PORTS)
        # The new controller has another store, so it must find the switch without an owner.
        lab.controller.stop()
        ofctl("del-flows")
        # Without the datapath's cache, a packet meets the table as it is at that moment.
        _vsctl("set Open_vSwitch . other_config:flow-limit=0")
        self._target = _vsctl(f"get controller {BRIDGE} _uuid")
        _DISK.mkdir()
        run("mount", "-t", "tmpfs", "-o", f"size={_DISK_SIZE}", "tmpfs", _DISK)
        cleanup.callback(run, "umount", "--lazy", _DISK)
        (FOLDER / "churn.token").touch(0o600)
        (FOLDER / "churn.token").write_text(self.token)
        self._config = _config()
        _CONFIG.write_text(tomli_w.dumps(self._config))
        self.step_clock(0)
        self._reconnect()
        # The controller's log is on that disk too.
        command = *_with_own_clock(), *_controller(_CONFIG)
        lab.controller = lab.keep(Daemon(_DISK / "controller.log", command, env=self._variables))
        self.wait_for_controller()
        self._reconnect()
        lab.wait_for_switch()

    def wait_for_controller(self) -> None:
        self.lab.controller.wait_until("the controller to start", lambda: _listens(DEFAULT_PORT))

    def keep_reconnecting(self, stopped: Callable[[], bool]) -> None:
        """Make the switch reconnect at once, instead of after its back-off of up to 8 s."""
        while not stopped():
            if not self.relay.in_session and not self.relay.refusing and _listens(DEFAULT_PORT):
                self._reconnect()
                time.sleep(0.5)
            time.sleep(0.1)

    def _reconnect(self) -> None:
        _vsctl(f'set controller {self._target} target="tcp:127.0.0.1:{next(self._ports)}"')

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

    @contextmanager
    def table_of(self, size: int) -> Iterator[None]:
        create = f"--id=@t create Flow_Table flow_limit={size} overflow_policy=refuse"
        run("ovs-vsctl", "--", *create.split(), "--", "set", "bridge", BRIDGE, "flow_tables:0=@t")
        try:
            yield
        finally:
            _vsctl(f"clear bridge {BRIDGE} flow_tables")

    @contextmanager
    def spare_switch(self) -> Iterator[None]:
        """Connect a switch with no cables and the border's datapath id to the controller."""
        dpid = self._config["switches"][BRIDGE]["dpid"]
        _vsctl(
            f"add-br {_SPARE} -- set bridge {_SPARE} datapath_type=netdev fail_mode=secure"
            f" protocols=OpenFlow13 other-config:datapath-id={dpid}"
            f" -- set-controller {_SPARE} tcp:127.0.0.1:{CONTROLLER_PORT}"
            f" -- set controller {_SPARE} connection_mode=out-of-band"
        )
        try:
            yield
        finally:
            _vsctl(f"del-br {_SPARE}")

    def spare_has_entries(self) -> bool:
        with suppress(LabError):
            return "flow_count=0" not in run("ovs-ofctl", "-OOpenFlow13", "dump-aggregate", _SPARE)
        return False

    def start_second(self) -> None:
        """Start another controller for the same site, with its own store."""
        config = _config() | {
            "api": {"listen": f"127.0.0.1:{_SECOND_API_PORT}"},
            "openflow": {"listen": f"127.0.0.1:{_SECOND_OPENFLOW_PORT}"},
            "store": {"path": "second.db"},
        }
        (path := FOLDER / "second.toml").write_text(tomli_w.dumps(config))
        self._second = self.lab.spawn("second", *_controller(path), env=self._variables)
        self._second.wait_until("the second controller", lambda: _listens(_SECOND_API_PORT))

    def second_is_connected(self) -> bool:
        async def ask() -> bool:
            async with Client(f"http://127.0.0.1:{_SECOND_API_PORT}", self.lab.token) as second:
                return (await second.status()).switches[0].state in ("ready", "disputed")

        return asyncio.run(ask())

    @contextmanager
    def second_target(self) -> Iterator[None]:
        """Make the switch connect to the second controller as well."""
        made = _vsctl(
            f'--id=@c create controller target="tcp:127.0.0.1:{_SECOND_OPENFLOW_PORT}"'
            f" connection_mode=out-of-band -- add bridge {BRIDGE} controller @c"
        )
        try:
            yield
        finally:
            _vsctl(f"remove bridge {BRIDGE} controller {made}")

    def missing_part(self) -> str | None:
        """Describe a part that the controller's status shows not to have recovered, if any."""
        with suppress(Unreachable):
            status = self.lab.api(Client.status)
            switch = status.switches[0]
            # For some seconds, the controller warns of another controller or switch that it has
            # seen.
            warns = switch.state == "degraded" and (switch.problem or "").startswith("another ")
            if switch.state != "ready" and not warns:
                return f"the switch is {switch.state}: {switch.problem}"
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
def fault_lab(*, zeek: bool, source: Path | None = None) -> Iterator[Environment]:
    settings = Settings(zeek=zeek, max_entries=100_000, rtt_ms=0, firewall_mbps=None)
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


def _vsctl(command: str) -> str:
    """Run ovs-vsctl without waiting for the switch, which may be down."""
    return run("ovs-vsctl", "--no-wait", "--", *command.split()).strip()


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
    ]
