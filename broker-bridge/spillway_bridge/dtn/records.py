"""Parse one line of a Globus GridFTP server's log, in the `stdio` or the `stdio_ng` format."""

import re
from contextlib import suppress
from datetime import datetime
from enum import Enum, auto
from ipaddress import IPv6Address, ip_address
from typing import NamedTuple

from spillway.api.values import IPAddress


class Kind(Enum):
    # These two mean that a process has started for one session. In LISTENING, `text` is the
    # server's end of the control channel, if the format gives it. In CONNECTED, it is the client's
    # end.
    LISTENING = auto()
    CONNECTED = auto()
    # `text` is the certificate's name in CERTIFIED, and the account in AUTHORIZED.
    CERTIFIED = auto()
    AUTHORIZED = auto()
    COMMAND = auto()
    REPLY = auto()
    CLOSED = auto()
    # `text` is the id of a server process that has ended.
    REAPED = auto()
    OTHER = auto()
    MALFORMED = auto()
    NOT_UTF8 = auto()


class Record(NamedTuple):
    ng: bool
    pid: int
    time: float
    kind: Kind
    text: str = ""
    # This is true if the server truncated the record.
    cut: bool = False
    # stdio_ng gives the certificate's name together with the account.
    name: str = ""


_NG_HEAD = re.compile(rb"ts=(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z) id=(\d{1,10}) ")
_STDIO_HEAD = re.compile(rb"\[(\d{1,10})\] \w{3} (\w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}) :: ")
CUT = re.compile(r" \*\*\* TRUNCATED \d+ bytes\Z")
_NG_PREFIX = "event=globus-gridftp-server."

# Each pattern is anchored at the start of a record, which a client cannot influence. The first
# pattern that matches is used.
_NG = [
    (Kind.COMMAND, r'session\.message sender=client msg="(?P<text>[^"]*)  "'),
    (Kind.REPLY, r'session\.message sender=server msg="(?P<text>\d{3}[ -][^"]*)  "'),
    (Kind.MALFORMED, r"session\.message.*"),
    (Kind.LISTENING, r"start mode=inetd contact=(?P<text>\S+)"),
    (Kind.CONNECTED, r"session\.start remotehost=(?P<text>\S+)"),
    (Kind.AUTHORIZED, r'session\.authz\.end localuser=(?P<text>\S+) DN="(?P<name>.*)" status=0'),
    (Kind.CLOSED, r"session\.(?:end|error) .*"),
    (Kind.REAPED, r"child\.(?:end|error) c\.id=(?P<text>\d{1,10})(?: .*)?"),
    (Kind.OTHER, r"[a-z_.]+(?: .*)?"),
]
_STDIO = [
    (Kind.COMMAND, r"\S+: \[CLIENT(?: ERROR)?\]: (?P<text>[^\r]*)\r?"),
    (Kind.REPLY, r"\S+: \[SERVER\]: (?P<text>\d{3}[ -][^\r]*)\r?"),
    (Kind.MALFORMED, r"\S+: \[(?:CLIENT|SERVER).*"),
    (Kind.LISTENING, r"Server started in inetd mode\.\s*"),
    (Kind.CONNECTED, r"New connection from: (?P<text>\S+)\s*"),
    (Kind.CERTIFIED, r"DN (?P<text>.*) successfully authorized\.\s*"),
    (Kind.AUTHORIZED, r"User (?P<text>\S+) successfully authorized\.\s*"),
    (Kind.CLOSED, r"Closed connection from .*"),
    (Kind.REAPED, r"Child process (?P<text>\d{1,10}) (?:ended|killed).*"),
    (Kind.OTHER, r".*"),
]
_BODIES = {
    ng: [(kind, re.compile(pattern, re.ASCII)) for kind, pattern in patterns]
    for ng, patterns in ((True, _NG), (False, _STDIO))
}


def parse(line: bytes, now: float) -> Record | None:
    """Return the record that this line begins, or None if it begins none."""
    try:
        if head := _NG_HEAD.match(line):
            ng, pid, time = True, int(head[2]), datetime.fromisoformat(head[1].decode()).timestamp()
        elif head := _STDIO_HEAD.match(line):
            ng, pid, time = False, int(head[1]), _local_time(head[2].decode(), now)
        else:
            return None
    except (ValueError, OverflowError):
        return None
    record = Record(ng, pid, time, Kind.MALFORMED)
    try:
        body = line[head.end() :].decode()
    except UnicodeDecodeError:
        return record._replace(kind=Kind.NOT_UTF8)
    if "\0" in body or (ng and not body.startswith(_NG_PREFIX)):
        return record
    body, cut = CUT.subn('  "' if ng else "", body.removeprefix(_NG_PREFIX if ng else ""))
    for kind, pattern in _BODIES[ng]:
        if found := pattern.fullmatch(body):
            parts = found.groupdict()
            text, name = parts.get("text", ""), parts.get("name", "")
            return record._replace(kind=kind, text=text, cut=bool(cut), name=name)
    return record


def embedded_pids(line: bytes) -> list[int]:
    """Return the processes whose records begin inside this line, as after an interrupted write."""
    found = [int(head[2]) for head in _NG_HEAD.finditer(line, 1)]
    return found + [int(head[1]) for head in _STDIO_HEAD.finditer(line, 1)]


def _local_time(text: str, now: float) -> float:
    # A local time is ambiguous in the hour when the clocks go back, so take the one nearer to now.
    moment = datetime.strptime(text, "%b %d %H:%M:%S %Y")
    return min((moment.replace(fold=n).timestamp() for n in (0, 1)), key=lambda t: abs(t - now))


def address_of(contact: str) -> IPAddress | None:
    """Return the address in "HOST:PORT", or None if the server logged a host name."""
    with suppress(ValueError):
        address = ip_address(contact.rpartition(":")[0].strip("[]").partition("%")[0])
        return (address.ipv4_mapped if isinstance(address, IPv6Address) else None) or address
    return None


def subject_of(name: str) -> str:
    """Spell a certificate's name as x509.log does: "/O=Grid/CN=A" becomes "CN=A,O=Grid"."""
    parts = re.split(r"/(?=[A-Za-z0-9.]+=)", name)
    return ",".join(re.sub(r'([,+"\\<>;])', r"\\\1", part) for part in reversed(parts) if part)
