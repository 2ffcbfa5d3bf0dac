"""The controller's records, as the API shows them."""

import re

from spillway.api.messages import Outcome, ShuntView
from spillway.model.shunt import ByteCounters, Shunt, ShuntRecord
from spillway.shunts.live import ActiveShunt

REVOKED = "revoked by"
_DOWNGRADED = "as a whitelist, since its domain had no firewall to bypass"


def live_view(live: ActiveShunt) -> ShuntView:
    return view(live.shunt, live.meter, rate=live.rate)


def view(
    shunt: Shunt,
    meter: ByteCounters,
    ended_at: float | None = None,
    end_reason: str = "",
    *,
    rate: float | None = None,
) -> ShuntView:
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
        bytes_out=meter.bytes_out,
        bytes_in=meter.bytes_in,
        bytes_complete=meter.complete,
        ended_at=ended_at,
        end_reason=end_reason,
        rate=rate,
        observed=shunt.observed,
    )


def outcome(record: ShuntRecord, *, confirmed: bool = True, rate: float | None = None) -> Outcome:
    live = record.ended_at is None
    revoked = re.match(rf"{REVOKED} (\S+?)(: |$)", record.end_reason)
    downgraded = record.shunt is not None and record.shunt.downgraded
    return Outcome(
        id=record.key.id,
        status="installed" if live else "ended",
        reason=_DOWNGRADED if live and downgraded else record.end_reason,
        revoked_by=revoked[1] if revoked else None,
        warning=record.warning,
        confirmed=confirmed,
        shunt=view(record.shunt, record.meter, record.ended_at, record.end_reason, rate=rate)
        if record.shunt
        else None,
    )
