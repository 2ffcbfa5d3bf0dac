"""For a supervisor or a monitor. They need no token, so they name nothing of the site."""

from spillway.api.base import Outbound
from spillway.server.declare import NO_TOKEN, Call, route


class Health(Outbound):
    alive: bool


class Readiness(Outbound):
    ready: bool
    # Every switch is connected and reconciled.
    switches: bool
    # No change is waiting for a store that has failed.
    store: bool


@route("GET", "/healthz", roles=NO_TOKEN)
async def get_health(call: Call) -> Health:
    """Answer, for as long as the controller's loop runs."""
    return Health(alive=True)


@route("GET", "/readyz", roles=NO_TOKEN, otherwise=(503, "ready"))
async def get_readiness(call: Call) -> Readiness:
    """Say whether shunts can be installed on every switch."""
    switches = all(switch.ready for switch in call.controller.switches.values())
    store = not call.controller.journal.unsaved
    return Readiness(ready=switches and store, switches=switches, store=store)
