"""Which members may be sent traffic: by their ports, their heartbeats and the operator."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import StrEnum

from spillway.api.firewall import BeatOp
from spillway.model.cluster import Cluster


class State(StrEnum):
    ACTIVE = "active"
    STANDBY = "standby"
    # It has failed lately, and is used only if there is no other.
    WAITING = "waiting"
    # It lacks the others' state, or its rules.
    JOINING = "joining"
    SILENT = "silent"
    DOWN = "down"
    DRAINED = "drained"


@dataclass
class _Member:
    beat: BeatOp | None = None
    heard_at: float = -math.inf
    # It has been heard without a break since then.
    heard_since: float = math.inf
    down: bool = False
    # Silent, while another was heard.
    failed: bool = False
    # When last heard it was fit for traffic, and it has not lost a link since, as in a reboot.
    trusted: bool = False
    current: bool = True
    back_at: float = -math.inf


class Membership:
    def __init__(self, config: Cluster, seated: Collection[str], now: float) -> None:
        self.drained: set[str] = set()
        self._config = config
        # After a restart, those that had seats keep them while their agents reconnect.
        self._members = {
            name: _Member(heard_at=now + config.silence, trusted=True)
            if name in seated
            else _Member()
            for name in config.members
        }

    def beat_of(self, name: str) -> BeatOp | None:
        return self._members[name].beat

    def hear(self, name: str, beat: BeatOp, now: float, *, seated: bool, current: bool) -> None:
        """`current` says that it has the other members' state."""
        member = self._members[name]
        if member.failed and member.beat is not None:
            member.back_at = now + self._config.hold_down
        if member.beat is None or now - member.heard_at > self._config.silence / 2:
            member.heard_since = now
        member.beat, member.heard_at, member.failed = beat, now, False
        # A member with a seat has the state of its own slots, which no other may have.
        member.trusted = beat.filtering and (current or seated)
        member.current = current

    def see_ports(self, is_up: Callable[[int], bool], now: float) -> None:
        for name, member in self._members.items():
            ports = self._config.members[name]
            down = not (is_up(ports.lan_port) and is_up(ports.wan_port))
            if down:
                member.trusted = False
            elif member.down:
                member.trusted &= not self.is_silent(name, now)
                member.back_at = now + self._config.hold_down
            member.down = down

    def unseat(self, name: str) -> None:
        member = self._members[name]
        member.trusted &= member.current

    def is_silent(self, name: str, now: float) -> bool:
        return now - self._members[name].heard_at > self._config.silence

    def usable(self, seated: Collection[str], now: float) -> list[str]:
        """The best first. Silence alone never leaves the cluster with none."""
        self._find_failed(now)
        possible = {
            name: member
            for name, member in self._members.items()
            if member.trusted and not member.down and name not in self.drained
        }
        heard = sorted(
            (n for n in possible if not possible[n].failed), key=lambda n: self.is_silent(n, now)
        )
        return (
            [name for name in heard if name in seated or now >= possible[name].back_at]
            or heard
            or [name for name in possible if name in seated]
            or list(possible)
        )

    def state(self, name: str, seated: bool, now: float) -> State:
        member = self._members[name]
        if name in self.drained:
            return State.DRAINED
        if member.down:
            return State.DOWN
        if self.is_silent(name, now):
            return State.SILENT
        if seated:
            return State.ACTIVE
        if not member.trusted:
            return State.JOINING
        return State.WAITING if now < member.back_at else State.STANDBY

    def _find_failed(self, now: float) -> None:
        """When all fall silent together, the fault is the controller's or its network's.

        So another member must have been heard for a good while in which this one was not.
        """
        spans = [(m.heard_since, m.heard_at) for m in self._members.values() if m.beat]
        for name, member in self._members.items():
            if self.is_silent(name, now):
                unheard = (until - max(since, member.heard_at) for since, until in spans)
                member.failed |= max(unheard, default=0) >= 0.75 * self._config.silence
