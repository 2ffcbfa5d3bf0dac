"""Log a lasting fault only once."""

import logging

from spillway.api.values import printable

log = logging.getLogger(__name__)


class Outage:
    """Logs a fault when it begins or changes, and not at each retry."""

    def __init__(self) -> None:
        self._last_message = ""

    def report(self, fault: Exception) -> None:
        if str(fault) != self._last_message:
            self._last_message = str(fault)
            log.warning("%s; trying again", printable(self._last_message))

    def end(self) -> None:
        self._last_message = ""
