"""What keeps a watched shunt alive: a stream of its client, and perhaps a reporter's feed."""

import asyncio
import logging
import secrets
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from time import monotonic

from spillway.api import reports
from spillway.api.messages import Code, Flow, Refusal, ShuntRequest
from spillway.config.clients import ClientConfig, Role
from spillway.config.schema import Config
from spillway.model.reasons import EndCode, Ending
from spillway.model.shunt import Key
from spillway.util.rate_limit import RateLimit, RateLimitedLog


class Watches:
    """Records which stream of its client watches each watched shunt.

    When a stream closes, or the controller restarts, its shunts are orphans. The client has
    `grace` seconds to come back and ask for them again, so that a restart of the bridge or
    the controller does not throw running transfers back at the firewall.
    """

    def __init__(self, grace: float, end: Callable[[Key, Ending], None]) -> None:
        self.grace = grace
        self._end = end
        self._watchers: dict[Key, Hashable] = {}
        self._orphans: dict[Key, asyncio.TimerHandle] = {}

    def adopt(self, key: Key, stream: Hashable) -> None:
        self.forget(key)
        self._watchers[key] = stream

    def orphan(self, key: Key) -> None:
        self.forget(key)
        ending = Ending(EndCode.UNWATCHED, f"its client was away for {self.grace:g} s")
        self._orphans[key] = asyncio.get_running_loop().call_later(
            self.grace, self._end, key, ending
        )

    def forget(self, key: Key) -> None:
        self._watchers.pop(key, None)
        if timer := self._orphans.pop(key, None):
            timer.cancel()

    def stop(self) -> None:
        for key in [*self._watchers, *self._orphans]:
            self.forget(key)

    def stream_closed(self, stream: Hashable) -> None:
        for key in [key for key, watcher in self._watchers.items() if watcher == stream]:
            self.orphan(key)

    def client_synced(self, client: str) -> None:
        """End a client's orphans, since it has asked again for all that it still watches."""
        for key in [key for key in self._orphans if key.client == client]:
            self.forget(key)
            self._end(key, Ending(EndCode.UNWATCHED, "its client no longer watches it"))


log = logging.getLogger(__name__)

Send = Callable[[reports.Relayed | reports.FeedLost], None]


@dataclass
class Feed:
    """One unbroken run of reports from a transfer node's reporter."""

    reporter: str
    config: ClientConfig
    send: Send
    hang_up: Callable[[str], None]
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    seq: int = 0


class Feeds:
    """Relays each reporter's feed to the one stream of its client that listens.

    No report is stored or sent again, so every fault has one remedy: the feed ends, with the shunts
    that it authorised, and its reporter opens another.
    """

    def __init__(self, config: Config, on_lost: Callable[[str, str], None]) -> None:
        self._logs: dict[str, RateLimitedLog] = defaultdict(lambda: RateLimitedLog(log))
        self._feeds: dict[str, Feed] = {}
        self._listeners: dict[str | None, tuple[Hashable, Send]] = {}
        self._on_lost = on_lost
        self.configure(config)

    def configure(self, config: Config) -> None:
        """Take up a config. A feed whose reporter has changed ends when its stream is closed."""
        self._reporters = {n: c for n, c in config.clients.items() if c.role is Role.REPORTER}
        self._rates = {name: RateLimit(c.rate, c.burst) for name, c in self._reporters.items()}

    def has_reporters(self, client: str) -> bool:
        return any(config.report_to == client for config in self._reporters.values())

    def reporting(self) -> list[str]:
        return [feed.reporter for feed in self._feeds.values()]

    def listen(self, client: str, stream: Hashable, send: Send) -> None:
        if not self.has_reporters(client):
            raise Refusal(Code.FORBIDDEN, f'no reporter has report_to = "{client}"')
        self._end_feeds_to(client, "another stream listens to its reporter")
        self._listeners[client] = stream, send

    def stream_closed(self, client: str, stream: Hashable) -> None:
        if client in self._listeners and self._listeners[client][0] is stream:
            del self._listeners[client]
            self._end_feeds_to(client, "the bridge to Zeek was lost")

    def open(self, reporter: str, hang_up: Callable[[str], None]) -> Feed:
        config = self._reporters[reporter]
        if config.report_to not in self._listeners:
            raise Refusal(
                Code.UNAVAILABLE,
                f"client {config.report_to} is not listening; start Zeek and its bridge",
            )
        for old in [feed for feed in self._feeds.values() if feed.reporter == reporter]:
            self._end(old, "another reporter has connected with the same token")
        feed = Feed(reporter, config, self._listeners[config.report_to][1], hang_up)
        self._feeds[feed.id] = feed
        self._logs[reporter].info("reporter %s connected", reporter)
        return feed

    def relay(self, feed: Feed, report: reports.Report) -> None:
        if feed.id not in self._feeds:
            return
        if not self._rates[feed.reporter].allow(monotonic()):
            self._end(feed, f"its reporter exceeded clients.{feed.reporter}.rate")
            return
        addresses = list(feed.config.addresses)
        if isinstance(report, reports.Open) and report.server not in addresses:
            raise Refusal(
                Code.FORBIDDEN,
                f"this token cannot report for {report.server}; "
                f"if that is this node, add it to clients.{feed.reporter}.addresses",
            )
        feed.seq += 1
        feed.send(reports.Relayed(feed=feed.id, seq=feed.seq, addresses=addresses, report=report))

    def close(self, feed: Feed, why: str) -> None:
        if self._feeds.pop(feed.id, None) is None:
            return
        self._logs[feed.reporter].warning(
            "the feed of reporter %s has ended: %s", feed.reporter, why
        )
        feed.send(reports.FeedLost(feed=feed.id, reason=why))
        self._on_lost(feed.id, why)

    def check(self, client: str, request: ShuntRequest) -> None:
        """Refuse a shunt that names a feed, unless that feed is open and reports for its host."""
        if request.feed is None:
            return
        feed = self._feeds.get(request.feed)
        if feed is None or feed.config.report_to != client:
            raise Refusal(Code.CONFLICT, "the feed of reports that it rests on has ended")
        assert isinstance(request.match, Flow)
        if not {request.match.orig_h, request.match.resp_h} & set(feed.config.addresses):
            raise Refusal(Code.FORBIDDEN, f"reporter {feed.reporter} speaks for neither host")

    def _end(self, feed: Feed, why: str) -> None:
        self.close(feed, why)
        feed.hang_up(why)

    def _end_feeds_to(self, client: str, why: str) -> None:
        for feed in [feed for feed in self._feeds.values() if feed.config.report_to == client]:
            self._end(feed, why)
