"""The messages in which a transfer node's reporter describes its control channels."""

import re
from time import monotonic
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, field_validator

from spillway.api.values import Address, Id, Inbound, Outbound, Refused, Text

# A reporter sends a report at least this often, and counts as lost after this long without one.
ALIVE_INTERVAL = 1.0
SILENCE_LIMIT = 4.0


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


class Close(_Report):
    """A control channel has ended, or can no longer be followed."""

    op: Literal["close"] = "close"
    session: Id
    """The id of the control channel."""
    lost: Text = ""
    """Why the channel can no longer be followed. Empty if it has ended."""


Report = Alive | Open | Command | Reply | Close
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
