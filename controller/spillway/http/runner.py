"""Serve an application over HTTP, so that no one's connections can crowd out another's."""

import logging
from collections import Counter, defaultdict
from typing import Any, cast

from aiohttp import web
from aiohttp.http import RawRequestMessage

from spillway.http.connection import Connection
from spillway.util.rate_limit import RateLimitedLog

log = logging.getLogger(__name__)

MAX_STRANGERS = 128
MAX_PER_CLIENT = 256


class Runner(web.AppRunner):
    def __init__(self, app: web.Application) -> None:
        super().__init__(app, shutdown_timeout=2.0)

    async def _make_server(self) -> web.Server:
        return _Server(await super()._make_server())


class _Server(web.Server):
    def __init__(self, plain: web.Server) -> None:
        super().__init__(
            lambda request: cast(Connection, request.protocol).answer(
                request, plain.request_handler
            ),
            request_factory=self._request_for,
        )
        self._plain_request = plain.request_factory
        self._log = RateLimitedLog(log)
        # Under None, those that have shown no token. Each in the order of their last use.
        self._held: dict[str | None, dict[Connection, None]] = defaultdict(dict)

    def __call__(self) -> Connection:
        return Connection(self, self, self._log)

    def _request_for(self, message: RawRequestMessage, *rest: Any) -> web.BaseRequest:
        try:
            return self._plain_request(message, *rest)
        except ValueError:
            # aiohttp's parser lets a URL with an impossible host or port by. No route has it.
            nowhere = message.url.with_path("/*").relative()
            return self._plain_request(message._replace(url=nowhere), *rest)

    def admit(self, connection: Connection) -> None:
        """The oldest from the address with most makes room, so silent peers keep no one out."""
        if len(strangers := self._held[None]) >= MAX_STRANGERS:
            [(address, _)] = Counter(each.address for each in strangers).most_common(1)
            self._log.warning("%s has too many connections that show no token", address)
            self._drop(next(each for each in strangers if each.address == address))
        strangers[connection] = None

    def claim(self, connection: Connection, client: str) -> bool:
        its = self._held[client]
        if connection not in its and len(its) >= MAX_PER_CLIENT:
            if (idle := next((each for each in its if not each.busy), None)) is None:
                return False
            self._drop(idle)
        self.release(connection)
        its[connection], connection.client = None, client
        return True

    def release(self, connection: Connection) -> None:
        self._held[connection.client].pop(connection, None)

    def _drop(self, connection: Connection) -> None:
        self.release(connection)
        connection.drop()
