"""Parse one line of a Globus GridFTP server's log, in the `stdio` or the `stdio_ng` format."""

import re
from datetime import datetime
from enum import Enum, auto
from typing import NamedTuple


class Kind(Enum):
    # `text` is the certificate's name in CERTIFIED, and the account in AUTHORIZED.
    CERTIFIED = auto()
    AUTHORIZED = auto()
    # `text` is the path, or "" if the record does not have all of it.
    STARTED = auto()
    FINISHED = auto()


class Record(NamedTuple):
    pid: int
    # The latest time at which the record may have been made. stdio drops the fraction of a second.
    time: float
    kind: Kind
    text: str
    # stdio_ng gives the certificate's name together with the account.
    name: str


_NG_HEAD = re.compile(
    r"ts=(?P<time>\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z) id=(?P<pid>\d{1,10}) "
    r"event=globus-gridftp-server\.",
    re.ASCII,
)
_STDIO_HEAD = re.compile(
    r"\[(?P<pid>\d{1,10})\] \w{3} (?P<time>\w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}) :: ", re.ASCII
)
_BODIES = {
    _NG_HEAD: {
        Kind.AUTHORIZED: r'session\.authz\.end localuser=(?P<text>\S+) DN="(?P<name>.*)" status=0',
        Kind.STARTED: r'transfer\.start file="(?:(?P<text>.*)"|.*)',
        Kind.FINISHED: r"transfer\.(?:end|error) .*",
    },
    _STDIO_HEAD: {
        Kind.CERTIFIED: r"DN (?P<text>.*) successfully authorized\.",
        Kind.AUTHORIZED: r"User (?P<text>\S+) successfully authorized\.",
        Kind.STARTED: r'Starting to transfer "(?:(?P<text>.*)"\.|.*)',
        Kind.FINISHED: r'(?:Finished transferring|Failure attempting to transfer) ".*',
    },
}


def parse(line: str, now: float) -> Record | None:
    """Return the record in this line, or None if it has none of the kinds that matter."""
    for head, bodies in _BODIES.items():
        if not (start := head.match(line)):
            continue
        for kind, pattern in bodies.items():
            if found := re.fullmatch(pattern, line[start.end() :].rstrip()):
                try:
                    time = _latest_time(start["time"], now)
                except (ValueError, OverflowError):
                    return None
                parts = found.groupdict("")
                text, name = parts.get("text", ""), parts.get("name", "")
                return Record(int(start["pid"]), time, kind, text, name)
    return None


def embedded_pids(line: str) -> list[int]:
    """Return the processes whose records begin inside this line, as after an interrupted write."""
    return [int(found["pid"]) for head in _BODIES for found in head.finditer(line, 1)]


def _latest_time(text: str, now: float) -> float:
    if text.endswith("Z"):
        return datetime.fromisoformat(text).timestamp()
    # A local time is ambiguous in the hour when the clocks go back, so take the one nearer to now.
    moment = datetime.strptime(text, "%b %d %H:%M:%S %Y")
    times = (moment.replace(fold=n).timestamp() for n in (0, 1))
    return min(times, key=lambda time: abs(time - now)) + 1


def subject_of(name: str) -> str:
    """Spell a certificate's name as x509.log does: "/O=Grid/CN=A" becomes "CN=A,O=Grid"."""
    parts = re.split(r"/(?=[A-Za-z0-9.]+=)", name)
    return ",".join(re.sub(r'([,+"\\<>;])', r"\\\1", part) for part in reversed(parts) if part)
