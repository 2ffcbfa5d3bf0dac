"""The lab, with a relay before the switch, and a disk and a clock that are the controller's own."""

import errno
import secrets
import sqlite3
import sys
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import tomli_w

from spillway.api.client import Client, Unreachable
from spillway_lab.bench.faults.relay import RELAY_PORT, Relay
from spillway_lab.lab import FOLDER, Lab, Settings, running
from spillway_lab.network import BRIDGE
from spillway_lab.processes import Daemon, run

# The controller finds faults sooner than by default, so that more of them fit into a run.
POLL_INTERVAL, SWITCH_TIMEOUT = 0.25, 2.0

_DISK, _CLOCK, _CONFIG = FOLDER / "disk", FOLDER / "clock", FOLDER / "faults.toml"
_DISK_SIZE = "128m"
_STORE, _FILLER = _DISK / "spillway.db", _DISK / "filler"


def find_libfaketime() -> Path | None:
    places = "lib/*/faketime", "lib*/faketime", "local/lib/faketime"
    found = (path for place in places for path in Path("/usr").glob(f"{place}/libfaketimeMT.so.1"))
    return next(found, None)


class Stage:
    def __init__(self, lab: Lab, cleanup: ExitStack) -> None:
        self.lab = lab
        self.token = secrets.token_hex(16)
        self.tcp_flags = True
        self.clock_offset = 0
        self.relay = cleanup.enter_context(closing(Relay()))
        lab.controller.stop()
        _DISK.mkdir()
        run("mount", "-t", "tmpfs", "-o", f"size={_DISK_SIZE}", "tmpfs", _DISK)
        cleanup.callback(run, "umount", "--lazy", _DISK)
        (FOLDER / "churn.token").touch(0o600)
        (FOLDER / "churn.token").write_text(self.token)
        self.configure(tcp_flags=True)
        self.step_clock(0)
        command = *_with_own_clock(), sys.executable, "-m", "spillway", "controller", "-c", _CONFIG
        # Its log is on that disk too.
        lab.controller = lab.keep(Daemon(_DISK / "controller.log", command))
        run("ovs-vsctl", "set", "controller", BRIDGE, f'target="tcp:127.0.0.1:{RELAY_PORT}"')
        lab.wait_for_switch()

    def configure(self, *, tcp_flags: bool) -> None:
        """The controller reads it when it next starts."""
        self.tcp_flags = tcp_flags
        config = tomllib.loads((FOLDER / "spillway.toml").read_text())
        config["store"] = {"path": str(_STORE)}
        config["openflow"] = {"poll_interval": f"{POLL_INTERVAL}s", "timeout": f"{SWITCH_TIMEOUT}s"}
        config["switches"][BRIDGE]["tcp_flags"] = tcp_flags
        campus = config["domains"]["campus"]
        campus["early_bypass"] = tcp_flags
        # With one group no prefix can move, so the default paths stay what they were.
        del campus["sensor_groups"]["b"]
        config["clients"]["churn"] = {
            "token_file": "churn.token",
            "actions": ["bypass", "block"],
            "permanent_blocks": True,
        }
        _CONFIG.write_text(tomli_w.dumps(config))

    def step_clock(self, seconds: int) -> None:
        self.clock_offset += seconds
        draft = _CLOCK.with_suffix(".new")
        draft.write_text(f"{self.clock_offset:+d}\n")
        draft.replace(_CLOCK)

    @contextmanager
    def full_disk(self) -> Iterator[None]:
        # SQLite could go on for long within the log that it has, so that is emptied first.
        with closing(sqlite3.connect(_STORE, timeout=10)) as store:
            store.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        try:
            self.top_up_disk()
            yield
        finally:
            _FILLER.unlink()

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
            run("ovs-vsctl", "clear", "bridge", BRIDGE, "flow_tables")

    def absent(self) -> str | None:
        """A part that has not come back, by the controller's account."""
        with suppress(Unreachable):
            status = self.lab.api(Client.status)
            if (switch := status.switches[0]).state != "ready":
                return f"the switch is {switch.state}: {switch.problem}"
            bridge = self.lab.bridge.output().rstrip() if self.lab.settings.zeek else "in step"
            joined = "zeek" in status.streams or not self.lab.settings.zeek
            return None if joined and bridge.endswith("in step") else "the bridge is not in step"
        return "the controller does not answer"


@contextmanager
def staged(*, zeek: bool) -> Iterator[Stage]:
    with running(Settings(zeek=zeek, rtt_ms=0, firewall_mbps=None)) as lab, ExitStack() as cleanup:
        yield Stage(lab, cleanup)


def _with_own_clock() -> list[str]:
    """The start of a command whose wall clock, and no other, is off by what `_CLOCK` says."""
    if (library := find_libfaketime()) is None:
        return []
    return [
        # Killed, the library would leave its semaphores in the host's /dev/shm.
        *("unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec env "$@"', "sh"),
        f"LD_PRELOAD={library}",
        f"FAKETIME_TIMESTAMP_FILE={_CLOCK}",
        "FAKETIME_NO_CACHE=1",
        "FAKETIME_DONT_FAKE_MONOTONIC=1",
    ]
