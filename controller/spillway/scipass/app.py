"""The web application of the `/scipass` routes: who may call them, and how they say no."""

import ipaddress
import logging
from typing import Literal

from aiohttp import web
from aiohttp.typedefs import Handler

from spillway.api.messages import MAX_MESSAGE_BYTES, Code, Refusal, Refused
from spillway.api.values import printable
from spillway.app.controller import Controller
from spillway.http.app import known_token, refusals, token_owner
from spillway.http.context import CALLER, CONTROLLER
from spillway.http.fairness import fairness
from spillway.http.reloading import between_reloads
from spillway.scipass import routes
from spillway.scipass.flows import Flows
from spillway.util.rate_limit import RateLimitedLog

log = logging.getLogger(__name__)

_LOG = web.AppKey("log", RateLimitedLog)


class _Failure(Refused):
    success: Literal[0] = 0


def scipass_app(controller: Controller) -> web.Application:
    middlewares = [fairness(_sender, answer=_Failure), _failures, _callers, between_reloads]
    app = web.Application(middlewares=middlewares, client_max_size=MAX_MESSAGE_BYTES)
    app[CONTROLLER] = controller
    app[routes.FLOWS] = Flows(controller)
    app[_LOG] = RateLimitedLog(log)
    app.add_routes(routes.table)
    return app


@web.middleware
async def _callers(request: web.Request, handler: Handler) -> web.StreamResponse:
    if not request.app[CONTROLLER].config.scipass.enabled:
        raise Refusal(Code.NOT_FOUND, "a reload has turned these routes off")
    request[CALLER] = _caller(request)
    return await handler(request)


def _sender(request: web.Request) -> str:
    """Whose request it is, whatever that client's role."""
    return known_token(request) if "Authorization" in request.headers else _open_client(request)


def _caller(request: web.Request) -> str:
    # A wrong token is refused even from an open address: it was meant to have other limits.
    return token_owner(request) if "Authorization" in request.headers else _open_client(request)


def _open_client(request: web.Request) -> str:
    settings = request.app[CONTROLLER].config.scipass
    source = ipaddress.ip_address(request.remote.partition("%")[0]) if request.remote else None
    if not (settings.client and source and any(source in net for net in settings.open_to)):
        raise Refusal(
            Code.UNAUTHORIZED,
            f"{source} is not in scipass.open_to; send a token, as Authorization: Bearer TOKEN",
        )
    # Or any web page could act through a browser on a listed host.
    if "Origin" in request.headers:
        raise Refusal(Code.UNAUTHORIZED, "a request from a web page needs a token")
    return settings.client


@web.middleware
async def _failures(request: web.Request, handler: Handler) -> web.StreamResponse:
    response = await refusals(request, handler, _Failure)
    # SciPass's Bro script never reads the answer, so only the log can tell its owner.
    if request.method == "PUT" and isinstance(response, web.Response) and response.status >= 400:
        reason = _Failure.model_validate_json(response.text or "").reason
        request.app[_LOG].warning(
            "refused %s", printable(f"{request.remote} {request.path:.80}: {reason}")
        )
    return response
