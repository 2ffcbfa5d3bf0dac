"""How long ago something was, across a restart, although the wall clock may have been stepped."""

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
    """None on a system that does not tell one boot from the next."""
    return Uptime(boot, time.monotonic() + ahead) if (boot := _boot()) else None


def since(wall: float, then: Uptime | None) -> float:
    """Seconds since a moment, given by both clocks. After a reboot only the wall clock is left."""
    if then is not None and then.boot == _boot():
        return time.monotonic() - then.seconds
    return time.time() - wall
