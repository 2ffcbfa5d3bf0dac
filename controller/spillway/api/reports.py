"""What a transfer node's reporter says of its control channels. docs/dtn.md is the reference."""

import re
from time import monotonic
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, field_validator

from spillway.api.values import Address, Id, Inbound, Outbound, Refused, Text

# A reporter speaks at least this often, and is lost after this long without a word.
ALIVE_INTERVAL = 1.0
SILENCE_LIMIT = 4.0


class _Report(Inbound):
    # Seconds on any steady clock of the reporter's. Zeek tells from it what has been held up.
    clock: Annotated[float, Field(ge=0, le=1e12, allow_inf_nan=False)] = Field(
        default_factory=monotonic
    )


class Alive(_Report):
    op: Literal["alive"] = "alive"


class Open(_Report):
    """A client has logged in."""

    op: Literal["open"] = "open"
    session: Id
    server: Address
    client: Address | None = None
    user: Annotated[str, Field(min_length=1, max_length=256)]
    subject: Text = ""


class Command(_Report):
    op: Literal["command"] = "command"
    session: Id
    text: Text

    @field_validator("text")
    @classmethod
    def _no_login(cls, text: str) -> str:
        if re.match(r"\s*(USER|PASS|ACCT|ADAT)\b", text, re.IGNORECASE):
            raise ValueError("a login is never reported; name the account in the open report")
        return text


class Reply(_Report):
    op: Literal["reply"] = "reply"
    session: Id
    code: Annotated[int, Field(ge=100, le=699)]
    text: Text = ""


class Close(_Report):
    op: Literal["close"] = "close"
    session: Id
    # Why the session can no longer be followed; empty if it is over.
    lost: Text = ""


Report = Alive | Open | Command | Reply | Close
AnyReport = Annotated[Report, Field(discriminator="op")]


class Accepted(Outbound):
    """The feed is open."""

    type: Literal["accepted"] = "accepted"
    addresses: list[Address]


class Relayed(Outbound):
    """A report, on its way to a client that listens."""

    type: Literal["report"] = "report"
    feed: str
    # Counts the feed's reports.
    seq: int
    # The reporter speaks for these hosts and no others.
    addresses: list[Address]
    report: AnyReport


class FeedLost(Outbound):
    type: Literal["feed_lost"] = "feed_lost"
    feed: str
    reason: str


Event = Accepted | Refused
REPORT: TypeAdapter[Report] = TypeAdapter(AnyReport)
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="type")])
