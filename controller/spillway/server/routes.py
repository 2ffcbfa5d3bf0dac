"""The HTTP routes. Each checks its input and the caller's role, and leaves the rest to others."""

import heapq
from typing import Annotated

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field

from spillway import views
from spillway.api import messages as m
from spillway.api.values import Id, Text
from spillway.config.clients import Role
from spillway.core.limits import check_writer
from spillway.core.shunts import Key
from spillway.server.context import CALLER, CONTROLLER, read_body, respond

table = web.RouteTableDef()


class _Params(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Own(_Params):
    id: Id


class _Anyones(_Own):
    client: Id | None = None


class _Revoke(_Anyones):
    reason: Text = ""


class _Sensor(_Params):
    sensor: Id


class _Domain(_Params):
    domain: Id


class _Group(_Domain):
    group: Id


class _Member(_Domain):
    member: Id


class _Filters(_Params):
    client: Id | None = None
    id: Id | None = None
    domain: Id | None = None
    action: m.Action | None = None
    after: Text = ""
    limit: Annotated[int, Field(ge=1, le=m.MAX_PAGE)] = m.MAX_PAGE


@table.get("/api/v1/status")
async def status(request: web.Request) -> web.Response:
    return respond(request.app[CONTROLLER].status())


@table.get("/api/v1/shunts")
async def list_shunts(request: web.Request) -> web.Response:
    want = _Filters.model_validate(_params(request))
    client = want.client
    if not _role(request).sees_all:
        client = _owner(request, client)
    live = request.app[CONTROLLER].shunts.live
    after = tuple(want.after.split("/"))
    keys = heapq.nsmallest(
        want.limit + 1,
        (
            key
            for key, found in live.items()
            if key > after
            and client in (None, key.client)
            and want.id in (None, key.id)
            and want.domain in (None, found.shunt.domain)
            and want.action in (None, found.shunt.action)
        ),
    )
    page = keys[: want.limit]
    shunts = [views.view(live[key].shunt, live[key].claim.meter) for key in page]
    return respond(m.ShuntPage(shunts=shunts, next=str(page[-1]) if page != keys else None))


@table.get("/api/v1/shunts/{id}")
async def get_shunt(request: web.Request) -> web.Response:
    params = _Anyones.model_validate(_params(request))
    return respond(
        request.app[CONTROLLER].shunts.find(Key(_owner(request, params.client), params.id))
    )


@table.put("/api/v1/shunts/{id}")
async def put_shunt(request: web.Request) -> web.Response:
    key = Key(_writer(request), _Own.model_validate(_params(request)).id)
    shunt = m.ShuntRequest.model_validate_json(await read_body(request))
    return _respond_if_live(await request.app[CONTROLLER].shunts.request(key, shunt))


@table.post("/api/v1/shunts/{id}/renew")
async def renew_shunt(request: web.Request) -> web.Response:
    key = Key(_writer(request), _Own.model_validate(_params(request)).id)
    renewal = m.Renewal.model_validate_json(await read_body(request))
    return _respond_if_live(await request.app[CONTROLLER].shunts.renew(key, renewal.lifetime))


@table.delete("/api/v1/shunts/{id}")
async def delete_shunt(request: web.Request) -> web.Response:
    actor, params = _writer(request), _Revoke.model_validate(_params(request))
    key = Key(_owner(request, params.client), params.id)
    outcome = await request.app[CONTROLLER].shunts.revoke(key, actor, params.reason)
    return respond(outcome, 200 if outcome.confirmed else 202)


@table.put("/api/v1/sensors/{sensor}/load")
async def put_load(request: web.Request) -> web.Response:
    sensor = _Sensor.model_validate(_params(request)).sensor
    load = m.Load.model_validate_json(await read_body(request))
    request.app[CONTROLLER].report_load(request[CALLER], sensor, load)
    return respond(m.Done())


@table.put("/api/v1/domains/{domain}/groups/{group}/drain")
@table.delete("/api/v1/domains/{domain}/groups/{group}/drain")
async def drain_group(request: web.Request) -> web.Response:
    params = _Group.model_validate(_params(request))
    confirmed = await request.app[CONTROLLER].drain(
        request[CALLER], params.domain, params.group, drained=request.method == "PUT"
    )
    return _done(confirmed)


@table.put("/api/v1/domains/{domain}/members/{member}/drain")
@table.delete("/api/v1/domains/{domain}/members/{member}/drain")
async def drain_member(request: web.Request) -> web.Response:
    params, actor = _Member.model_validate(_params(request)), request[CALLER]
    cluster = request.app[CONTROLLER].cluster_for(actor, params.domain)
    return _done(await cluster.drain(params.member, actor, drained=request.method == "PUT"))


@table.put("/api/v1/domains/{domain}/cluster")
async def resize_cluster(request: web.Request) -> web.Response:
    params, actor = _Domain.model_validate(_params(request)), request[CALLER]
    cluster = request.app[CONTROLLER].cluster_for(actor, params.domain)
    size = m.Size.model_validate_json(await read_body(request))
    return _done(await cluster.resize(size.active, actor))


def _done(confirmed: bool) -> web.Response:
    return respond(m.Done(confirmed=confirmed), 200 if confirmed else 202)


def _params(request: web.Request) -> dict[str, str]:
    return {**request.query, **request.match_info}


def _role(request: web.Request) -> Role:
    return request.app[CONTROLLER].config.clients[request[CALLER]].role


def _writer(request: web.Request) -> str:
    check_writer(request.app[CONTROLLER].config.clients[request[CALLER]])
    return request[CALLER]


def _owner(request: web.Request, named: str | None) -> str:
    if named not in (None, request[CALLER]) and not _role(request).sees_all:
        raise m.Refusal(m.Code.FORBIDDEN, "this token reaches only its own shunts")
    return named or request[CALLER]


def _respond_if_live(outcome: m.Outcome) -> web.Response:
    if outcome.status == "ended":
        raise m.Refusal(m.Code.ENDED, f"{outcome.id} has ended ({outcome.reason}); choose a new id")
    return respond(outcome)
