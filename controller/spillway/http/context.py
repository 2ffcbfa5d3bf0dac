"""What every handler shares."""

import asyncio

from aiohttp import web
from pydantic import BaseModel

from spillway.api.messages import Code, Refused
from spillway.app.controller import Controller
from spillway.http.runner import Throttle

BODY_TIMEOUT = 10.0

HTTP_STATUS: dict[str, int] = {
    Code.INVALID: 400,
    Code.UNAUTHORIZED: 401,
    Code.FORBIDDEN: 403,
    Code.TOO_WIDE: 403,
    Code.NOT_FOUND: 404,
    Code.CONFLICT: 409,
    Code.HELD: 409,
    Code.OBSERVED: 409,
    Code.TABLE_FULL: 409,
    Code.ENDED: 410,
    Code.TOO_LARGE: 413,
    Code.RATE_LIMITED: 429,
    Code.SWITCH_ERROR: 502,
    Code.UNAVAILABLE: 503,
}

CONTROLLER = web.AppKey("controller", Controller)
# The name of the token that made the request.
CALLER = web.RequestKey("caller", str)
# Its body, once that is read, and the refusal that it got.
BODY = web.RequestKey("body", BaseModel)
REFUSED = web.RequestKey("refused", Refused)
THROTTLE = web.RequestKey("throttle", Throttle)


def respond(body: BaseModel, status: int = 200) -> web.Response:
    return web.json_response(text=body.model_dump_json(), status=status)


async def read_body(request: web.Request) -> bytes:
    if request.content.is_eof():
        return await request.read()
    try:
        async with asyncio.timeout(BODY_TIMEOUT):
            body = await request.read()
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"no whole body within {BODY_TIMEOUT:g} s") from None
    # Bodies that were held back could otherwise all be worked on in one round of the loop.
    await request[THROTTLE].wait()
    return body
