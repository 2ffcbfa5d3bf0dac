"""How long a line of work must rest, to keep within its share of the event loop's time."""

import math
from time import monotonic

SHARE = 0.2


class Allowance:
    def __init__(self, saved: float) -> None:
        """It may be saved up for so many seconds: only sustained work is slowed."""
        self._saved = saved
        self._rest_until = -math.inf

    def charge(self, seconds: float) -> None:
        if seconds > 0:
            since = max(self._rest_until, monotonic() - seconds - self._saved)
            self._rest_until = since + seconds / SHARE

    def rest(self) -> float:
        return self._rest_until - monotonic()
