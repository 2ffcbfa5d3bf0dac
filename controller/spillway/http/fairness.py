"""Each call waits in a line of its own client's, so that a flood holds up only its sender."""

import math
from collections.abc import Callable
from enum import Enum
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from spillway.api.messages import Code, Refusal, Refused
from spillway.http import runner
from spillway.http.connection import Connection
from spillway.http.context import HTTP_STATUS, ITS_SHARE, REFUSED, respond
from spillway.http.refused import audit_call
from spillway.http.share import Share


class Line(Enum):
    """Each with the seconds for which it may save up its share."""

    CALLS = 0.5
    # Those who need no token do not wait behind those who lack one.
    PUBLIC = 0.25
    # Taking up a full table is much work at once.
    STREAMS = 5.0
    # What ends a bypass, and a firewall's beats, take turns and are never slowed.
    URGENT = math.inf


def fairness(
    caller_of: Callable[[web.Request], str],
    line_of: Callable[[web.Request, str | None], Line] = lambda request, caller: Line.CALLS,
    answer: type[Refused] = Refused,
) -> Middleware:
    """The outermost middleware, since even a refusal is work."""
    shares: dict[tuple[str | None, Line], Share] = {}

    @web.middleware
    async def take_turns(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            caller = caller_of(request)
        except Refusal:
            caller = None
        line = line_of(request, caller)
        connection = cast(Connection, request.protocol)
        has_room = caller is None or connection.claim(caller)
        if has_room or line is Line.URGENT:
            if (caller, line) not in shares:
                shares[caller, line] = Share(line.value)
            share = request[ITS_SHARE] = shares[caller, line]
            connection.intake = share.intake
            response = await share.run(handler(request))
            if request.method in ("GET", "HEAD") or response.status >= 400:
                share.pay_toll()
        else:
            reason = f"a client has at most {runner.MAX_PER_CLIENT} connections in use"
            refused = request[REFUSED] = answer(code=Code.RATE_LIMITED, reason=reason)
            response = respond(refused, HTTP_STATUS[Code.RATE_LIMITED])
        if REFUSED in request:
            audit_call(request, caller)
        if not has_room:
            response.force_close()
        return response

    return take_turns
