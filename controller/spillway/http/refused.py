"""Puts a refused request into the audit trail."""

import time

from aiohttp import web
from pydantic import BaseModel

from spillway.api.messages import Code, Refused, ShuntRequest
from spillway.api.values import printable
from spillway.http.context import BODY, CONTROLLER, REFUSED
from spillway.interfaces.store import Audit
from spillway.model.shunt import Key

_MAX_PATH = 150
_MAX_ID = 64


def audit_call(request: web.Request, caller: str | None) -> None:
    """Without a known token there is no actor. A read that shows no token at all is left out."""
    if (
        caller is None
        and request.method in ("GET", "HEAD")
        and "Authorization" not in request.headers
    ):
        return
    is_own = request.path.startswith("/api/v1/shunts/") and "client" not in request.query
    shunt_id = printable(request.match_info.get("id", "")[:_MAX_ID]) if is_own else None
    audit_refusal(request, caller, request[REFUSED], shunt_id=shunt_id, asked=request.get(BODY))


def audit_refusal(
    request: web.Request,
    caller: str | None,
    refused: Refused,
    *,
    shunt_id: str | None = None,
    asked: BaseModel | None = None,
) -> None:
    """`shunt_id` is one of the caller's own. Neither a header nor the query is ever recorded."""
    # An observed request has a row of its own.
    if refused.code == Code.OBSERVED:
        return
    controller = request.app[CONTROLLER]
    what = refused.op or f"{request.method} {request.path[:_MAX_PATH]}"
    if refused.op and refused.id and not shunt_id:
        what += f" {refused.id}"
    if isinstance(asked, ShuntRequest):
        what += f" ({asked.action} {asked.match})"
    detail = f"{what} from {request.remote}: {refused.code}: {refused.reason}"
    client = controller.config.clients.get(caller or "")
    domains = list(controller.config.domains_of(client)) if client else []
    key = Key(caller, shunt_id) if caller and shunt_id else None
    # The request of a token with several domains may tell of any of them.
    readers = tuple(domains) if len(domains) == 1 else ()
    audit = Audit(time.time(), caller, "refused", detail, readers, key)
    controller.store.audit_refusal(refused.code, audit)
