"""How a route is declared. One declaration checks its calls and describes it in OpenAPI.

    class _Named(Params):
        domain: Id

    @route("PUT", "/api/v1/domains/{domain}/cluster", roles=OPERATORS)
    async def resize_cluster(call: Call, params: _Named, body: Size) -> Done:
        '''The first line is the summary.'''

`params` holds the path's fields and the query's, and `body` the JSON; a handler may take neither.
It returns a model, or a `web.Response` of a type that `media` lists. A route in any module of
this package is served, with no other registration.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any, get_type_hints

from aiohttp import web
from pydantic import BaseModel, TypeAdapter

from spillway.api.messages import Code, Refusal
from spillway.api.values import Params as Params
from spillway.api.values import printable
from spillway.app.controller import Controller
from spillway.config.clients import ClientConfig, Role
from spillway.http.context import BODY, CALLER, CONTROLLER, read_body, respond
from spillway.http.scope import Scope

# For a route that needs no token. Only health and the dashboard's own files may be so.
NO_TOKEN = None
ANY_TOKEN = frozenset(Role)
READERS = ANY_TOKEN - {Role.REPORTER}
WRITERS = READERS - {Role.READER}
OVERSEERS = frozenset(role for role in Role if role.sees_all)
OPERATORS = frozenset({Role.OPERATOR})

Handler = Callable[..., Awaitable[BaseModel | web.StreamResponse]]


@dataclass(frozen=True)
class Call:
    request: web.Request

    @property
    def controller(self) -> Controller:
        return self.request.app[CONTROLLER]

    @property
    def name(self) -> str:
        """Of the token that made the call."""
        return self.request[CALLER]

    @property
    def client(self) -> ClientConfig:
        return self.controller.config.clients[self.name]

    @property
    def scope(self) -> Scope:
        return Scope(self.controller.config, self.name)


@dataclass(frozen=True)
class Messages:
    """What a WebSocket carries."""

    from_client: TypeAdapter[Any]
    from_controller: TypeAdapter[Any]


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    roles: Collection[Role] | None
    handler: Handler
    params: type[BaseModel] | None
    body: type[BaseModel] | None
    answer: type[BaseModel] | None
    refusals: Collection[Code]
    otherwise: tuple[int, str] | None
    media: Collection[str]
    messages: Messages | None
    urgent: Collection[Role]
    gated: bool

    def check_role(self, role: Role) -> None:
        if self.roles is None or role in self.roles:
            return
        if role is Role.REPORTER:
            reason = "this token may only report"
        elif self.roles == OPERATORS:
            reason = "this takes an operator's token"
        elif role is Role.READER and len(self.roles) > 1:
            reason = "this token may only read"
        else:
            wanted = " or ".join(f'"{role}"' for role in sorted(self.roles))
            reason = f"this takes the token of a client with role {wanted}"
        raise Refusal(Code.FORBIDDEN, reason)

    async def serve(self, request: web.Request) -> web.StreamResponse:
        given: dict[str, BaseModel] = {}
        if self.params is not None:
            given["params"] = self.params.model_validate(_fields(request))
        if self.body is not None:
            given["body"] = request[BODY] = self.body.model_validate_json(await read_body(request))
        answer = await self.handler(Call(request), **given)
        if not isinstance(answer, BaseModel):
            return answer
        if self.otherwise is not None and not getattr(answer, self.otherwise[1]):
            return respond(answer, self.otherwise[0])
        return respond(answer)


ROUTES = web.AppKey("routes", dict[web.AbstractRoute, Route])

# As `otherwise`: the change is stored, and has not reached the switch.
UNCONFIRMED = (202, "confirmed")


def route(
    method: str,
    path: str,
    *,
    roles: Collection[Role] | None,
    refusals: Collection[Code] = (),
    otherwise: tuple[int, str] | None = None,
    media: Collection[str] = (),
    messages: Messages | None = None,
    urgent: Collection[Role] = (),
    gated: bool = True,
) -> Callable[[Handler], Route]:
    """Declare a route.

    `refusals` are the handler's own; those for a bad token, role or input go without saying.
    `otherwise` is a status, and the field of the answer that brings it by being false.
    For the roles in `urgent`, it is neither slowed nor refused for their client's load.
    A change that is not `gated` does not wait for a reload, and must be safe in the middle of one.
    """

    def declare(handler: Handler) -> Route:
        if not inspect.getdoc(handler):
            raise TypeError(f"{handler.__name__} needs a docstring, for the API's description")
        hints = get_type_hints(handler)
        answer = hints["return"]
        is_model = inspect.isclass(answer) and issubclass(answer, BaseModel)
        if not (is_model or media or messages):
            raise TypeError(f"{handler.__name__} must return a model, or name its media")
        return Route(
            method,
            path,
            roles,
            handler,
            hints.get("params"),
            hints.get("body"),
            answer if is_model else None,
            refusals,
            otherwise,
            media,
            messages,
            urgent,
            gated,
        )

    return declare


def declared_routes() -> list[Route]:
    package = importlib.import_module("spillway.http")
    found = {
        (value.path, value.method): value
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, Route)
    }
    return [found[key] for key in sorted(found)]


def _fields(request: web.Request) -> dict[str, str]:
    fields = dict(request.match_info)
    for name, value in request.query.items():
        if name in fields:
            raise Refusal(Code.INVALID, f"{printable(name[:100])}: it is given twice")
        fields[name] = value
    return fields
