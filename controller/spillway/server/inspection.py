"""The routes behind `spillway trace` and `spillway check`."""

from spillway import tracer
from spillway.api.inspection import TableView, Trace, TraceQuery
from spillway.api.messages import Code, Refusal
from spillway.api.values import Id
from spillway.openflow.switch import Switch
from spillway.server.declare import OVERSEERS, Call, Params, route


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


def _switch(call: Call, name: str) -> Switch:
    if name not in (switches := call.controller.switches):
        raise Refusal(Code.NOT_FOUND, f"there is no switch {name}; there are: {', '.join(switches)}")
    return switches[name]
