"""Collects refused requests for the audit trail. A request never waits for the store to get one."""

import time
from collections import defaultdict
from dataclasses import dataclass, replace
from time import monotonic

from spillway.api.messages import Refusal
from spillway.api.values import printable
from spillway.interfaces.store import Audit
from spillway.storage.audit import announce
from spillway.storage.database import Store
from spillway.util.rate_limit import RateLimit

# For each token and each code. Refusals beyond that are counted, and share a row.
ROWS_AT_ONCE = 100
ROWS_A_SECOND = 1.0
# While the store fails. Beyond this, too, refusals are counted.
MAX_WAITING = 10_000
MAX_DETAIL = 600


@dataclass
class _Summary:
    since: float
    count: int
    last: Audit


class Refusals:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._limits: dict[tuple[str | None, str], RateLimit] = defaultdict(
            lambda: RateLimit(ROWS_A_SECOND, ROWS_AT_ONCE)
        )
        self._waiting: list[Audit] = []
        self._summaries: dict[tuple[str | None, str], _Summary] = {}

    def add(self, code: str, audit: Audit) -> None:
        kind = audit.actor, code
        if self._has_room(kind):
            self._queue(audit)
        elif summary := self._summaries.get(kind):
            summary.count, summary.last = summary.count + 1, audit
        else:
            self._summaries[kind] = _Summary(audit.at, 1, audit)

    def summarise(self) -> None:
        """Make a row of each count, if there is room."""
        while self._summaries and len(self._waiting) < MAX_WAITING:
            _, summary = self._summaries.popitem()
            seconds = summary.last.at - summary.since
            detail = f"{summary.count} more in {seconds:.1f} s; the last: {summary.last.detail}"
            self._queue(replace(summary.last, at=time.time(), detail=detail, key=None))

    def save(self) -> None:
        """Raises `StoreError`, and then keeps the rows for the next time."""
        if self._waiting:
            self._store.save_audits(self._waiting)
            self._waiting = []

    def _has_room(self, kind: tuple[str | None, str]) -> bool:
        try:
            self._limits[kind].spend(monotonic())
        except Refusal:
            return False
        return len(self._waiting) < MAX_WAITING

    def _queue(self, audit: Audit) -> None:
        audit = replace(audit, detail=printable(audit.detail[:MAX_DETAIL])[:MAX_DETAIL])
        self._waiting.append(audit)
        announce(audit, f"refused {audit.detail}")
