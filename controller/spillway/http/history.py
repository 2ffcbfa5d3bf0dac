"""The routes for past shunts and for the audit trail."""

from spillway.api.history import AuditPage, AuditQuery, HistoryQuery
from spillway.api.messages import Code, Refusal, ShuntPage
from spillway.http.declare import OVERSEERS, READERS, Call, Params, route
from spillway.shunts.views import view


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
    service = call.controller.shunts
    records, after = await call.controller.store.history(params, call.client.domains)
    # The stored counts of an active shunt are only as new as the last checkpoint.
    shunts = [
        service.view(active) if (active := service.active.get(record.key)) else view(record)
        for record in records
    ]
    return ShuntPage(shunts=shunts, next=after)


@route("GET", "/api/v1/audit", roles=OVERSEERS, refusals=[Code.UNAVAILABLE])
async def get_audit(call: Call, params: _Audit) -> AuditPage:
    """Read the audit trail, newest first. Only a null `next` ends it."""
    return await call.controller.store.audit_trail(params, call.client.domains, call.name)
