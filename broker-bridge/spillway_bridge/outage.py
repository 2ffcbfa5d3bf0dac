"""Tell of a fault once."""

import logging

from spillway.api.values import printable

log = logging.getLogger(__name__)


class Outage:
    """Complains once for each outage, not at each attempt."""

    def __init__(self) -> None:
        self._complaint = ""

    def note(self, fault: Exception) -> None:
        if str(fault) != self._complaint:
            self._complaint = str(fault)
            log.warning("%s; trying again", printable(self._complaint))

    def end(self) -> None:
        self._complaint = ""
