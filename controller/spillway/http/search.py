"""The routes for searching the live shunts, and for a token's name."""

from spillway.api.search import Found, Identity, Search
from spillway.http.declare import OVERSEERS, READERS, Call, Params, route
from spillway.shunts.search import search


class _Search(Search, Params):
    pass


@route("GET", "/api/v1/whoami", roles=READERS)
async def get_identity(call: Call) -> Identity:
    """Tell a token its name and its role."""
    return Identity(name=call.name, role=call.client.role)


@route("GET", "/api/v1/search", roles=OVERSEERS)
async def search_shunts(call: Call, params: _Search) -> Found:
    """Search and sort the live shunts, and total the bypasses of the busiest policies."""
    return await search(call.controller.shunts, params, call.client)
