"""The `/scipass` routes: who may call them, and what each of their URLs names."""

import asyncio
import ipaddress
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Literal

from aiohttp import web
from aiohttp.typedefs import Handler

from spillway.api.messages import Action, Code, Load, Refusal, Refused
from spillway.api.values import parse_dpid, printable
from spillway.app.controller import Controller
from spillway.config.schema import SciPassDomain
from spillway.http.app import REFUSED, authenticate, base_app
from spillway.http.routing import CALLER, CONTROLLER, Call
from spillway.inspect.switches import openflow, scipass_entries, scipass_switch
from spillway.model.shunt import ActiveShunt
from spillway.scipass import answers
from spillway.scipass.flows import FlowBody, Flows, LoadBody, parse_body
from spillway.sensors.balancer import Balancer
from spillway.shunts import limits
from spillway.util.rate_limit import RateLimitedLog

log = logging.getLogger(__name__)

_LOG = web.AppKey("log", RateLimitedLog)
_FLOWS = web.AppKey("flows", Flows)
_SWITCH = "/scipass/switch/{dpid}"
_DOMAIN = _SWITCH + "/domain/{domain}"
# How many entries are encoded before other work gets a turn.
_BATCH = 200

table = web.RouteTableDef()


class _Failure(Refused):
    success: Literal[0] = 0


def scipass_app(controller: Controller) -> web.Application:
    app = base_app(controller, _identify, _Failure)
    app.middlewares.insert(0, _log_refusals)
    app[_FLOWS] = Flows(controller)
    app[_LOG] = RateLimitedLog(log)
    app.add_routes(table)
    return app


def _identify(request: web.Request) -> str:
    settings = request.app[CONTROLLER].config.scipass
    if not settings.enabled:
        raise Refusal(Code.NOT_FOUND, "a reload has turned these routes off")
    # A wrong token is refused even from an open address: it was meant to have other limits.
    if "Authorization" in request.headers:
        return authenticate(request)
    source = ipaddress.ip_address(request.remote.partition("%")[0]) if request.remote else None
    if not (settings.client and source and any(source in net for net in settings.open_to)):
        raise Refusal(
            Code.UNAUTHORIZED,
            f"{source} is not in scipass.open_to; send a token, as Authorization: Bearer TOKEN",
        )
    # Otherwise any web page could act through a browser on a listed host.
    if "Origin" in request.headers:
        raise Refusal(Code.UNAUTHORIZED, "a request from a web page needs a token")
    return settings.client


@web.middleware
async def _log_refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Log a refused change. SciPass's Bro script never reads the answer."""
    response = await handler(request)
    if request.method == "PUT" and REFUSED in request:
        what = f"{request.remote} {request.path:.80}: {request[REFUSED].reason}"
        request.app[_LOG].warning("refused %s", printable(what))
    return response


@table.put("/scipass/flows/{kind:good|bad}_flow")
async def put_flow(request: web.Request) -> web.Response:
    limits.check_writer(Call(request).client)
    action = Action.BLOCK if request.match_info["kind"] == "bad" else Action.BYPASS
    await request.app[_FLOWS].put(
        request[CALLER], action, parse_body(FlowBody, await request.read())
    )
    return web.json_response({"success": 1})


@table.get("/scipass/flows/get_{kind:good|bad}_flows")
async def get_flows(request: web.Request) -> web.StreamResponse:
    settings, bad = request.app[CONTROLLER].config.scipass, request.match_info["kind"] == "bad"
    rows = (
        entry | {"domain": settings.domain_name(active.shunt.domain)}
        for active in _shunts(request)
        if (active.shunt.action is Action.BLOCK) == bad
        for entry in scipass_entries(
            request.app[CONTROLLER], active.shunt.domain, [active.key], default_paths=False
        )
    )
    return await _send_list(request, rows)


@table.put("/scipass/sensor/load")
async def put_load(request: web.Request) -> web.Response:
    controller, client = request.app[CONTROLLER], Call(request).client
    config, body = controller.config, parse_body(LoadBody, await request.read())
    # SciPass let a sensor be in several groups. Here that is several sensors with one alias.
    aliases: dict[str, str] = {}
    for name, domain in config.domains_of(client).items():
        aliases |= _sensors(config.scipass.of(name), domain.group_of_sensor)
    sensors = _matching(aliases, body.sensor_id) or [body.sensor_id]
    for sensor in sensors:
        limits.find_sensor(config, client, sensor)
    for sensor in sensors:
        controller.report_load(request[CALLER], sensor, Load(load=body.load))
    return web.json_response(text="null")


@table.get("/scipass/switches")
async def get_switches(request: web.Request) -> web.Response:
    scope = Call(request).scope
    switches = (openflow(request.app[CONTROLLER]).switches[name] for name in scope.switches)
    return web.json_response(
        [scipass_switch(s, scope.hidden_ports(s.name)) for s in switches if s.connection]
    )


@table.get(_SWITCH + "/domains")
async def get_domains(request: web.Request) -> web.Response:
    return web.json_response(list(_domains(request).values()))


@table.get(_SWITCH + "/flows")
@table.get(_DOMAIN + "/flows")
async def get_entries(request: web.Request) -> web.StreamResponse:
    names = [_domain(request)[0].name] if "domain" in request.match_info else _domains(request)
    controller, keys = request.app[CONTROLLER], [active.key for active in _shunts(request)]
    rows = (
        entry
        for name in names
        for entry in scipass_entries(controller, name, keys, default_paths=True)
    )
    return await _send_list(request, rows)


@table.get(_DOMAIN)
async def get_domain(request: web.Request) -> web.Response:
    return web.json_response(answers.domain(_domain(request)[0]))


@table.get(_DOMAIN + "/sensor_groups")
async def get_groups(request: web.Request) -> web.Response:
    balancer, old = _domain(request)
    groups = balancer.domain.sensor_groups
    return web.json_response({old.group_name(g): answers.group(balancer, old, g) for g in groups})


@table.get(_DOMAIN + "/sensor_group/{group}")
@table.get(_DOMAIN + "/sensor_group/{group}/sensor/{sensor}")
async def get_group(request: web.Request) -> web.Response:
    balancer, old = _domain(request)
    groups = balancer.domain.sensor_groups
    group = _find(request, "group", {name: old.group_name(name) for name in groups})
    if "sensor" not in request.match_info:
        return web.json_response(answers.group(balancer, old, group))
    sensor = _find(request, "sensor", _sensors(old, groups[group].sensors))
    return web.json_response(answers.sensor(balancer, old, sensor))


@table.get(_DOMAIN + "/sensor/{sensor}")
async def get_sensor_status(request: web.Request) -> web.Response:
    balancer, old = _domain(request)
    found = _matching(_sensors(old, balancer.domain.group_of_sensor), request.match_info["sensor"])
    return web.json_response(min((answers.sensor_status(balancer, s) for s in found), default=-1))


def _shunts(request: web.Request) -> list[ActiveShunt]:
    """Return the active shunts that the caller may see."""
    client, caller = Call(request).client, request[CALLER]
    sees_all = client.role.sees_all
    return [
        live
        for key, live in request.app[CONTROLLER].shunts.active.items()
        if (sees_all or key.client == caller) and client.reaches(live.shunt.domain)
    ]


def _matching(aliases: Mapping[str, str], wanted: str) -> list[str]:
    """Return the ids that had this name in SciPass or, if none did, the id with this name."""
    found = [name for name, alias in aliases.items() if alias == wanted]
    return found or [name for name in aliases if name == wanted]


def _find(request: web.Request, kind: str, aliases: Mapping[str, str]) -> str:
    wanted = request.match_info[kind]
    if found := _matching(aliases, wanted):
        return found[0]
    known = ", ".join(aliases.values()) or "none"
    raise Refusal(Code.NOT_FOUND, f"there is no {kind} {wanted:.80}; there are: {known}")


def _sensors(old: SciPassDomain, names: Iterable[str]) -> dict[str, str]:
    return {name: old.sensor_name(name) for name in names}


def _domains(request: web.Request) -> dict[str, str]:
    """Return the caller's domains on the URL's switch, each with its alias."""
    config = request.app[CONTROLLER].config
    try:
        dpid = parse_dpid(request.match_info["dpid"])
    except ValueError as error:
        raise Refusal(Code.NOT_FOUND, str(error)) from None
    if all(config.switches[name].dpid != dpid for name in Call(request).scope.switches):
        raise Refusal(Code.NOT_FOUND, f"there is no switch {dpid:016x} in this client's domains")
    return {
        name: config.scipass.domain_name(name)
        for name, domain in config.domains_of(Call(request).client).items()
        if any(config.switches[switch].dpid == dpid for switch in domain.switches)
    }


def _domain(request: web.Request) -> tuple[Balancer, SciPassDomain]:
    controller, name = request.app[CONTROLLER], _find(request, "domain", _domains(request))
    return controller.domains[name].sensors, controller.config.scipass.of(name)


async def _send_list(request: web.Request, rows: Iterator[answers.Json]) -> web.StreamResponse:
    """Send a JSON list in pieces. It may have half a million entries, and there are no pages."""
    response, separator = web.StreamResponse(headers={"Content-Type": "application/json"}), ""
    with suppress(ConnectionError):
        await response.prepare(request)
        if request.method != "HEAD":
            await response.write(b"[")
            while batch := list(islice(rows, _BATCH)):
                await response.write((separator + json.dumps(batch)[1:-1]).encode())
                separator = ", "
                await asyncio.sleep(0)
            await response.write(b"]")
    return response
