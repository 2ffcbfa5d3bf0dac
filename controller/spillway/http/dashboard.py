"""The routes for the dashboard's own files."""

from functools import cache
from pathlib import Path

from aiohttp import web

from spillway.api.messages import Code, Refusal
from spillway.api.values import Id, Params
from spillway.http.routing import NO_TOKEN, Call, route

# The dashboard's own files need no token, so they must contain nothing about the site.
_MEDIA = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_DASHBOARD_HEADERS = {
    # With Trusted Types and no policy, the browser refuses to make markup of any string.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class _File(Params):
    name: Id
    """The file's name."""


@route("GET", "/", roles=NO_TOKEN, media=["text/html"])
async def get_dashboard(call: Call) -> web.Response:
    """Return the dashboard's page."""
    return _serve_file("index.html")


@route("GET", "/dashboard/{name}", roles=NO_TOKEN, media=list(_MEDIA.values()))
async def get_dashboard_file(call: Call, params: _File) -> web.Response:
    """Return one of the dashboard's scripts, styles or images."""
    return _serve_file(params.name)


def _serve_file(name: str) -> web.Response:
    if (body := _dashboard_files().get(name)) is None:
        raise Refusal(Code.NOT_FOUND, f"the dashboard has no file {name}")
    media = _MEDIA[Path(name).suffix]
    return web.Response(body=body, content_type=media, charset="utf-8", headers=_DASHBOARD_HEADERS)


@cache
def _dashboard_files() -> dict[str, bytes]:
    folder = Path(__file__).parents[1] / "dashboard"
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.suffix in _MEDIA}
