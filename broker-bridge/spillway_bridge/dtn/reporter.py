"""Send a server's log to the controller as reports, and start afresh whenever anything fails.

There is no queue. A feed begins at the end of the log, with the sessions that begin after it.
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
from spillway.api.jobs import race
from spillway.api.messages import Refusal, Refused
from spillway.api.values import printable
from spillway_bridge.dtn.sessions import OPTIONS, Fault, Sessions
from spillway_bridge.dtn.tail import LogUnreadable, Tail
from spillway_bridge.outage import Outage

log = logging.getLogger(__name__)

POLL_INTERVAL = 0.004
RETRY_INTERVAL = 0.25
# Each kind of fault is told when it first occurs, and then at most this often.
TELL_INTERVAL = 60.0
# At its default level the server logs nothing of a session, which looks just like no session.
QUIET_HINT_AFTER = 60.0


class Reporter:
    def __init__(self, path: Path, trust_clients: bool, client: Client) -> None:
        self._path = path
        self._trust_clients = trust_clients
        self._client = client
        self._outage = Outage()
        self._faults: Counter[Fault] = Counter()
        # For each kind, the count that was last told, and when the next may be.
        self._told: dict[Fault, tuple[int, float]] = {}
        self._hint_at: float | None = time.monotonic() + QUIET_HINT_AFTER

    async def run(self) -> NoReturn:
        while True:
            try:
                await self._feed()
            except (Unreachable, Refusal, LogUnreadable) as fault:
                self._outage.note(fault)
            await asyncio.sleep(RETRY_INTERVAL)

    async def _feed(self) -> None:
        # A log that cannot be read is no reason to open feed after feed.
        Tail(self._path).close()
        async with self._client.report_stream() as stream:
            if isinstance(answer := await stream.receive(), Refused):
                raise Refusal(answer.code, answer.reason)
            sessions = Sessions(answer.addresses, self._faults, trust_clients=self._trust_clients)
            with closing(Tail(self._path)) as tail:
                self._outage.end()
                log.info("reporting the sessions that begin in %s from now on", self._path)
                await race(self._follow(tail, sessions, stream), _hear(stream))

    async def _follow(self, tail: Tail, sessions: Sessions, stream: ReportStream) -> NoReturn:
        drained_at, alive_at = time.time(), 0.0
        while True:
            began = time.time()
            # From this loop, so that it stops if the reading does.
            if time.monotonic() >= alive_at:
                alive_at = time.monotonic() + reports.ALIVE_INTERVAL
                await stream.send(reports.Alive())
            for line in tail.read(time.monotonic(), sessions):
                for report in sessions.take(line, time.time(), drained_at):
                    await stream.send(report)
            self._tell(sessions)
            if tail.drained:
                drained_at = began
            await asyncio.sleep(POLL_INTERVAL if tail.drained else 0)

    def _tell(self, sessions: Sessions) -> None:
        now = time.monotonic()
        for fault, total in self._faults.items():
            told, due = self._told.get(fault, (0, now))
            if total > told and now >= due:
                self._told[fault] = total, now + TELL_INTERVAL
                log.warning("%s: %s (%d so far)", self._path, fault.value, total)
        if sessions.logins:
            self._hint_at = None
        elif self._hint_at is not None and now >= self._hint_at:
            self._hint_at = None
            log.warning(
                "%s shows no login yet. If there has been one, start the server with %s -l %s",
                *(self._path, OPTIONS, self._path),
            )


async def _hear(stream: ReportStream) -> NoReturn:
    while True:
        if isinstance(event := await stream.receive(), Refused):
            log.warning("the controller refused a report: %s", printable(event.reason))
