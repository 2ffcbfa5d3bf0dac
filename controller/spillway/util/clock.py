"""Measures time across a restart, even if the wall clock has been stepped meanwhile."""

import time
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Uptime(NamedTuple):
    """A reading of the monotonic clock, which means something only within one boot of the host."""

    boot: str
    seconds: float


@cache
def _boot() -> str | None:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None


def uptime(ahead: float = 0.0) -> Uptime | None:
    """Return the reading `ahead` seconds from now, or None if the system has no boot id."""
    return Uptime(boot, time.monotonic() + ahead) if (boot := _boot()) else None


def since(wall: float, then: Uptime | None) -> float:
    """Return the seconds since a moment. After a reboot, only its `wall` time can be used."""
    if then is not None and then.boot == _boot():
        return time.monotonic() - then.seconds
    return time.time() - wall
