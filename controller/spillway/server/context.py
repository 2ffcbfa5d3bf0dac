"""What every handler shares."""

import asyncio

from aiohttp import web
from pydantic import BaseModel

from spillway.controller import Controller

BODY_TIMEOUT = 10.0

CONTROLLER = web.AppKey("controller", Controller)
# The name of the token that made the request.
CALLER = web.RequestKey("caller", str)


def respond(body: BaseModel, status: int = 200) -> web.Response:
    return web.json_response(text=body.model_dump_json(), status=status)


async def read_body(request: web.Request) -> bytes:
    try:
        async with asyncio.timeout(BODY_TIMEOUT):
            return await request.read()
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"no whole body within {BODY_TIMEOUT:g} s") from None
