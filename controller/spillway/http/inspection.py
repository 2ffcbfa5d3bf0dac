"""The routes behind `spillway trace`, `spillway check` and `spillway adopt`."""

from spillway.api.inspection import Probe, TableView, Trace, TraceQuery
from spillway.api.messages import Code, Refusal
from spillway.api.status import SwitchStatus
from spillway.api.values import Id
from spillway.http.declare import OPERATORS, OVERSEERS, Call, Params, route
from spillway.inspect.switches import Switch, openflow, table_view
from spillway.inspect.trace import trace


class _Switch(Params):
    switch: Id


@route("GET", "/api/v1/trace", roles=OVERSEERS, refusals=[Code.NOT_FOUND])
async def trace_packet(call: Call, params: TraceQuery) -> Trace:
    """Tell which path a packet takes, to which sensors, and why.

    `proto` is IP's protocol number, and `flags` the byte of TCP's. Without `in_port`, the packet
    enters where its source address lives.
    """
    domains = call.controller.config.domains_of(call.client)
    return await trace(call.controller, domains, params)


@route("GET", "/api/v1/switches/{switch}/table", roles=OVERSEERS)
async def get_table(call: Call, params: _Switch) -> TableView:
    """List the entries and groups that the controller keeps in a switch."""
    return await table_view(call.controller, _whole_switch(call, params.switch))


@route(
    "POST",
    "/api/v1/switches/{switch}/probe",
    roles=OPERATORS,
    refusals=[Code.CONFLICT, Code.UNAVAILABLE],
)
async def probe_switch(call: Call, params: _Switch) -> Probe:
    """Try what a switch can do, with entries that no packet reaches. It takes a few seconds."""
    switch = _switch(call, params.switch)
    switch.check_ready()
    _note(call, "probed", switch)
    hidden = call.scope.hidden_ports(switch.name)
    found = await switch.probe()
    up, down = ([p for p in each if p not in hidden] for each in (found.ports_up, found.ports_down))
    return found.model_copy(update={"ports_up": up, "ports_down": down})


@route("POST", "/api/v1/switches/{switch}/adopt", roles=OPERATORS, refusals=[Code.UNAVAILABLE])
async def adopt_switch(call: Call, params: _Switch) -> SwitchStatus:
    """Settle a disputed switch in favour of the connected device and of this controller."""
    switch = _whole_switch(call, params.switch)
    await switch.adopt()
    _note(call, "adopted", switch)
    return switch.status()


def _switch(call: Call, name: str) -> Switch:
    if name not in (switches := call.scope.switches):
        raise Refusal(
            Code.NOT_FOUND, f"there is no switch {name}; there are: {', '.join(switches)}"
        )
    return openflow(call.controller).switches[name]


def _whole_switch(call: Call, name: str) -> Switch:
    switch = _switch(call, name)
    if not call.scope.has_all_of_switch(name):
        raise Refusal(Code.FORBIDDEN, f"switch {name} has domains that this token lacks")
    return switch


def _note(call: Call, event: str, switch: Switch) -> None:
    domains = call.controller.config.domains_on(switch.name)
    call.controller.store.audit(call.name, event, f"switch {switch.name}", domains)
