"""Choose, from one session's commands and replies, the little that may leave the host.

Text is left out unless it is listed here. So a password, a delegated credential or a directory
listing stays behind even in a command that we have never heard of.
"""

import re

from spillway.api.reports import Command, Reply, Report
from spillway_bridge.dtn.records import Record

_TRANSFERS = {"RETR", "ERET", "GET", "STOR", "STOU", "APPE", "ESTO", "PUT"}
_TRANSFERS |= {"LIST", "NLST", "MLSD", "MLSR"}
_WITH_ARGUMENT = _TRANSFERS | {"CWD", "XCWD", "SIZE", "PORT", "EPRT", "SPOR", "ALLO"}
# Zeek's state machine does nothing with these. It is told of any other, and distrusts it.
_UNREPORTED = {"USER", "PASS", "ACCT", "ADAT", "FEAT", "HELP", "NOOP", "SYST", "STAT", "TYPE"}
_UNREPORTED |= {"MODE", "OPTS", "PBSZ", "PROT", "DCAU", "DCSC", "SBUF", "REST", "MLST", "MLSC"}
_UNREPORTED |= {"MDTM", "MFMT", "CKSM", "SCKS", "MKD", "RMD", "DELE", "QUIT"}
_UNREPORTED |= {"SITE HELP", "SITE CLIENTINFO", "SITE TASKID"}
# Addresses, the working directory and a size.
_REPLIES_WITH_TEXT = {127, 129, 227, 229, 257, 213}


class Unreadable(Exception):
    """The session can no longer be followed. The message has none of its text."""


class Dialogue:
    """Globus logs a command when it starts on it, so there is never more than one under way."""

    def __init__(self, session: str) -> None:
        self._session = session
        self._verb: str | None = None
        # Only a transfer can revoke, so any other command waits for the server to accept it.
        self._held: str | None = None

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
        if verb in _WITH_ARGUMENT and (doubt := _doubt_in(record, verb, argument)):
            if verb == "SIZE":
                return []
            raise Unreadable(doubt)
        text = f"{verb} {argument}" if verb in _WITH_ARGUMENT and argument else verb
        if verb in _TRANSFERS:
            return [Command(session=self._session, text=text)]
        self._held = text
        return []

    def reply(self, record: Record) -> list[Report]:
        code, verb = int(record.text[:3]), self._verb
        if not 100 <= code < 700:
            raise Unreadable("a reply is invalid")
        # Markers, and refusals of commands that the server does not log.
        if 110 <= code < 120 or (verb is None and code >= 400):
            return []
        if verb is None:
            raise Unreadable("a reply answers no command")
        if code < 200 and verb not in _TRANSFERS:
            raise Unreadable("an unknown command starts a transfer")
        held, self._held = self._held, None
        if code >= 200:
            self._verb = None
        if verb not in _TRANSFERS and (held is None or code >= 300):
            return []
        # Made only now: with the clock of a slow command's start, Zeek would take it for late.
        accepted = [Command(session=self._session, text=held)] if held else []
        return [*accepted, Reply(session=self._session, code=code, text=_text_of(record, code))]


def _doubt_in(record: Record, verb: str, argument: str) -> str:
    """Why the server may have got another argument than its log shows; or ""."""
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
