"""The routes behind `spillway trace`, `spillway check` and `spillway adopt`."""

from spillway.api.inspection import Probe, TableView, Trace, TraceQuery
from spillway.api.messages import Code, Refusal
from spillway.api.status import SwitchStatus
from spillway.api.values import Id
from spillway.inspection import tracer
from spillway.openflow.probe import probe
from spillway.openflow.switch import Switch
from spillway.server.declare import OPERATORS, OVERSEERS, Call, Params, route


class _Switch(Params):
    switch: Id


@route("GET", "/api/v1/trace", roles=OVERSEERS, refusals=[Code.NOT_FOUND])
async def trace_packet(call: Call, params: TraceQuery) -> Trace:
    """Tell which path a packet takes, to which sensors, and why.

    `proto` is IP's protocol number, and `flags` the byte of TCP's. Without `in_port`, the packet
    enters where its source address lives.
    """
    domains = call.controller.config.domains_of(call.client)
    return await tracer.trace(call.controller, domains, params)


@route("GET", "/api/v1/switches/{switch}/table", roles=OVERSEERS)
async def get_table(call: Call, params: _Switch) -> TableView:
    """List the entries and groups that the controller keeps in a switch."""
    return await tracer.table_view(call.controller, _switch(call, params.switch))


@route(
    "POST",
    "/api/v1/switches/{switch}/probe",
    roles=OPERATORS,
    refusals=[Code.CONFLICT, Code.UNAVAILABLE],
)
async def probe_switch(call: Call, params: _Switch) -> Probe:
    """Try what a switch can do, with entries that no packet reaches. It takes a few seconds."""
    switch = _switch(call, params.switch)
    if switch.name not in {
        d.switch for d in call.controller.config.domains_of(call.client).values()
    }:
        raise Refusal(Code.FORBIDDEN, f"this token has no domain on switch {switch.name}")
    switch.check_ready()
    call.controller.journal.note(call.name, "probed", f"switch {switch.name}")
    return await probe(switch)


@route("POST", "/api/v1/switches/{switch}/adopt", roles=OPERATORS, refusals=[Code.UNAVAILABLE])
async def adopt_switch(call: Call, params: _Switch) -> SwitchStatus:
    """Settle a disputed switch in favour of the connected device and of this controller."""
    switch, config = _switch(call, params.switch), call.controller.config
    if not config.domains_on(switch.name).keys() <= config.domains_of(call.client).keys():
        raise Refusal(Code.FORBIDDEN, f"switch {switch.name} has domains that this token lacks")
    await switch.adopt()
    call.controller.journal.note(call.name, "adopted", f"switch {switch.name}")
    return switch.status()


def _switch(call: Call, name: str) -> Switch:
    if name not in (switches := call.controller.switches):
        raise Refusal(
            Code.NOT_FOUND, f"there is no switch {name}; there are: {', '.join(switches)}"
        )
    return switches[name]
