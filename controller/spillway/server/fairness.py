"""Each call waits in a line of its own client's, so that a flood holds up only its sender."""

import math
from collections.abc import Callable
from enum import Enum
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from spillway.api.messages import Code, Refusal, Refused
from spillway.server import runner
from spillway.server.connection import Connection
from spillway.server.context import HTTP_STATUS, ITS_SHARE, respond
from spillway.server.share import Share


class Line(Enum):
    """Each with the seconds for which it may save up its share."""

    CALLS = 0.5
    # Those who need no token do not wait behind those who lack one.
    PUBLIC = 0.25
    # Taking up a full table is much work at once, and an agent's beats must follow it on time.
    STREAMS = 5.0
    # What ends a bypass takes turns, and is never slowed.
    URGENT = math.inf


def fairness(
    caller_of: Callable[[web.Request], str],
    line_of: Callable[[web.Request], Line] = lambda request: Line.CALLS,
    answer: type[Refused] = Refused,
) -> Middleware:
    """The outermost middleware, since even a refusal is work."""
    shares: dict[tuple[str | None, Line], Share] = {}

    @web.middleware
    async def take_turns(request: web.Request, handler: Handler) -> web.StreamResponse:
        line = line_of(request)
        try:
            caller = caller_of(request)
        except Refusal:
            caller, line = None, line if line is Line.PUBLIC else Line.CALLS
        if caller is None or cast(Connection, request.protocol).claim(caller):
            if (caller, line) not in shares:
                shares[caller, line] = Share(line.value)
            share = request[ITS_SHARE] = shares[caller, line]
            response = await share.run(handler(request))
            if request.method in ("GET", "HEAD") or response.status >= 400:
                share.pay_toll()
            return response
        if line is Line.URGENT:
            response = await handler(request)
        else:
            reason = f"a client has at most {runner.MAX_PER_CLIENT} connections in use"
            refused = answer(code=Code.RATE_LIMITED, reason=reason)
            response = respond(refused, HTTP_STATUS[Code.RATE_LIMITED])
        response.force_close()
        return response

    return take_turns
