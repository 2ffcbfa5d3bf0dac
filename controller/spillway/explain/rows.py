"""The rows of spillway.log, spillway_status.log and conn.log, as typed values."""

import math
import sys
from functools import lru_cache
from typing import NamedTuple

from spillway.api.values import IPAddress, parse_address
from spillway.explain.zeek_logs import Row, parse_time

_address = lru_cache(maxsize=100_000)(parse_address)
# Most texts repeat from row to row, so each is kept once. This also refuses what is not text.
_text = sys.intern
_TEXTS = ("uid", "shunt_id", "action", "policy", "trigger", "user", "path", "reason", "code")
_MOST_BYTES = 2**64


class Ends(NamedTuple):
    """The hosts and ports of a connection. A port that is None stands for any."""

    orig_h: IPAddress
    orig_p: int | None
    resp_h: IPAddress
    resp_p: int | None

    @property
    def hosts(self) -> frozenset[IPAddress]:
        return frozenset((self.orig_h, self.resp_h))

    def any_source_port(self) -> "Ends":
        return self._replace(orig_p=None)

    def __str__(self) -> str:
        return " > ".join(
            f"{f'[{host}]' if host.version == 6 else host}:{port or '*'}"
            for host, port in ((self.orig_h, self.orig_p), (self.resp_h, self.resp_p))
        )


class Step(NamedTuple):
    """A row of spillway.log, or the same news from the controller's history."""

    at: float
    status: str
    ends: Ends
    uid: str = ""
    shunt_id: str = ""
    action: str = ""
    policy: str = ""
    trigger: str = ""
    user: str = ""
    path: str = ""
    reason: str = ""
    code: str = ""
    bytes: int | None = None
    peer: IPAddress | None = None
    # The client whose revoke or hold ended the shunt. Only the history has this.
    by: str = ""


class Status(NamedTuple):
    """A row of spillway_status.log."""

    since: float
    at: float
    rows: int
    policies: frozenset[str]


class Connection(NamedTuple):
    """A row of conn.log."""

    at: float
    until: float
    ends: Ends
    uid: str
    # The bytes that Zeek saw, which leaves out those that a shunt kept from it.
    bytes: int
    service: str
    # Zeek saw it close, and did not merely lose sight of it.
    closed: bool
    shunt_id: str


def parse_step(row: Row) -> Step | float:
    """Parse a row of spillway.log. A NetControl rule for a prefix is no transfer: it is a time."""
    at = parse_time(row["ts"])
    if "resp_h" not in row and row.get("trigger") == "netcontrol":
        return at
    return Step(
        at=at,
        status=_text(row["status"]),
        ends=_ends(row["orig_h"], row.get("orig_p"), row["resp_h"], row.get("resp_p")),
        bytes=_count(row["bytes"]) if "bytes" in row else None,
        peer=_address(row["peer"]) if "peer" in row else None,
        **{name: _text(row[name]) for name in _TEXTS if name in row},
    )


def parse_status(row: Row) -> Status:
    names = _shared(frozenset(map(_text, row.get("policies", ()))))
    return Status(parse_time(row["since"]), parse_time(row["ts"]), _count(row["rows"]), names)


def parse_connection(row: Row) -> Connection:
    at, duration = parse_time(row["ts"]), float(row.get("duration", 0))
    if not math.isfinite(duration):
        raise ValueError(f"{duration} is not a duration")
    sides = (row.get(f"{s}_ip_bytes", row.get(f"{s}_bytes", 0)) for s in ("orig", "resp"))
    return Connection(
        at=at,
        until=at + duration,
        ends=_ends(row["id_orig_h"], row["id_orig_p"], row["id_resp_h"], row["id_resp_p"]),
        uid=_text(row["uid"]),
        bytes=sum(map(_count, sides)),
        closed=row.get("conn_state") in ("SF", "RSTO", "RSTR"),
        service=_text(row.get("service", "")),
        shunt_id=_text(row.get("spillway_shunt", "")),
    )


@lru_cache(maxsize=10_000)
def _ends(orig_h: str, orig_p: str | None, resp_h: str, resp_p: str | None) -> Ends:
    first, second = (None if port is None else _count(port) for port in (orig_p, resp_p))
    return Ends(_address(orig_h), first, _address(resp_h), second)


def _count(value: str | float) -> int:
    if not 0 <= float(value) <= _MOST_BYTES:
        raise ValueError(f"{value} is not a count")
    return int(value)


@lru_cache(maxsize=100)
def _shared(names: frozenset[str]) -> frozenset[str]:
    return names
