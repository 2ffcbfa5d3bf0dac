"""The web application: its routes, who may call them, and how a refusal is sent."""

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from spillway.api.client import token_digest
from spillway.api.messages import MAX_MESSAGE_BYTES, Code, Refusal, Refused
from spillway.api.values import explain
from spillway.app.controller import Controller
from spillway.config.clients import Role
from spillway.http import channel, firewall
from spillway.http.context import CALLER, CONTROLLER, HTTP_STATUS, REFUSED, respond
from spillway.http.declare import ROUTES, Route, declared_routes
from spillway.http.fairness import Queue, fairness
from spillway.http.reloading import between_reloads


def make_app(controller: Controller) -> web.Application:
    middlewares = [fairness(known_token, _queue_of), refusals, _tokens, between_reloads]
    app = web.Application(middlewares=middlewares, client_max_size=MAX_MESSAGE_BYTES)
    app[CONTROLLER] = controller
    app[channel.CHANNELS], app[firewall.AGENTS] = set(), {}
    app[channel.ACCOUNTS] = channel.Accounts(channel.Account)
    app[ROUTES] = {}
    for declared in declared_routes():
        added = web.route(declared.method, declared.path, declared.serve).register(app.router)
        # With a GET comes a HEAD.
        assert added[0].resource is not None
        for served in added[0].resource:
            app[ROUTES].setdefault(served, declared)
    app.on_shutdown.append(channel.close_all)
    return app


def known_token(request: web.Request) -> str:
    """The name of the request's token."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    # Looking up a digest takes no time that depends on the token itself.
    name = request.app[CONTROLLER].site.client_by_digest.get(token_digest(token.strip()))
    if scheme.lower() != "bearer" or name is None:
        raise Refusal(Code.UNAUTHORIZED, "send a known token, as Authorization: Bearer TOKEN")
    return name


def token_owner(request: web.Request, declared: Route | None = None) -> str:
    name = known_token(request)
    role = request.app[CONTROLLER].config.clients[name].role
    if declared is not None:
        declared.check_role(role)
    elif role is Role.REPORTER:
        raise Refusal(Code.FORBIDDEN, "this token may only report")
    return name


def _queue_of(request: web.Request, caller: str | None) -> Queue:
    if (declared := request.app[ROUTES].get(request.match_info.route)) is None:
        return Queue.CALLS
    if declared.roles is None:
        return Queue.PUBLIC
    if caller is None:
        return Queue.CALLS
    if request.app[CONTROLLER].config.clients[caller].role in declared.urgent:
        return Queue.URGENT
    return Queue.STREAMS if declared.messages else Queue.CALLS


@web.middleware
async def _tokens(request: web.Request, handler: Handler) -> web.StreamResponse:
    declared = request.app[ROUTES].get(request.match_info.route)
    if declared is None or declared.roles is not None:
        request[CALLER] = token_owner(request, declared)
    return await handler(request)


@web.middleware
async def refusals(
    request: web.Request, handler: Handler, answer: type[Refused] = Refused
) -> web.StreamResponse:
    status = None
    try:
        return await handler(request)
    except Refusal as refusal:
        code, reason = refusal.code, refusal.reason
    except ValidationError as error:
        code, reason = Code.INVALID, explain(error)
    except web.HTTPRequestEntityTooLarge:
        code, reason = Code.TOO_LARGE, f"a body is at most {MAX_MESSAGE_BYTES} bytes"
    except (web.RequestPayloadError, ConnectionError, UnicodeError):
        code, reason = Code.INVALID, "the request's headers or its body cannot be read"
    except web.HTTPClientError as error:
        code = Code.NOT_FOUND if error.status == 404 else Code.INVALID
        reason, status = error.text or error.reason, error.status
    refused = request[REFUSED] = answer(code=code, reason=reason)
    response = respond(refused, status or HTTP_STATUS[code])
    if code == Code.UNAUTHORIZED:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
