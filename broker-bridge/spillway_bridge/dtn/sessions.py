"""Sort a log's records by the server process that wrote them, and report each one's session.

A client can write records for any process into a `stdio` log, but cannot keep the server from
writing the real ones. So a session must show exactly one login, and no record can end it or begin
another: it lasts as long as its process.
"""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from itertools import count

from spillway.api.reports import Close, Open, Report
from spillway_bridge.dtn import records
from spillway_bridge.dtn.join import Join, Unjoinable
from spillway_bridge.dtn.processes import Process
from spillway_bridge.dtn.records import Kind, Record
from spillway_bridge.dtn.tail import MAX_LINE, Gap, Line

MAX_SESSIONS = 4096
MAX_AGE = 1.0
# Parallel streams open one after another. So a process is looked at this soon after a transfer has
# started, and then at twice the last interval, up to the longest.
FIRST_INTERVAL, LONGEST_INTERVAL = 0.002, 0.5
_MAX_FAILURES = 100
OPTIONS = "-d ERROR,WARN,INFO -log-module stdio:buffer=0"


class Fault(Enum):
    """A kind of fault that the reporter counts. The value is the warning that it logs."""

    LINE_TOO_LONG = f"the reporter skipped a line of more than {MAX_LINE} bytes"
    TRUNCATED = "the log was truncated, and lines may be lost; rotate it by renaming"
    DROPPED = "the reporter gave up a rotated log that is still in use; rotate less often"
    LATE = (
        "a record came late: the log is buffered, its times are wrong, or the reporter is short of "
        f"processor time; start the server with {OPTIONS}, in this time zone"
    )
    FORBIDDEN = (
        "the reporter may not read the server's processes in /proc; run it as root, or with "
        "CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH"
    )
    GONE = (
        "a session's process was not in /proc; either it was very short, or the reporter does not "
        "run in the server's host or container"
    )
    SHARED = (
        "the reporter skipped a session whose process has no control channel of its own; "
        "do not start the server with -no-fork"
    )
    TOO_MANY_SESSIONS = f"more than {MAX_SESSIONS} sessions are open; a new one was skipped"
    UNFOLLOWED = "the reporter gave up a session that cannot be followed"


@dataclass
class _Session:
    id: str
    process: Process
    started: float
    # The log file that the process writes to.
    file: int
    name: str | None = None
    logged_in: bool = False
    # This is set while the session is reported.
    join: Join | None = None
    look_at: float = 0.0
    interval: float = FIRST_INTERVAL
    failures: int = 0


def _uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Sessions:
    """Tracks the server's sessions, each of which has a process of its own."""

    def __init__(self, faults: Counter[Fault], *, trust_log: bool) -> None:
        self.logins = 0
        self._faults = faults
        self._trust_log = trust_log
        self._sessions: dict[int, _Session] = {}
        self._numbers = count(1)
        # The real login of a process that is older than this may have been missed.
        self._since = _uptime()

    def __contains__(self, file: object) -> bool:
        """Return whether any reported session writes to this file."""
        return any(each.join and each.file == file for each in self._sessions.values())

    def take(self, line: Line, now: float) -> Iterator[Report]:
        """Yield the reports that one line causes. Call `look` after a batch of lines."""
        if isinstance(line.content, Gap):
            self._faults[Fault[line.content.name]] += 1
            self._since = _uptime()
            for session in self._sessions.values():
                if line.content is Gap.LINE_TOO_LONG or session.file == line.file:
                    yield from _give_up(session, line.content.value)
            return
        text = line.content.decode(errors="replace")
        for pid in records.embedded_pids(text):
            if found := self._session_of(pid, line.file):
                yield from _give_up(found, "a line of its log cannot be read")
        record = records.parse(text, now)
        if record is None:
            return
        self.logins += record.kind is Kind.AUTHORIZED
        late = abs(now - record.time) > MAX_AGE
        self._faults[Fault.LATE] += late
        if (found := self._session_of(record.pid, line.file)) is None:
            gone = not late and Process(record.pid).started() is None
            self._faults[Fault.GONE] += gone and record.kind is Kind.AUTHORIZED
        elif late:
            yield from _give_up(found, "the server's log is not written at once")
        else:
            yield from self._apply(found, record)

    def look(self) -> Iterator[Report]:
        """Yield what has changed in the processes that are due for a look."""
        now = _uptime()
        for pid, session in [item for item in self._sessions.items() if item[1].look_at <= now]:
            session.look_at = now + session.interval
            session.interval = min(2 * session.interval, LONGEST_INTERVAL)
            if session.process.started() != session.started:
                yield from _give_up(self._sessions.pop(pid), "")
            elif session.join:
                yield from self._look_at(session, session.join)

    def _look_at(self, session: _Session, join: Join) -> Iterator[Report]:
        try:
            yield from join.look()
            session.failures = 0
        except Unjoinable as why:
            self._faults[Fault.UNFOLLOWED] += 1
            yield from _give_up(session, str(why))
        except OSError:
            # The process changed while it was read, or is ending.
            session.look_at, session.interval = 0.0, FIRST_INTERVAL
            session.failures += 1
            if session.failures >= _MAX_FAILURES:
                yield from _give_up(session, "its process cannot be read")

    def _session_of(self, pid: int, file: int) -> _Session | None:
        if pid not in self._sessions:
            process = Process(pid)
            if (started := process.started()) is None or started <= self._since:
                return None
            if len(self._sessions) >= MAX_SESSIONS:
                self._faults[Fault.TOO_MANY_SESSIONS] += 1
                self._since = _uptime()
                return None
            self._sessions[pid] = _Session(f"{pid}-{next(self._numbers)}", process, started, file)
        return self._sessions[pid]

    def _apply(self, session: _Session, record: Record) -> Iterator[Report]:
        if record.kind in (Kind.STARTED, Kind.FINISHED):
            session.look_at, session.interval = 0.0, FIRST_INTERVAL
            if session.join and record.kind is Kind.STARTED:
                session.join.start(record.text)
            elif session.join:
                session.join.finish()
        elif session.logged_in or (session.name and (record.kind is Kind.CERTIFIED or record.name)):
            self._faults[Fault.UNFOLLOWED] += session.join is not None
            yield from _give_up(session, "it logs in a second time")
        elif record.kind is Kind.CERTIFIED:
            session.name = record.text
        else:
            session.logged_in = True
            # A session without a certificate is in clear text, and Zeek reads it directly.
            if name := session.name or record.name:
                yield from self._open(session, record.text, name)

    def _open(self, session: _Session, user: str, name: str) -> Iterator[Report]:
        try:
            join = Join(session.id, session.process, trust_log=self._trust_log)
        except OSError as error:
            self._faults[Fault.FORBIDDEN if isinstance(error, PermissionError) else Fault.GONE] += 1
            return
        if join.control is None:
            self._faults[Fault.SHARED] += 1
        elif len(user) > 256 or len(name) > 2048:
            self._faults[Fault.UNFOLLOWED] += 1
        else:
            session.join = join
            yield Open(
                session=session.id,
                server=join.control.local_h,
                client=join.control.remote_h,
                user=user,
                subject=records.subject_of(name),
            )


def _give_up(session: _Session, lost: str) -> Iterator[Report]:
    """Stop reporting a session. It stays known, so that a forged login cannot start it again."""
    reported, session.join, session.logged_in = session.join, None, True
    if reported:
        yield Close(session=session.id, lost=lost)
