"""The audit trail's copy in the log, which a site can ship off the host."""

import logging

from spillway.api.values import printable
from spillway.interfaces.store import Audit
from spillway.model.shunt import ShuntRecord

log = logging.getLogger("spillway.audit")


def announce(audit: Audit, message: str, **more: object) -> None:
    fields = {"event": audit.event, "actor": audit.actor, "detail": audit.detail} | more
    by = f" [by {audit.actor}]" if audit.actor else ""
    log.info("%s%s", printable(message), by, extra={"fields": fields})


def announce_shunt(audit: Audit, record: ShuntRecord) -> None:
    if (shunt := record.shunt) is None or not log.isEnabledFor(logging.INFO):
        return
    request, meter = shunt.request, record.meter
    announce(
        audit,
        f"{audit.event} {record.key}: {audit.detail}",
        client=record.key.client,
        id=record.key.id,
        domain=shunt.domain,
        action=str(shunt.action),
        match=str(request.match),
        policy=request.policy,
        user=request.user,
        path=request.path,
        note=request.note,
        bytes_out=meter.bytes_out,
        bytes_in=meter.bytes_in,
        bytes_complete=meter.complete,
    )
