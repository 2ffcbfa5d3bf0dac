"""Turn the records of shunts into the messages that the API sends."""

from spillway.api.messages import Outcome, ShuntView
from spillway.model.reasons import EndCode
from spillway.model.shunt import ShuntRecord

_DOWNGRADED = "as a whitelist, since its domain had no firewall to bypass"


def view(record: ShuntRecord, rate: float | None = None) -> ShuntView:
    shunt, counters, ending = record.shunt, record.counters, record.ending
    assert shunt is not None
    request = shunt.request
    return ShuntView(
        client=shunt.key.client,
        id=shunt.key.id,
        domain=shunt.domain,
        action=shunt.action,
        match=request.match,
        mirror=request.mirror,
        watched=request.watched,
        policy=request.policy,
        user=request.user,
        path=request.path,
        note=request.note,
        installed_at=shunt.installed_at or shunt.requested_at,
        deadline=None if shunt.lifetime is None else shunt.requested_at + shunt.lifetime,
        idle_timeout=shunt.idle_timeout,
        bytes_out=counters.bytes_out,
        bytes_in=counters.bytes_in,
        bytes_complete=counters.complete,
        ended_at=record.ended_at,
        end_reason=ending.text if ending else "",
        end_code=ending.code if ending else None,
        ended_by=ending.actor if ending else None,
        rate=rate,
        observed=shunt.observed,
        facts=request.facts,
    )


def outcome(record: ShuntRecord, *, confirmed: bool = True, rate: float | None = None) -> Outcome:
    shunt, ending = record.shunt, record.ending
    downgraded = shunt is not None and shunt.downgraded
    return Outcome(
        id=record.key.id,
        status="ended" if ending else "installed",
        reason=ending.text if ending else _DOWNGRADED if downgraded else "",
        end_code=ending.code if ending else None,
        revoked_by=ending.actor if ending and ending.code is EndCode.REVOKED else None,
        end_note=ending.note if ending else "",
        warning=record.warning,
        confirmed=confirmed,
        shunt=view(record, rate) if shunt else None,
    )
