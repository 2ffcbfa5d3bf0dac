"""Which sensor group sees a conversation, and whether it has done so without a break."""

import math
from collections import deque
from collections.abc import Collection, Sequence

from spillway.api.values import IPAddress
from spillway.core.assignment import NO_GROUP, Assignment, Coverage, Piece

MAX_MOVES = 256
# For this long after a switch has confirmed a move, the old sensor may still be reading.
_IN_TRANSIT = 1.0


class Sight:
    def __init__(self) -> None:
        self.coverage = Coverage(Assignment(()), NO_GROUP)
        # Earlier ones, oldest first, each with the time until which it held.
        self._past: deque[tuple[Coverage, float]] = deque()
        self._forgotten_at = -math.inf

    def begin(self, coverage: Coverage, moved_at: float) -> None:
        self.coverage, self._forgotten_at = coverage, moved_at

    def move(self, coverage: Coverage) -> None:
        """Until `confirm`, the switch may still be acting on the old coverage."""
        self._remember(self.coverage)
        self.coverage = coverage

    def interrupt(self, groups: Collection[str]) -> None:
        """These groups have missed some of their traffic, whether or not it now moves."""
        assignment, default_group = self.coverage
        pieces = (Piece(p.prefix, NO_GROUP) if p.group in groups else p for p in assignment.pieces)
        blind = NO_GROUP if default_group in groups else default_group
        self._remember(Coverage(Assignment(tuple(pieces)), blind))

    def confirm(self, now: float) -> None:
        if self._past and self._past[-1][1] == math.inf:
            latest = now + _IN_TRANSIT
            self._past = deque((past, min(until, latest)) for past, until in self._past)
            self._forgotten_at = min(self._forgotten_at, latest)

    def is_unbroken(self, hosts: Sequence[IPAddress], since: float) -> bool:
        group = self.coverage.group_seeing(hosts)
        earlier = (past.group_seeing(hosts) for past, until in self._past if until > since)
        return since >= self._forgotten_at and group != NO_GROUP and set(earlier) <= {group}

    def _remember(self, coverage: Coverage) -> None:
        self._past.append((coverage, math.inf))
        if len(self._past) > MAX_MOVES:
            self._forgotten_at = self._past.popleft()[1]
