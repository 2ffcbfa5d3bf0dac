"""Why a shunt ended. The codes for refusals are in `spillway.api.messages.Code`.

To add a reason, add a code here, and pass an `Ending` with it to `DomainShunts.end_soon`.
"""

from dataclasses import dataclass
from enum import StrEnum


class EndCode(StrEnum):
    """Why a shunt ended. The values are stored and sent to clients, so none may be renamed."""

    DEADLINE = "deadline"
    """It reached its deadline."""
    IDLE = "idle"
    """It carried no traffic for its idle timeout."""
    REVOKED = "revoked"
    """Its client or an operator revoked it."""
    HELD = "held"
    """An operator's hold covers it."""
    UNWATCHED = "unwatched"
    """It was a watched shunt, and its client went away or no longer watches it."""
    SENSOR_MOVED = "sensor_moved"
    """Its control channel moved to another sensor, or to none."""
    REPORTER_LOST = "reporter_lost"
    """The reporter session that authorised it ended."""
    CONFIG = "config"
    """The config no longer allows it."""
    CLOCK = "clock"
    """The clock went back while the controller was down, so its time left was unknown."""
    SWITCH = "switch"
    """The switch or a sensor's filter refused it, cannot carry it out, or needed its room."""
    TOPOLOGY = "topology"
    """The firewall was seen to do what a bypass cannot, such as NAT, or what the config denies."""
    OBSERVED = "observed"
    """It was never installed, because its domain is observe-only."""
    ELSEWHERE = "elsewhere"
    """It ended while another controller led. That one's history has the reason and the bytes."""
    UNKNOWN = "unknown"
    """An earlier version stored it with a reason that has no code."""


@dataclass(frozen=True, slots=True)
class Ending:
    """Why a shunt ends. Logic reads the code, and people read the text."""

    code: EndCode
    text: str
    # The client that brought the end about, or None if the controller acted by itself.
    actor: str | None = None
    # The reason that a client gave for a revoke, in its own words.
    note: str = ""
