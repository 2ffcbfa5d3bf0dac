"""The routes for holds."""

from typing import Annotated

from pydantic import Field

from spillway.api.holds import (
    HoldList,
    HoldPreview,
    HoldRequest,
    HoldView,
    TargetText,
    parse_target,
)
from spillway.api.messages import MAX_PAGE, Code
from spillway.api.values import Id
from spillway.http.declare import OPERATORS, OVERSEERS, READERS, UNCONFIRMED, Call, Params, route

_HOLD = "/api/v1/holds/{id}"


class _Hold(Params):
    id: Id


class _Target(Params):
    target: TargetText


class _Listing(Params):
    revokes: Annotated[int, Field(ge=0, le=MAX_PAGE)] = MAX_PAGE


@route("GET", "/api/v1/holds", roles=READERS)
async def list_holds(call: Call, params: _Listing) -> HoldList:
    """List the holds, and the operators' revokes that still stand."""
    # A revoke names a shunt, which may be another client's.
    revokes = params.revokes if call.client.role.sees_all else 0
    found = call.controller.holds.listing(call.client, revokes)
    return HoldList(holds=call.scope.holds(found.holds), revokes=found.revokes)


@route("GET", "/api/v1/holds/preview", roles=OVERSEERS, urgent=OPERATORS)
async def preview_hold(call: Call, params: _Target) -> HoldPreview:
    """Tell what a hold would end, and the rate that would return to the firewall."""
    return call.controller.holds.preview(call.client, parse_target(params.target))


@route(
    "PUT",
    _HOLD,
    roles=OPERATORS,
    refusals=[Code.CONFLICT],
    otherwise=UNCONFIRMED,
    urgent=OPERATORS,
    gated=False,
)
async def put_hold(call: Call, params: _Hold, body: HoldRequest) -> HoldView:
    """End the bypasses and whitelists of a prefix, a policy or `all`, and refuse new ones."""
    return await call.controller.holds.place(call.name, call.client, params.id, body)


@route("DELETE", _HOLD, roles=OPERATORS, refusals=[Code.UNAVAILABLE])
async def release_hold(call: Call, params: _Hold) -> HoldView:
    """Release a hold, or let a revoked shunt be asked for again."""
    return await call.controller.holds.release(call.name, call.client, params.id)
