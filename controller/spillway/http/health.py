"""For a supervisor or a monitor. They need no token, so they name nothing of the site."""

from spillway.api.values import Outbound
from spillway.app.controller import Controller
from spillway.http.declare import NO_TOKEN, Call, route


class Health(Outbound):
    alive: bool
    # As `/readyz` has it. It leaves the status at 200, since a restart would mend none of that.
    ready: bool


class Readiness(Outbound):
    ready: bool
    # Every switch is connected, reconciled and not degraded.
    switches: bool
    # The store can be written, and lacks no change.
    store: bool
    # No background work has failed.
    tasks: bool


@route("GET", "/healthz", roles=NO_TOKEN)
async def get_health(call: Call) -> Health:
    """Answer, for as long as the controller's loop runs."""
    return Health(alive=True, ready=_readiness(call.controller).ready)


@route("GET", "/readyz", roles=NO_TOKEN, otherwise=(503, "ready"))
async def get_readiness(call: Call) -> Readiness:
    """Say whether the switches, the store and the background tasks all work."""
    return _readiness(call.controller)


def _readiness(controller: Controller) -> Readiness:
    switches = all(switch.state == "ready" for switch in controller.backend.status())
    store, tasks = controller.store.problem is None, not controller.faults.current()
    return Readiness(
        ready=switches and store and tasks, switches=switches, store=store, tasks=tasks
    )
