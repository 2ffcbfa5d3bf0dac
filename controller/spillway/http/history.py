"""The routes for past shunts and for the audit trail."""

from contextlib import suppress

from spillway.api.history import AuditPage, AuditQuery, HistoryQuery
from spillway.api.messages import Code, Refusal, ShuntPage
from spillway.http.declare import OVERSEERS, READERS, Call, Params, route
from spillway.interfaces.store import StoreError
from spillway.shunts.views import live_view, view


class _History(HistoryQuery, Params):
    pass


class _Audit(AuditQuery, Params):
    pass


@route("GET", "/api/v1/history", roles=READERS, refusals=[Code.UNAVAILABLE])
async def get_history(call: Call, params: _History) -> ShuntPage:
    """List shunts that were live at some time, newest first. Only a null `next` ends the list."""
    if not call.client.role.sees_all:
        if params.client not in (None, call.name):
            raise Refusal(Code.FORBIDDEN, "this token reaches only its own shunts")
        params = params.model_copy(update={"client": call.name})
    records, after = await call.controller.history.shunts(params, call.client.domains)
    shunts = []
    for record in records:
        # The stored counts of a live one are only as new as the last checkpoint.
        if record.ended_at is None and (live := call.controller.shunts.live.get(record.key)):
            shunts.append(live_view(live))
            continue
        if record.ended_at is None:
            record = call.controller.journal.ended(record.key) or record
        assert record.shunt is not None
        shunts.append(view(record.shunt, record.meter, record.ended_at, record.end_reason))
    return ShuntPage(shunts=shunts, next=after)


@route("GET", "/api/v1/audit", roles=OVERSEERS, refusals=[Code.UNAVAILABLE])
async def get_audit(call: Call, params: _Audit) -> AuditPage:
    """Read the audit trail, newest first. Only a null `next` ends it."""
    with suppress(StoreError):
        call.controller.journal.refusals.save()
    return await call.controller.history.audit(params, call.client.domains, call.name)
