"""What a reload means for the requests and the streams that were let in before it."""

from contextlib import nullcontext

from aiohttp import web
from aiohttp.typedefs import Handler

from spillway.api.client import token_digest
from spillway.api.messages import Code, Refusal
from spillway.config.clients import Role
from spillway.config.load import Site
from spillway.http.context import CALLER, CONTROLLER, read_body
from spillway.http.declare import ROUTES
from spillway.shunts import limits


def terms(request: web.Request, site: Site) -> tuple[object, ...] | None:
    """What a stream's client was told or given when it connected. None if its token has gone."""
    token = request.headers.get("Authorization", "").partition(" ")[2].strip()
    if (name := site.client_by_digest.get(token_digest(token))) is None:
        return None
    config, client = site.config, site.config.clients[name]
    reported_to = any(other.report_to == name for other in config.clients.values())
    welcome = limits.allows_early(config, client), client.max_lifetime, reported_to
    domains = config.domains_of(client).items() if client.role is Role.FIREWALL else ()
    place = [(each, domain.cluster is None) for each, domain in domains]
    return name, client.role, welcome, place, client.addresses, client.report_to


@web.middleware
async def between_reloads(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A change is made wholly under one config, and only by a caller whom that config knows."""
    if request.method in ("GET", "HEAD") or CALLER not in request:
        return await handler(request)
    controller = request.app[CONTROLLER]
    before = controller.site
    # Outside the gate, or a slow sender could hold up a reload. The handler gets it again.
    await read_body(request)
    declared = request.app.get(ROUTES, {}).get(request.match_info.route)
    async with controller.reload_lock if declared is None or declared.gated else nullcontext():
        if controller.site is not before and not _is_still_known(request, before, controller.site):
            raise Refusal(Code.UNAVAILABLE, "a reload has changed this client; ask again")
        return await handler(request)


def _is_still_known(request: web.Request, before: Site, after: Site) -> bool:
    if "Authorization" in request.headers:
        return terms(request, before) == terms(request, after)
    return before.config.scipass == after.config.scipass
