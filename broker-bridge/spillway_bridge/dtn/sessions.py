"""Sort a log's lines into sessions, and turn the sessions into reports.

A line that cannot be trusted closes its session, or every session if its owner is unknown. This
module does no I/O and reads no clock.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import count

from spillway.api.reports import Close, Open, Report
from spillway.api.values import IPAddress
from spillway_bridge.dtn import records
from spillway_bridge.dtn.dialogue import Dialogue, Unreadable
from spillway_bridge.dtn.records import Kind, Record
from spillway_bridge.dtn.tail import MAX_LINE, Gap, Line
from spillway_bridge.dtn.targets import Targets

MAX_SESSIONS = 4096
MAX_AGE = 1.0
# The log is distrusted for this long after a buffered record or a stdio record. A buffered log can
# look fresh just after a flush, and text in a stdio record can imitate stdio_ng records.
QUARANTINE = 60.0
OPTIONS = "-d ALL -log-module stdio_ng:buffer=0"


class Fault(Enum):
    """A kind of fault that the reporter counts. The value is the warning that it logs."""

    MALFORMED = "the reporter skipped a malformed line"
    LINE_TOO_LONG = f"the reporter skipped a line of more than {MAX_LINE} bytes"
    NOT_UTF8 = "the reporter skipped a line that is not UTF-8"
    TRUNCATED = "the log was truncated, and lines may be lost; rotate it by renaming"
    DROPPED = "the reporter gave up a rotated log that is still in use; rotate less often"
    BUFFERED = (
        f"the log is buffered, or its times are wrong; start the server with {OPTIONS}, "
        "in this time zone"
    )
    NO_DIALOGUE = f"the log does not show the dialogue; start the server with {OPTIONS}"
    FORGEABLE = (
        "clients can forge records in the stdio format, so nothing is reported; "
        f"start the server with {OPTIONS}"
    )
    SHARED = (
        "the reporter skipped a session with no process of its own; "
        "do not start the server with -no-fork"
    )
    BEHIND = "the reporter fell behind the log; give it more of the processor"
    TOO_MANY_SESSIONS = f"more than {MAX_SESSIONS} sessions are open; the quietest was given up"
    AMBIGUOUS = "the reporter gave up a session that may share a data port with an unreported one"
    UNFOLLOWED = "the reporter gave up a session whose dialogue cannot be followed"


_GAPS = {
    Gap.LINE_TOO_LONG: Fault.LINE_TOO_LONG,
    Gap.TRUNCATED: Fault.TRUNCATED,
    Gap.DROPPED: Fault.DROPPED,
}
_SKIPPED = {Kind.MALFORMED: Fault.MALFORMED, Kind.NOT_UTF8: Fault.NOT_UTF8}


@dataclass
class _Session:
    id: str
    file: int
    last_record_at: float
    server: IPAddress | None = None
    client: IPAddress | None = None
    connected: bool = False
    has_commands: bool = False
    name: str = ""
    user: str = ""
    # This is set once the session has logged in and has been reported.
    dialogue: Dialogue | None = None


class Sessions:
    """Tracks the server's open sessions, each of which has a process of its own."""

    def __init__(
        self, addresses: Sequence[IPAddress], faults: Counter[Fault], *, trust_clients: bool
    ) -> None:
        self.logins = 0
        self._addresses = addresses
        self._faults = faults
        self._trust_clients = trust_clients
        # The key is the process id. The session that has been quiet for longest comes first.
        self._sessions: dict[int, _Session] = {}
        self._targets = Targets()
        self._numbers = count(1)
        self._trusted_from = 0.0
        # This is the last stdio record and its file. Further lines may continue that record.
        self._last: tuple[int, Record] | None = None

    def __contains__(self, file: object) -> bool:
        """Return whether any session writes to this file."""
        return any(session.file == file for session in self._sessions.values())

    def take(self, line: Line, now: float, drained_at: float) -> Iterator[Report]:
        """Yield the reports that one line causes.

        `drained_at` is the last time at which the log was read to its end without finding this
        line.
        """
        if isinstance(line.content, Gap):
            self._last = None
            only = None if line.content is Gap.LINE_TOO_LONG else line.file
            yield from self._close_all(_GAPS[line.content], line.content.value, only)
            return
        record, embedded = records.parse(line.content, now), records.embedded_pids(line.content)
        # A complete stdio_ng message has no quotes in its text, so it cannot contain another.
        if embedded and not (record and record.ng and record.kind in (Kind.COMMAND, Kind.REPLY)):
            for pid in embedded:
                yield from self._close(pid, "a line of its log cannot be read")
            yield from self._drop_partial_reply()
            self._last, record = None, record and record._replace(kind=Kind.MALFORMED)
        if record is None:
            yield from self._take_continuation(line.file, line.content)
        else:
            yield from self._drop_partial_reply()
            self._last = None if record.ng else (line.file, record)
            yield from self._drop_ambiguous(record)
            yield from self._take_record(line.file, record, now, drained_at)

    def _drop_ambiguous(self, record: Record) -> Iterator[Report]:
        """Close each reported session whose data connections could belong to an unreported one."""
        others = self._targets.note(record)
        if record.pid not in self._sessions:
            ambiguous = [pid for pid in others if pid in self._sessions]
        else:
            ambiguous = [record.pid] if any(pid not in self._sessions for pid in others) else []
        for pid in ambiguous:
            self._faults[Fault.AMBIGUOUS] += 1
            yield from self._close(pid, "a session that is not reported may share its data port")

    def _take_record(
        self, file: int, record: Record, now: float, drained_at: float
    ) -> Iterator[Report]:
        # The stdio format drops the fraction of a second.
        latest = record.time + MAX_AGE + (0 if record.ng else 1)
        if not record.ng and not self._trust_clients:
            self._trusted_from = now + QUARANTINE
            yield from self._close_all(Fault.FORGEABLE, "the log's format can be forged")
        elif latest < drained_at or record.time > now + MAX_AGE:
            self._trusted_from = now + QUARANTINE
            yield from self._close_all(Fault.BUFFERED, "the server's log is not written at once")
        elif latest < now:
            yield from self._close_all(Fault.BEHIND, "its reporter fell behind")
        elif record.kind in _SKIPPED:
            self._faults[_SKIPPED[record.kind]] += 1
            yield from self._close(record.pid, "a line of its log cannot be read")
        elif now >= self._trusted_from and not _is_partial_reply(record):
            yield from self._apply(file, record)

    def _take_continuation(self, file: int, content: bytes) -> Iterator[Report]:
        """Handle a line that begins no record. A stdio reply or error may span several lines."""
        if self._last is None or self._last[0] != file:
            fault = Fault.MALFORMED if _is_utf8(content) else Fault.NOT_UTF8
            yield from self._close_all(fault, "a line of the log cannot be read")
            return
        record = self._last[1]
        # A command takes one line, so only a client can have added another.
        if not _is_utf8(content) or (
            record.kind is not Kind.OTHER and not _is_partial_reply(record)
        ):
            self._faults[Fault.MALFORMED if _is_utf8(content) else Fault.NOT_UTF8] += 1
            yield from self._close(record.pid, "a line of its log cannot be read")
        elif _is_partial_reply(record):
            text = content.decode().removesuffix("\r")
            whole = f"{record.text}\n{text}"
            ends = text.startswith(record.text[:3] + " ")
            cut = record.cut or len(whole) > MAX_LINE or bool(records.CUT.search(text))
            if ends or cut:
                whole = f"{whole[:3]} {whole[4:MAX_LINE]}"
            record = record._replace(text=whole, cut=cut)
            self._last = file, record._replace(kind=Kind.OTHER) if cut else record
            if ends or cut:
                yield from self._apply(file, record)

    def _drop_partial_reply(self) -> Iterator[Report]:
        if self._last is not None and _is_partial_reply(self._last[1]):
            self._faults[Fault.MALFORMED] += 1
            yield from self._close(self._last[1].pid, "a reply breaks off in the log")

    def _apply(self, file: int, record: Record) -> Iterator[Report]:
        pid, session = record.pid, self._sessions.get(record.pid)
        if record.kind is Kind.REAPED:
            yield from self._close(int(record.text), "its server process has died")
        elif record.kind is Kind.CONNECTED and (session is None or session.connected):
            # Records name only their process, so sessions that share one cannot be told apart.
            self._faults[Fault.SHARED] += 1
            yield from self._close(pid, "another session has its process id")
            return
        elif record.kind is Kind.LISTENING:
            yield from self._close(pid, "another session has its process id")
            if len(self._sessions) >= MAX_SESSIONS:
                self._faults[Fault.TOO_MANY_SESSIONS] += 1
                yield from self._close(next(iter(self._sessions)), "there are too many sessions")
            session = self._sessions[pid] = _Session(f"{pid}-{next(self._numbers)}", file, 0.0)
        if session is None or record.kind is Kind.REAPED:
            return
        self._sessions[pid] = self._sessions.pop(pid)
        try:
            if record.time < session.last_record_at or file != session.file:
                raise Unreadable("its records are out of order")
            session.last_record_at = record.time
            yield from self._follow(session, record)
        except Unreadable as why:
            self._faults[Fault.UNFOLLOWED] += 1
            yield from self._close(pid, str(why))

    def _follow(self, session: _Session, record: Record) -> Iterator[Report]:
        match record.kind:
            case Kind.CLOSED:
                yield from self._close(record.pid, "")
            case Kind.COMMAND if session.dialogue:
                yield from session.dialogue.command(record)
            case Kind.REPLY if session.dialogue:
                yield from session.dialogue.reply(record)
            case Kind.CERTIFIED | Kind.AUTHORIZED if session.user:
                raise Unreadable("it logs in a second time")
            case Kind.LISTENING:
                session.server = records.address_of(record.text)
            case Kind.CONNECTED:
                session.connected, session.client = True, records.address_of(record.text)
            case Kind.COMMAND:
                session.has_commands = True
            case Kind.CERTIFIED:
                session.name = record.text
            case Kind.AUTHORIZED:
                self.logins += 1
                session.user, session.name = record.text, record.name or session.name
                if not session.has_commands:
                    self._faults[Fault.NO_DIALOGUE] += 1
                # A session without a certificate is in clear text, and Zeek reads it directly.
                if not (session.has_commands and session.name):
                    del self._sessions[record.pid]
            case Kind.REPLY if session.user and record.text.startswith("230"):
                yield self._open(session)
                session.dialogue = Dialogue(session.id)

    def _open(self, session: _Session) -> Open:
        if len(session.user) > 256 or len(session.name) > 2048:
            raise Unreadable("its account or its certificate's name is too long")
        version = session.client.version if session.client else None
        likely = next((a for a in self._addresses if a.version == version), self._addresses[0])
        return Open(
            session=session.id,
            server=session.server or likely,
            client=session.client,
            user=session.user,
            subject=records.subject_of(session.name),
        )

    def _close(self, pid: int, lost: str) -> Iterator[Report]:
        if (session := self._sessions.pop(pid, None)) and session.dialogue:
            yield Close(session=session.id, lost=lost)

    def _close_all(self, fault: Fault, why: str, file: int | None = None) -> Iterator[Report]:
        self._faults[fault] += 1
        for pid in [pid for pid, s in self._sessions.items() if file in (None, s.file)]:
            yield from self._close(pid, why)


def _is_partial_reply(record: Record) -> bool:
    """Return whether this is a stdio reply whose last line has not arrived."""
    return record.kind is Kind.REPLY and not record.ng and not record.cut and record.text[3] == "-"


def _is_utf8(content: bytes) -> bool:
    return content.decode(errors="ignore").encode() == content
