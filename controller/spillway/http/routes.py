"""The routes for status, shunts, sensors and clusters."""

import heapq
from typing import Annotated

from pydantic import Field

from spillway.api import messages as m
from spillway.api.messages import Code
from spillway.api.status import Status
from spillway.api.values import Id, Text
from spillway.http.declare import OPERATORS, READERS, UNCONFIRMED, WRITERS, Call, Params, route
from spillway.model.shunt import Key

_SHUNT = "/api/v1/shunts/{id}"
_GROUP_DRAIN = "/api/v1/domains/{domain}/groups/{group}/drain"
_MEMBER_DRAIN = "/api/v1/domains/{domain}/members/{member}/drain"

_NOT_GRANTED = [
    Code.TOO_WIDE,
    Code.CONFLICT,
    Code.TABLE_FULL,
    Code.ENDED,
    Code.HELD,
    Code.OBSERVED,
    Code.RATE_LIMITED,
    Code.SWITCH_ERROR,
    Code.UNAVAILABLE,
]
_NOT_CHANGED = [Code.CONFLICT, Code.UNAVAILABLE]


class _Own(Params):
    id: Id


class _Anyones(_Own):
    client: Id | None = None


class _Revoke(_Anyones):
    reason: Text = ""


class _Sensor(Params):
    sensor: Id


class _Domain(Params):
    domain: Id


class _Group(_Domain):
    group: Id


class _Member(_Domain):
    member: Id


class _Filters(Params):
    client: Id | None = None
    id: Id | None = None
    domain: Id | None = None
    action: m.Action | None = None
    after: Text = ""
    limit: Annotated[int, Field(ge=1, le=m.MAX_PAGE)] = m.MAX_PAGE


@route("GET", "/api/v1/status", roles=READERS)
async def get_status(call: Call) -> Status:
    """Tell how the switches, domains and connected clients stand."""
    return call.scope.status(call.controller.status())


@route("GET", "/api/v1/shunts", roles=READERS)
async def list_shunts(call: Call, params: _Filters) -> m.ShuntPage:
    """List live shunts. Pass an answer's `next` as `after` for more."""
    client = params.client if call.client.role.sees_all else _owner(call, params.client)
    live, reaches = call.controller.shunts.active, call.client.reaches
    after = tuple(params.after.split("/"))
    keys = heapq.nsmallest(
        params.limit + 1,
        (
            key
            for key, found in live.items()
            if key > after
            and client in (None, key.client)
            and reaches(found.shunt.domain)
            and params.id in (None, key.id)
            and params.domain in (None, found.shunt.domain)
            and params.action in (None, found.shunt.action)
        ),
    )
    page = keys[: params.limit]
    shunts = [call.controller.shunts.view(live[key]) for key in page]
    return m.ShuntPage(shunts=shunts, next=str(page[-1]) if page != keys else None)


@route("GET", _SHUNT, roles=READERS, refusals=[Code.UNAVAILABLE], urgent=OPERATORS)
async def get_shunt(call: Call, params: _Anyones) -> m.Outcome:
    """Find a shunt, live or ended. `client` names another client's."""
    key = Key(_owner(call, params.client), params.id)
    return _if_seen(call, key, await call.controller.shunts.find(key))


@route("PUT", _SHUNT, roles=WRITERS, refusals=_NOT_GRANTED)
async def put_shunt(call: Call, params: _Own, body: m.ShuntRequest) -> m.Outcome:
    """Install a shunt. Asking again changes nothing, so a retry is safe."""
    return _if_live(await call.controller.shunts.request(Key(call.name, params.id), body))


@route("POST", f"{_SHUNT}/renew", roles=WRITERS, refusals=_NOT_GRANTED)
async def renew_shunt(call: Call, params: _Own, body: m.Renewal) -> m.Outcome:
    """Set a shunt's deadline to `lifetime` seconds from now."""
    return _if_live(await call.controller.shunts.renew(Key(call.name, params.id), body.lifetime))


@route(
    "DELETE",
    _SHUNT,
    roles=WRITERS,
    refusals=[Code.UNAVAILABLE],
    otherwise=UNCONFIRMED,
    urgent=WRITERS,
)
async def revoke_shunt(call: Call, params: _Revoke) -> m.Outcome:
    """Revoke a shunt. An operator's `client` names another client's."""
    key = Key(_owner(call, params.client), params.id)
    outcome = await call.controller.shunts.revoke(key, call.name, params.reason)
    return outcome if key.client == call.name else _if_seen(call, key, outcome)


@route("PUT", "/api/v1/sensors/{sensor}/load", roles=WRITERS, refusals=[Code.RATE_LIMITED])
async def put_load(call: Call, params: _Sensor, body: m.Load) -> m.Done:
    """Report a sensor's load."""
    call.controller.report_load(call.name, params.sensor, body)
    return m.Done()


@route("PUT", _GROUP_DRAIN, roles=OPERATORS, refusals=_NOT_CHANGED, otherwise=UNCONFIRMED)
async def drain_group(call: Call, params: _Group) -> m.Done:
    """Take a sensor group out of service."""
    sensors = call.controller.domain_for(call.name, params.domain).sensors
    return m.Done(confirmed=await sensors.drain(params.group, call.name, drained=True))


@route("DELETE", _GROUP_DRAIN, roles=OPERATORS, refusals=_NOT_CHANGED, otherwise=UNCONFIRMED)
async def restore_group(call: Call, params: _Group) -> m.Done:
    """Put a sensor group back in service."""
    sensors = call.controller.domain_for(call.name, params.domain).sensors
    return m.Done(confirmed=await sensors.drain(params.group, call.name, drained=False))


@route("PUT", _MEMBER_DRAIN, roles=OPERATORS, refusals=_NOT_CHANGED, otherwise=UNCONFIRMED)
async def drain_member(call: Call, params: _Member) -> m.Done:
    """Take a member of a firewall cluster out of service."""
    cluster = call.controller.cluster_for(call.name, params.domain)
    return m.Done(confirmed=await cluster.drain(params.member, call.name, drained=True))


@route("DELETE", _MEMBER_DRAIN, roles=OPERATORS, refusals=_NOT_CHANGED, otherwise=UNCONFIRMED)
async def restore_member(call: Call, params: _Member) -> m.Done:
    """Put a member of a firewall cluster back in service."""
    cluster = call.controller.cluster_for(call.name, params.domain)
    return m.Done(confirmed=await cluster.drain(params.member, call.name, drained=False))


@route(
    "PUT",
    "/api/v1/domains/{domain}/cluster",
    roles=OPERATORS,
    refusals=_NOT_CHANGED,
    otherwise=UNCONFIRMED,
)
async def resize_cluster(call: Call, params: _Domain, body: m.Size) -> m.Done:
    """Set how many of a firewall cluster's members are active."""
    cluster = call.controller.cluster_for(call.name, params.domain)
    return m.Done(confirmed=await cluster.resize(body.active, call.name))


def _owner(call: Call, named: str | None) -> str:
    if named not in (None, call.name) and not call.client.role.sees_all:
        raise m.Refusal(Code.FORBIDDEN, "this token reaches only its own shunts")
    return named or call.name


def _if_seen(call: Call, key: Key, outcome: m.Outcome) -> m.Outcome:
    if not call.scope.sees(outcome, key.client):
        raise m.Refusal(Code.NOT_FOUND, f"there is no shunt {key}")
    return outcome


def _if_live(outcome: m.Outcome) -> m.Outcome:
    if outcome.status == "ended":
        raise m.Refusal(Code.ENDED, f"{outcome.id} has ended ({outcome.reason}); choose a new id")
    return outcome
