"""Select the few commands and replies of an FTP session that may leave the host.

The reporter sends only the text that this module lists. A password, a delegated credential or a
directory listing therefore stays on the host, even in an unknown command.
"""

import re

from spillway.api.reports import Command, Reply, Report
from spillway_bridge.dtn.records import Record

_TRANSFERS = {"RETR", "ERET", "GET", "STOR", "STOU", "APPE", "ESTO", "PUT"}
_TRANSFERS |= {"LIST", "NLST", "MLSD", "MLSR"}
_WITH_ARGUMENT = _TRANSFERS | {"CWD", "XCWD", "SIZE", "PORT", "EPRT", "SPOR", "ALLO"}
# Zeek's state machine ignores these commands. Every other command is reported, and Zeek distrusts
# the ones that it does not know.
_UNREPORTED = {"USER", "PASS", "ACCT", "ADAT", "FEAT", "HELP", "NOOP", "SYST", "STAT", "TYPE"}
_UNREPORTED |= {"MODE", "OPTS", "PBSZ", "PROT", "DCAU", "DCSC", "SBUF", "REST", "MLST", "MLSC"}
_UNREPORTED |= {"MDTM", "MFMT", "CKSM", "SCKS", "MKD", "RMD", "DELE", "QUIT"}
_UNREPORTED |= {"SITE HELP", "SITE CLIENTINFO", "SITE TASKID"}
# These replies carry an address, the working directory or a file's size.
_REPLIES_WITH_TEXT = {127, 129, 227, 229, 257, 213}


class Unreadable(Exception):
    """The session can no longer be followed. The message never quotes the session's text."""


class Dialogue:
    """Turns one session's commands and replies into reports.

    Globus logs a command when it starts to run it, so at most one command is in progress.
    """

    def __init__(self, session: str) -> None:
        self._session = session
        self._verb: str | None = None
        # This command is reported once the server accepts it. Only a transfer command can revoke a
        # shunt, so only those are reported at once.
        self._pending: str | None = None

    def command(self, record: Record) -> list[Report]:
        if self._verb is not None:
            raise Unreadable("a command has no reply in the log")
        verb, _, argument = record.text.partition(" ")
        verb = verb.upper()
        if verb == "SITE":
            verb = " ".join([verb, *argument.upper().split()[:1]])
        if not re.fullmatch(r"[A-Z]{3,8}|SITE [A-Z]{1,32}", verb):
            verb = "UNKNOWN"
        self._verb = verb
        if verb in _UNREPORTED:
            return []
        if verb in _WITH_ARGUMENT and (reason := _why_untrusted(record, verb, argument)):
            if verb == "SIZE":
                return []
            raise Unreadable(reason)
        text = f"{verb} {argument}" if verb in _WITH_ARGUMENT and argument else verb
        if verb in _TRANSFERS:
            return [Command(session=self._session, text=text)]
        self._pending = text
        return []

    def reply(self, record: Record) -> list[Report]:
        code, verb = int(record.text[:3]), self._verb
        if not 100 <= code < 700:
            raise Unreadable("a reply is invalid")
        # Skip progress markers, and refusals of commands that the server does not log.
        if 110 <= code < 120 or (verb is None and code >= 400):
            return []
        if verb is None:
            raise Unreadable("a reply answers no command")
        if code < 200 and verb not in _TRANSFERS:
            raise Unreadable("an unknown command starts a transfer")
        pending, self._pending = self._pending, None
        if code >= 200:
            self._verb = None
        if verb not in _TRANSFERS and (pending is None or code >= 300):
            return []
        # The report of the command is created only now. If it carried the time at which a slow
        # command began, Zeek would treat it as late.
        accepted = [Command(session=self._session, text=pending)] if pending else []
        return [*accepted, Reply(session=self._session, code=code, text=_text_of(record, code))]


def _why_untrusted(record: Record, verb: str, argument: str) -> str:
    """Return why the server may have received another argument than its log shows, or ""."""
    if record.cut:
        return "the server has cut a command short in its log"
    # stdio_ng expands "%" in a client's text as printf does. That can add a level for ".." to
    # climb out of, and it garbles the escapes of GET and PUT.
    if record.ng and (verb in ("GET", "PUT") or re.search(r"(^|[/\s])\.\.", argument)):
        return "the stdio_ng format cannot be trusted with .., GET or PUT"
    # The server reads no further than a CRLF.
    if record.ng and "  " in record.text:
        return "two spaces in the stdio_ng format may stand for a line end"
    return ""


def _text_of(record: Record, code: int) -> str:
    if code not in _REPLIES_WITH_TEXT:
        return ""
    if record.cut:
        raise Unreadable("the server has cut a reply short in its log")
    text = record.text[4:]
    # stdio_ng writes " as '.
    return re.sub(r"\A'([^']*)'(?=[^']*\Z)", r'"\1"', text) if record.ng else text
