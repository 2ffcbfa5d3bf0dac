"""Each call waits in a queue of its own client's, so that a flood delays only its sender."""

import math
from collections.abc import Callable
from enum import Enum
from time import thread_time
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from spillway.api.messages import Code, Refusal, Refused
from spillway.http import runner
from spillway.http.context import HTTP_STATUS, REFUSED, THROTTLE, respond
from spillway.http.refused import audit_call
from spillway.http.runner import Connection, Throttle
from spillway.util.locks import KeyedLock


class Queue(Enum):
    """A client has one throttle for each of these. The value is the throttle's burst."""

    CALLS = 0.5
    # Calls that need no token do not wait behind calls that lack one.
    PUBLIC = 0.25
    # A client that reconnects asks for all its shunts at once.
    STREAMS = 5.0
    # Calls that end a bypass, and a firewall's heartbeats, take turns but are never slowed.
    URGENT = math.inf


def fairness(
    caller_of: Callable[[web.Request], str],
    queue_of: Callable[[web.Request, str | None], Queue] = lambda request, caller: Queue.CALLS,
    answer: type[Refused] = Refused,
) -> Middleware:
    """Make the outermost middleware, since even a refusal is work."""
    throttles: dict[tuple[str | None, Queue], Throttle] = {}
    reading = KeyedLock()

    @web.middleware
    async def take_turns(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            caller = caller_of(request)
        except Refusal:
            caller = None
        queue = queue_of(request, caller)
        if (caller, queue) not in throttles:
            throttles[caller, queue] = Throttle(queue.value)
        connection = cast(Connection, request.protocol)
        throttle = connection.throttle = request[THROTTLE] = throttles[caller, queue]
        has_room = caller is None or connection.owner.assign(connection, caller)
        if not has_room and queue is not Queue.URGENT:
            reason = f"a client has at most {runner.MAX_PER_CLIENT} connections in use"
            refused = request[REFUSED] = answer(code=Code.RATE_LIMITED, reason=reason)
            response: web.StreamResponse = respond(refused, HTTP_STATUS[Code.RATE_LIMITED])
        elif request.method in ("GET", "HEAD") and queue in (Queue.CALLS, Queue.PUBLIC):
            # A long read is charged when it ends, so the client's next one must wait for that.
            async with reading.take((caller, request.match_info.route.resource)):
                await throttle.wait()
                began = thread_time()
                response = await handler(request)
                throttle.charge(max(thread_time() - began, runner.MIN_CHARGE))
        else:
            await throttle.wait()
            response = await handler(request)
            if response.status >= 400:
                throttle.charge()
        if REFUSED in request:
            audit_call(request, caller)
        if not has_room:
            response.force_close()
        return response

    return take_turns
