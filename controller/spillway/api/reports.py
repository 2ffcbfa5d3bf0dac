"""The messages in which a transfer node's reporter describes its sessions."""

import re
from time import monotonic
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, field_validator

from spillway.api.values import Address, Id, Inbound, Outbound, Port, Refused, Text

# A reporter sends a report at least this often, and counts as lost after this long without one.
ALIVE_INTERVAL = 1.0
SILENCE_LIMIT = 4.0
MAX_PATHS = 8
MAX_CONNECTIONS = 128


class _Report(Inbound):
    clock: Annotated[float, Field(ge=0, le=1e12, allow_inf_nan=False)] = Field(
        default_factory=monotonic
    )
    """Seconds on any steady clock of the reporter's. Zeek uses it to detect delayed reports."""


class Alive(_Report):
    """The reporter has nothing else to say."""

    op: Literal["alive"] = "alive"


class Open(_Report):
    """A client has logged in to the transfer node."""

    op: Literal["open"] = "open"
    session: Id
    """An id for the control channel, which later reports repeat."""
    server: Address
    """The node's address."""
    client: Address | None = None
    """The client's address, if it is known."""
    user: Annotated[str, Field(min_length=1, max_length=256)]
    """The local account."""
    subject: Text = ""
    """The subject of the client's certificate, if it has one."""


class Command(_Report):
    """The client has sent a command. A login is never reported."""

    op: Literal["command"] = "command"
    session: Id
    """The id of the control channel."""
    text: Text
    """The command line."""

    @field_validator("text")
    @classmethod
    def _no_login(cls, text: str) -> str:
        if re.match(r"\s*(USER|PASS|ACCT|ADAT)\b", text, re.IGNORECASE):
            raise ValueError("a login is never reported; name the account in the open report")
        return text


class Reply(_Report):
    """The server has sent a reply."""

    op: Literal["reply"] = "reply"
    session: Id
    """The id of the control channel."""
    code: Annotated[int, Field(ge=100, le=699)]
    """The reply's code."""
    text: Text = ""
    """The reply's text."""


class Connection(Inbound):
    """A TCP connection of the transfer node. Either end may have opened it."""

    local_h: Address
    """The node's address."""
    local_p: Port
    """The node's port."""
    remote_h: Address
    """The peer's address."""
    remote_p: Port
    """The peer's port."""


class Transfer(_Report):
    """A session moves a file over these connections. This replaces its last such report."""

    op: Literal["transfer"] = "transfer"
    session: Id
    """The id of the control channel."""
    paths: Annotated[list[Text], Field(min_length=1, max_length=MAX_PATHS)]
    """Each absolute path that may be the file's. The policy must allow them all."""
    connections: Annotated[list[Connection], Field(max_length=MAX_CONNECTIONS)]
    """The data connections."""
    verified: bool = True
    """False if this may be no file, as for a listing. It then keeps a shunt, but earns none."""
    direction: Literal["send", "receive"] | None = None
    """What the node does with the data, if that is known."""
    size: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The file's size in bytes, if that is known."""


class Close(_Report):
    """A control channel has ended, or can no longer be followed."""

    op: Literal["close"] = "close"
    session: Id
    """The id of the control channel."""
    lost: Text = ""
    """Why the channel can no longer be followed. Empty if it has ended."""


Report = Alive | Open | Command | Reply | Transfer | Close
AnyReport = Annotated[Report, Field(discriminator="op")]


class Accepted(Outbound):
    """The first event on a reporter's stream."""

    type: Literal["accepted"] = "accepted"
    addresses: list[Address]
    """The hosts for which the reporter may speak."""


class Relayed(Outbound):
    """A report that is passed on to a client that listens."""

    type: Literal["report"] = "report"
    feed: str
    """The id of the reporter's session with the controller."""
    seq: int
    """The number of the report within that session."""
    addresses: list[Address]
    """The only hosts for which the reporter may speak."""
    report: AnyReport
    """The report."""


class FeedLost(Outbound):
    """A reporter's session has ended, and so have the shunts that it authorised."""

    type: Literal["feed_lost"] = "feed_lost"
    feed: str
    """The id of the reporter's session."""
    reason: str
    """Why it ended, for people."""


Event = Accepted | Refused
REPORT: TypeAdapter[Report] = TypeAdapter(AnyReport)
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="type")])
