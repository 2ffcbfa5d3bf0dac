"""A token bucket, and a log that uses one to limit repeated lines."""

import logging
from collections import Counter, defaultdict
from dataclasses import dataclass
from time import monotonic


@dataclass
class RateLimit:
    """A token bucket that holds `burst` tokens, and gains `rate` of them each second."""

    rate: float
    burst: int
    _taken: float = 0.0
    _at: float = 0.0

    def allow(self, now: float) -> bool:
        """Take a token, or return False if none is left."""
        self._taken = max(0.0, self._taken - (now - self._at) * self.rate)
        self._at = now
        if self._taken + 1 > self.burst:
            return False
        self._taken += 1
        return True


LINES_AT_ONCE = 20
LINES_A_SECOND = 1.0


class RateLimitedLog:
    """Limits each kind of line by itself. The next line written says how many were left out."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._limits: dict[str, RateLimit] = defaultdict(
            lambda: RateLimit(LINES_A_SECOND, LINES_AT_ONCE)
        )
        self._left_out = Counter[str]()

    def info(self, line: str, *values: object) -> None:
        self._write(logging.INFO, line, values)

    def warning(self, line: str, *values: object) -> None:
        self._write(logging.WARNING, line, values)

    def _write(self, level: int, line: str, values: tuple[object, ...]) -> None:
        if not self._limits[line].allow(monotonic()):
            self._left_out[line] += 1
            return
        if count := self._left_out.pop(line, 0):
            line, values = f"{line} (after %d such lines that were left out)", (*values, count)
        self._log.log(level, line, *values)
