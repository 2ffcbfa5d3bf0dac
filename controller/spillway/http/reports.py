"""The WebSocket for a transfer node's reporter, which is all that its token opens."""

import asyncio
from contextlib import suppress

from aiohttp import web
from pydantic import ValidationError

from spillway.api import reports
from spillway.api.messages import Code, Refusal, Refused
from spillway.api.values import explain
from spillway.config.clients import Role
from spillway.http.channel import Channel
from spillway.http.declare import Call, Messages, route
from spillway.shunts.watches import Feed, Feeds


@route(
    "GET",
    "/api/v1/reports",
    roles={Role.REPORTER},
    messages=Messages(reports.REPORT, reports.EVENT),
)
async def open_feed(call: Call) -> web.WebSocketResponse:
    """Open the WebSocket of a transfer node's reporter."""
    feeds, channel = call.controller.shunts.feeds, Channel(call.request)
    async with channel.opened():
        try:
            async with asyncio.timeout(reports.SILENCE_LIMIT) as patience:
                await _take(feeds, channel, patience)
        except Refusal as refusal:
            last_word = Refused(code=refusal.code, reason=refusal.reason)
            channel.audit(last_word)
            with suppress(ConnectionError):
                await channel.socket.send_str(last_word.model_dump_json())
        except TimeoutError:
            channel.abort("it has fallen silent")
    return channel.socket


async def _take(feeds: Feeds, channel: Channel, patience: asyncio.Timeout) -> None:
    feed = feeds.open(channel.client, channel.abort)
    channel.send(reports.Accepted(addresses=list(feed.config.addresses)))
    try:
        async for message in channel.messages():
            patience.reschedule(asyncio.get_running_loop().time() + reports.SILENCE_LIMIT)
            _relay(feeds, feed, channel, reports.REPORT.validate_json(message))
    except ValidationError as error:
        # It might have been the one that revokes, so the feed cannot go on without it.
        raise Refusal(Code.INVALID, explain(error)) from None
    finally:
        feeds.close(feed, "its reporter was lost")


def _relay(feeds: Feeds, feed: Feed, channel: Channel, report: reports.Report) -> None:
    try:
        feeds.relay(feed, report)
    except Refusal as refusal:
        session = None if isinstance(report, reports.Alive) else report.session
        channel.refuse(Refused(op=report.op, id=session, code=refusal.code, reason=refusal.reason))
