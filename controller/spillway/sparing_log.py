"""A log for lines that a peer can bring about as often as it likes."""

import logging
from collections import Counter, defaultdict
from time import monotonic

from spillway.api.messages import Refusal
from spillway.core.limits import RateLimit

LINES_AT_ONCE = 20
LINES_A_SECOND = 1.0


class SparingLog:
    """Each kind of line has its own limit, and the next that is written counts those left out."""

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
        try:
            self._limits[line].spend(monotonic())
        except Refusal:
            self._left_out[line] += 1
            return
        if count := self._left_out.pop(line, 0):
            line, values = f"{line} (after %d such lines that were left out)", (*values, count)
        self._log.log(level, line, *values)
