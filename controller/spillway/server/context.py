"""What every handler shares."""

from aiohttp import web
from pydantic import BaseModel

from spillway.controller import Controller

CONTROLLER = web.AppKey("controller", Controller)
# The name of the token that made the request.
CALLER = web.RequestKey("caller", str)


def respond(body: BaseModel, status: int = 200) -> web.Response:
    return web.json_response(text=body.model_dump_json(), status=status)
