"""The `/scipass` routes. Each finds what its URL names, and leaves the rest to others."""

import asyncio
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice

from aiohttp import web

from spillway.api.messages import Action, Code, Load, Refusal
from spillway.api.values import parse_dpid
from spillway.config.clients import ClientConfig
from spillway.config.scipass import SciPassDomain
from spillway.http.context import CALLER, CONTROLLER, read_body
from spillway.http.scope import Scope
from spillway.inspect.switches import openflow, scipass_entries, scipass_switch
from spillway.model.shunt import ActiveShunt
from spillway.scipass import answers
from spillway.scipass.bodies import FlowBody, LoadBody, parse
from spillway.scipass.flows import Flows
from spillway.sensors.balancer import Balancer
from spillway.shunts import limits

FLOWS = web.AppKey("flows", Flows)

_SWITCH = "/scipass/switch/{dpid}"
_DOMAIN = _SWITCH + "/domain/{domain}"
# Entries to encode before other work gets a turn.
_BATCH = 200

table = web.RouteTableDef()


@table.put("/scipass/flows/{kind:good|bad}_flow")
async def put_flow(request: web.Request) -> web.Response:
    limits.check_writer(_client(request))
    action = Action.BLOCK if request.match_info["kind"] == "bad" else Action.BYPASS
    await request.app[FLOWS].put(request[CALLER], action, parse(FlowBody, await read_body(request)))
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
    controller, client = request.app[CONTROLLER], _client(request)
    config, body = controller.config, parse(LoadBody, await read_body(request))
    # SciPass let one sensor be in several groups. Here it is several, with one alias.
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
    scope = _scope(request)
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


def _client(request: web.Request) -> ClientConfig:
    return request.app[CONTROLLER].config.clients[request[CALLER]]


def _scope(request: web.Request) -> Scope:
    return Scope(request.app[CONTROLLER].config, request[CALLER])


def _shunts(request: web.Request) -> list[ActiveShunt]:
    """Those that the caller may see."""
    client, caller = _client(request), request[CALLER]
    sees_all = client.role.sees_all
    return [
        live
        for key, live in request.app[CONTROLLER].shunts.active.items()
        if (sees_all or key.client == caller) and client.reaches(live.shunt.domain)
    ]


def _matching(aliases: Mapping[str, str], wanted: str) -> list[str]:
    """The ids that had this name in SciPass or, failing any, have it here."""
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
    """The caller's domains on the URL's switch, each with its alias."""
    config = request.app[CONTROLLER].config
    try:
        dpid = parse_dpid(request.match_info["dpid"])
    except ValueError as error:
        raise Refusal(Code.NOT_FOUND, str(error)) from None
    if all(config.switches[name].dpid != dpid for name in _scope(request).switches):
        raise Refusal(Code.NOT_FOUND, f"there is no switch {dpid:016x} in this client's domains")
    return {
        name: config.scipass.domain_name(name)
        for name, domain in config.domains_of(_client(request)).items()
        if config.switches[domain.switch].dpid == dpid
    }


def _domain(request: web.Request) -> tuple[Balancer, SciPassDomain]:
    controller, name = request.app[CONTROLLER], _find(request, "domain", _domains(request))
    return controller.domains[name].sensors, controller.config.scipass.of(name)


async def _send_list(request: web.Request, rows: Iterator[answers.Json]) -> web.StreamResponse:
    """In pieces: a table may have half a million entries, and these routes have no pages."""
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
