"""Pass each reporter's word to the client that listens, and know when it no longer holds.

A feed is one unbroken run of reports. Nothing is stored or sent again, so every fault has one
remedy: the feed ends, with the shunts that rest on it, and its reporter opens another.
"""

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
from spillway.util.rate_limit import RateLimit, RateLimitedLog

log = logging.getLogger(__name__)

Tell = Callable[[reports.Relayed | reports.FeedLost], None]


@dataclass
class Feed:
    reporter: str
    config: ClientConfig
    tell: Tell
    hang_up: Callable[[str], None]
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    seq: int = 0


class Feeds:
    """At most one feed for each reporter, and one listening stream for each client."""

    def __init__(self, config: Config, on_lost: Callable[[str, str], None]) -> None:
        self._logs: dict[str, RateLimitedLog] = defaultdict(lambda: RateLimitedLog(log))
        self._feeds: dict[str, Feed] = {}
        self._listeners: dict[str | None, tuple[Hashable, Tell]] = {}
        self.reconfigure(config, on_lost)

    def reconfigure(self, config: Config, on_lost: Callable[[str, str], None]) -> None:
        """A feed whose reporter has changed ends when its stream is closed."""
        self._reporters = {n: c for n, c in config.clients.items() if c.role is Role.REPORTER}
        self._rates = {name: RateLimit(c.rate, c.burst) for name, c in self._reporters.items()}
        self._on_lost = on_lost

    def has_reporters(self, client: str) -> bool:
        return any(config.report_to == client for config in self._reporters.values())

    def reporting(self) -> list[str]:
        return [feed.reporter for feed in self._feeds.values()]

    def listen(self, client: str, stream: Hashable, tell: Tell) -> None:
        if not self.has_reporters(client):
            raise Refusal(Code.FORBIDDEN, f'no reporter has report_to = "{client}"')
        self._end_feeds_to(client, "another stream listens to its reporter")
        self._listeners[client] = stream, tell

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
        try:
            self._rates[feed.reporter].spend(monotonic())
        except Refusal:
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
        feed.tell(reports.Relayed(feed=feed.id, seq=feed.seq, addresses=addresses, report=report))

    def close(self, feed: Feed, why: str) -> None:
        if self._feeds.pop(feed.id, None) is None:
            return
        self._logs[feed.reporter].warning(
            "the feed of reporter %s has ended: %s", feed.reporter, why
        )
        feed.tell(reports.FeedLost(feed=feed.id, reason=why))
        self._on_lost(feed.id, why)

    def check(self, client: str, request: ShuntRequest) -> None:
        """Refuse a shunt that rests on a feed, unless that feed can vouch for it now."""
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
