"""What the controller and a firewall's agent say to each other. docs/api.md is the reference."""

import hashlib
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from spillway.api.messages import Flow
from spillway.api.values import Address, Inbound, Network, Outbound, Text

MAX_MEMBERS = 16
MAX_RULESET = 512 * 1024
MAX_SAMPLE = 64

Level = Literal["none", "established", "full"]
Hold = Literal["none", "received", "written"]


class StandingMatch(Outbound):
    """The connections of a standing bypass: between one host and any peer, on some ports."""

    host: Address
    proto: Literal["tcp", "udp"]
    # The first and the last port of each range, and whose ports they are.
    ports: tuple[tuple[int, int], ...]
    side: Literal["host", "peer", "either"]
    except_peers: tuple[Network, ...]


class Bypass(Outbound):
    # A shunt's client and id, or a digest of a standing bypass's match.
    key: str
    match: Flow | StandingMatch
    # None for a standing bypass.
    seconds_left: float | None


class Keep(Outbound):
    """The firewall does not see these connections, and must not forget them."""

    type: Literal["keep"] = "keep"
    bypasses: list[Bypass]


class InStep(Outbound):
    """Every live bypass has been named since this stream opened."""

    type: Literal["in_step"] = "in_step"


class Return(Outbound):
    """A bypass's connections are coming back to the firewall."""

    type: Literal["return"] = "return"
    key: str
    match: Flow | StandingMatch


class ReadyOp(Inbound):
    """The answer to a `Return`."""

    op: Literal["ready"] = "ready"
    key: Text


class Ruleset(Outbound):
    """For a member that takes its rules from the controller. Sent before its first orders."""

    type: Literal["ruleset"] = "ruleset"
    text: str


class Region(Outbound):
    """Some of a domain's traffic: that of these slots, and perhaps that with no local address."""

    local: list[Network]
    slots: list[Network]
    outside: bool


class Orders(Outbound):
    """A member's place in its cluster, sent first and after each change."""

    type: Literal["orders"] = "orders"
    heartbeat: float
    silence: float
    level: Level
    hold: Hold
    hold_limit: float
    # On the link between the members: its own, everyone's, and those that could take over.
    address: Address
    members: list[Address]
    peers: list[Address]
    # Authenticates what members say to each other.
    secret: str
    region: Region


class ProbeRun(Inbound):
    """The latest probes of another member that have arrived with none missing."""

    member: Address
    first: int
    last: int


class Probes(Inbound):
    """Each member has conntrackd replicate four numbered probes a second."""

    # Its latest, and the one that went just before it last sent all its connections.
    sent: int
    resent_from: int
    runs: Annotated[list[ProbeRun], Field(max_length=MAX_MEMBERS)]


class BeatOp(Inbound):
    op: Literal["beat"] = "beat"
    # It has rules to filter by. `ruleset` is their SHA-256, if they are the controller's.
    filtering: bool
    ruleset: Text | None
    # Counts its losses of the others' state; it has none of that while `synced` is false.
    epoch: int
    synced: bool
    hears_peers: bool
    problem: Text | None
    # None if it does not replicate.
    probes: Probes | None = None


class Resend(Outbound):
    """Replicate every connection in the member's slots again."""

    type: Literal["resend"] = "resend"
    round: int


class ResentOp(Inbound):
    op: Literal["resent"] = "resent"
    round: int
    sample: Annotated[list[Flow], Field(max_length=MAX_SAMPLE)]


class Census(Outbound):
    """All state has been sent again. A member that has these connections may count as synced."""

    type: Literal["census"] = "census"
    epoch: int
    sample: list[Flow]
    # What has been sent. None if there was no member to send any.
    region: Region | None


Op = ReadyOp | BeatOp | ResentOp
Event = Keep | InStep | Return | Ruleset | Orders | Resend | Census
OP: TypeAdapter[Op] = TypeAdapter(Annotated[Op, Field(discriminator="op")])
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="type")])


def digest_of(ruleset: str) -> str:
    return hashlib.sha256(ruleset.encode()).hexdigest()
