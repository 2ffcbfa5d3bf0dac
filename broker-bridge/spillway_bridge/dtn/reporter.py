"""Send a server's log to the controller as reports, and start a new feed after any fault.

A feed is one connection's run of reports. It starts at the end of the log, and covers only the
sessions that begin later. The reporter queues nothing.
"""

import asyncio
import logging
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import NoReturn

from spillway.api import reports
from spillway.api.client import Client, ReportStream, Unreachable
from spillway.api.daemons import Outage
from spillway.api.messages import Refusal, Refused
from spillway.api.values import printable
from spillway.util.race import race
from spillway_bridge.dtn.sessions import OPTIONS, Fault, Sessions
from spillway_bridge.dtn.tail import LogUnreadable, Tail

log = logging.getLogger(__name__)

POLL_INTERVAL = 0.004
RETRY_INTERVAL = 0.25
# Each kind of fault is logged when it first occurs, and then at most this often.
WARNING_INTERVAL = 60.0
# The reporter logs a hint if it sees no login for this long. At its default log level the server
# logs nothing of a session, which looks the same as an idle server.
QUIET_HINT_AFTER = 60.0


class Reporter:
    def __init__(self, path: Path, trust_clients: bool, client: Client) -> None:
        self._path = path
        self._trust_clients = trust_clients
        self._client = client
        self._outage = Outage()
        self._faults: Counter[Fault] = Counter()
        # For each kind of fault, this has the count last logged and when the next may be logged.
        self._logged: dict[Fault, tuple[int, float]] = {}
        self._hint_at: float | None = time.monotonic() + QUIET_HINT_AFTER

    async def run(self) -> NoReturn:
        while True:
            try:
                await self._run_feed()
            except (Unreachable, Refusal, LogUnreadable) as fault:
                self._outage.report(fault)
            await asyncio.sleep(RETRY_INTERVAL)

    async def _run_feed(self) -> None:
        # Check the log first, so that an unreadable log does not open one feed after another.
        Tail(self._path).close()
        async with self._client.report_stream() as stream:
            if isinstance(answer := await stream.receive(), Refused):
                raise Refusal(answer.code, answer.reason)
            sessions = Sessions(self._faults, trust_log=self._trust_clients)
            with closing(Tail(self._path)) as tail:
                self._outage.end()
                log.info("reporting the sessions that begin in %s from now on", self._path)
                await race(self._follow(tail, sessions, stream), _log_refusals(stream))

    async def _follow(self, tail: Tail, sessions: Sessions, stream: ReportStream) -> NoReturn:
        alive_at = 0.0
        while True:
            # The reading loop sends the keepalive itself, so that it stops if the reading stops.
            if time.monotonic() >= alive_at:
                alive_at = time.monotonic() + reports.ALIVE_INTERVAL
                await stream.send(reports.Alive())
            for line in tail.read(time.monotonic(), sessions):
                for report in sessions.take(line, time.time()):
                    await stream.send(report)
            for report in sessions.look():
                await stream.send(report)
            self._log_faults(sessions)
            await asyncio.sleep(POLL_INTERVAL if tail.drained else 0)

    def _log_faults(self, sessions: Sessions) -> None:
        now = time.monotonic()
        for fault, total in self._faults.items():
            logged, due = self._logged.get(fault, (0, now))
            if total > logged and now >= due:
                self._logged[fault] = total, now + WARNING_INTERVAL
                log.warning("%s: %s (%d so far)", self._path, fault.value, total)
        if sessions.logins:
            self._hint_at = None
        elif self._hint_at is not None and now >= self._hint_at:
            self._hint_at = None
            log.warning(
                "%s shows no login yet. If there has been one, start the server with %s -l %s",
                *(self._path, OPTIONS, self._path),
            )


async def _log_refusals(stream: ReportStream) -> NoReturn:
    while True:
        if isinstance(event := await stream.receive(), Refused):
            log.warning("the controller refused a report: %s", printable(event.reason))
