"""`Membership`: which members may get traffic, by their ports, heartbeats and the operator."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import StrEnum

from spillway.api.firewall import BeatOp
from spillway.model.cluster import Cluster


class State(StrEnum):
    ACTIVE = "active"
    STANDBY = "standby"
    # The member has failed lately, and is used only if there is no other.
    WAITING = "waiting"
    # The member lacks its rules, or the others' state.
    JOINING = "joining"
    SILENT = "silent"
    DOWN = "down"
    DRAINED = "drained"


@dataclass
class _Member:
    beat: BeatOp | None = None
    heard_at: float = -math.inf
    # When its present run of heartbeats began.
    heard_since: float = math.inf
    down: bool = False
    # Whether it has been silent while another member was heard.
    failed: bool = False
    # Whether it was fit for traffic when last heard, and has not lost a link since, as in a reboot.
    fit: bool = False
    synced: bool = True
    back_at: float = -math.inf


class Membership:
    def __init__(self, config: Cluster, active: Collection[str], now: float) -> None:
        self.drained: set[str] = set()
        self._config = config
        # After a restart, the active members stay active while their agents reconnect.
        self._members = {
            name: _Member(heard_at=now + config.silence, fit=True) if name in active else _Member()
            for name in config.members
        }

    def beat_of(self, name: str) -> BeatOp | None:
        return self._members[name].beat

    def record_beat(
        self, name: str, beat: BeatOp, now: float, *, active: bool, synced: bool
    ) -> None:
        """Take in a heartbeat. `synced` says that the member has the other members' state."""
        member = self._members[name]
        if member.failed and member.beat is not None:
            member.back_at = now + self._config.hold_down
        if member.beat is None or now - member.heard_at > self._config.silence / 2:
            member.heard_since = now
        member.beat, member.heard_at, member.failed = beat, now, False
        # An active member has the state of its own slots, which no other may have.
        member.fit = beat.filtering and (synced or active)
        member.synced = synced

    def update_ports(self, is_up: Callable[[int], bool], now: float) -> None:
        for name, member in self._members.items():
            ports = self._config.members[name]
            down = not (is_up(ports.lan_port) and is_up(ports.wan_port))
            if down:
                member.fit = False
            elif member.down:
                member.fit &= not self.is_silent(name, now)
                member.back_at = now + self._config.hold_down
            member.down = down

    def deactivate(self, name: str) -> None:
        member = self._members[name]
        member.fit &= member.synced

    def is_silent(self, name: str, now: float) -> bool:
        return now - self._members[name].heard_at > self._config.silence

    def usable(self, active: Collection[str], now: float) -> list[str]:
        """Return the members that may be active, the best first. Silence never rules out all."""
        self._find_failed(now)
        possible = {
            name: member
            for name, member in self._members.items()
            if member.fit and not member.down and name not in self.drained
        }
        heard = sorted(
            (n for n in possible if not possible[n].failed), key=lambda n: self.is_silent(n, now)
        )
        return (
            [name for name in heard if name in active or now >= possible[name].back_at]
            or heard
            or [name for name in possible if name in active]
            or list(possible)
        )

    def state(self, name: str, active: bool, now: float) -> State:
        member = self._members[name]
        if name in self.drained:
            return State.DRAINED
        if member.down:
            return State.DOWN
        if self.is_silent(name, now):
            return State.SILENT
        if active:
            return State.ACTIVE
        if not member.fit:
            return State.JOINING
        return State.WAITING if now < member.back_at else State.STANDBY

    def _find_failed(self, now: float) -> None:
        """Mark a silent member as failed, if another was heard for most of `silence` meanwhile.

        When all fall silent together, the fault is the controller's or its network's.
        """
        spans = [(m.heard_since, m.heard_at) for m in self._members.values() if m.beat]
        for name, member in self._members.items():
            if self.is_silent(name, now):
                unheard = (until - max(since, member.heard_at) for since, until in spans)
                member.failed |= max(unheard, default=0) >= 0.75 * self._config.silence
