"""The audit trail's lines in the log, and the rows that a flood of refusals shares."""

import logging
import time
from collections import defaultdict
from dataclasses import dataclass, replace

from spillway.api.values import printable
from spillway.interfaces.store import EVERY_DOMAIN, Audit
from spillway.model.hold import Hold
from spillway.model.shunt import Key, ShuntRecord
from spillway.util.rate_limit import RateLimit
from spillway.util.recent import Recent

audit_log = logging.getLogger("spillway.audit")

# How many refusals of one token and one code get an audit row each. The rest share a row.
REFUSALS_AT_ONCE = 100
REFUSALS_A_SECOND = 1.0
# How many such rows may wait while the store fails. Further refusals share a row too.
REMEMBERED_REFUSALS = 20_000
MAX_WAITING_REFUSALS = 10_000
MAX_REFUSAL_DETAIL = 600


@dataclass
class _Flood:
    """Refusals of one token and one code that will share an audit row."""

    since: float
    count: int
    last: Audit


class Refusals:
    """Collects audit rows for refused requests, so that no refusal costs a write of its own."""

    def __init__(self) -> None:
        self.waiting: list[Audit] = []
        self._limits: dict[tuple[str | None, str], RateLimit] = defaultdict(
            lambda: RateLimit(REFUSALS_A_SECOND, REFUSALS_AT_ONCE)
        )
        self._floods: dict[tuple[str | None, str], _Flood] = {}
        self._last_of_shunt = Recent[Key, int](REMEMBERED_REFUSALS)

    def add(self, code: str, audit: Audit) -> None:
        if audit.key is not None:
            # Zeek repeats a refused request every few seconds, for as long as its transfer runs.
            repeated = self._last_of_shunt.get(audit.key) == hash(audit.detail)
            self._last_of_shunt.put(audit.key, hash(audit.detail))
            if repeated:
                return
        kind = audit.actor, code
        if self._limits[kind].allow(time.monotonic()) and len(self.waiting) < MAX_WAITING_REFUSALS:
            self._add_row(audit)
        elif flood := self._floods.get(kind):
            flood.count, flood.last = flood.count + 1, audit
        else:
            self._floods[kind] = _Flood(audit.at, 1, audit)

    def summarise(self) -> None:
        """Turn each flood into one row, as far as there is room."""
        while self._floods and len(self.waiting) < MAX_WAITING_REFUSALS:
            _, flood = self._floods.popitem()
            seconds = flood.last.at - flood.since
            detail = f"{flood.count} more in {seconds:.1f} s; the last: {flood.last.detail}"
            self._add_row(replace(flood.last, at=time.time(), detail=detail, key=None))

    def _add_row(self, audit: Audit) -> None:
        detail = printable(audit.detail[:MAX_REFUSAL_DETAIL])[:MAX_REFUSAL_DETAIL]
        self.waiting.append(audit := replace(audit, detail=detail))
        log_audit(audit)


def hold_audit(hold: Hold, actor: str | None, event: str, more: str = "") -> Audit:
    domains = EVERY_DOMAIN if hold.domains is None else hold.domains
    return Audit(time.time(), actor, event, f"{hold.target} (hold {hold.id}){more}", domains)


def log_audit(audit: Audit, about: str = "", /, **more: object) -> None:
    fields = {"event": audit.event, "actor": audit.actor, "detail": audit.detail} | more
    message = printable(f"{audit.event} {about}{audit.detail}")
    by = f" [by {audit.actor}]" if audit.actor else ""
    audit_log.info("%s%s", message, by, extra={"fields": fields})


def log_hold(audit: Audit, hold: Hold) -> None:
    log_audit(audit, hold=hold.id, target=hold.target, until=hold.until, reason=hold.reason)


def log_shunt(audit: Audit, record: ShuntRecord) -> None:
    if (shunt := record.shunt) is None or not audit_log.isEnabledFor(logging.INFO):
        return
    request, counters = shunt.request, record.counters
    log_audit(
        audit,
        f"{record.key}: ",
        client=record.key.client,
        id=record.key.id,
        domain=shunt.domain,
        action=str(shunt.action),
        match=str(request.match),
        policy=request.policy,
        user=request.user,
        path=request.path,
        note=request.note,
        bytes_out=counters.bytes_out,
        bytes_in=counters.bytes_in,
        bytes_complete=counters.complete,
    )
