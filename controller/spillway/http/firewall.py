"""The WebSocket for a firewall's agent. It is apart so that no request can hold up its answers."""

from aiohttp import web
from pydantic import ValidationError

from spillway.api import firewall
from spillway.api.messages import Code, Refused
from spillway.api.values import explain
from spillway.config.clients import Role
from spillway.http.channel import Channel
from spillway.http.declare import Call, Messages, route

AGENTS = web.AppKey("agents", dict[str, Channel])


@route(
    "GET",
    "/api/v1/firewall",
    roles={Role.FIREWALL},
    messages=Messages(firewall.OP, firewall.EVENT),
    urgent={Role.FIREWALL},
)
async def open_agent_stream(call: Call) -> web.WebSocketResponse:
    """Open the WebSocket of a firewall's agent."""
    controller, agents, name = call.controller, call.request.app[AGENTS], call.name
    [domain] = controller.config.domains_of(call.client)
    channel = Channel(call.request)
    async with channel.opened():
        # After a crash, the old stream can outlast the agent by several seconds.
        if name in agents:
            agents[name].abort("another agent has connected with the same token")
        agents[name] = channel
        firewalls = controller.domains[domain].firewalls
        firewalls.join(name, channel.send)
        channel.log.info("firewall agent %s connected", name)
        try:
            async for message in channel.messages():
                firewalls.receive(name, firewall.OP.validate_json(message))
        except ValidationError as error:
            channel.audit(Refused(code=Code.INVALID, reason=explain(error)))
            channel.abort(explain(error))
        finally:
            if agents.get(name) is channel:
                del agents[name]
                firewalls.leave(name)
                channel.log.warning("lost firewall agent %s", name)
    return channel.socket
