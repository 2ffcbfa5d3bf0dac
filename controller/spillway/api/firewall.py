"""The messages between the controller and a firewall's agent."""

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
    """The local host."""
    proto: Literal["tcp", "udp"]
    """The protocol."""
    ports: tuple[tuple[int, int], ...]
    """The first and the last port of each range."""
    side: Literal["host", "peer", "either"]
    """Whose ports they are."""
    except_peers: tuple[Network, ...]
    """The prefixes that cannot be peers."""


class Bypass(Outbound):
    key: str
    """The shunt's client and id, or a digest of a standing bypass's match."""
    match: Flow | StandingMatch
    """The connections that are bypassed."""
    seconds_left: float | None
    """The time until the deadline. Null for a standing bypass."""


class Keep(Outbound):
    """The firewall does not see these bypasses' connections, and must not forget them."""

    type: Literal["keep"] = "keep"
    bypasses: list[Bypass]
    """The live bypasses."""


class Synchronised(Outbound):
    """The controller has named every live bypass since this stream opened."""

    type: Literal["in_step"] = "in_step"


class Return(Outbound):
    """A bypass's connections are coming back to the firewall."""

    type: Literal["return"] = "return"
    key: str
    """The bypass's key."""
    match: Flow | StandingMatch
    """The connections that are coming back."""


class ReadyOp(Inbound):
    """The answer to `return`: the firewall will accept the connections."""

    op: Literal["ready"] = "ready"
    key: Text
    """The bypass's key."""


class Ruleset(Outbound):
    """The rules for a member that takes them from the controller. They precede `orders`."""

    type: Literal["ruleset"] = "ruleset"
    text: str
    """The nftables rules."""


class Region(Outbound):
    """A part of a domain's traffic."""

    local: list[Network]
    """The domain's local prefixes."""
    slots: list[Network]
    """The prefixes whose traffic belongs to this part."""
    outside: bool
    """Whether traffic with no local address belongs to it too."""


class MemberConfig(Outbound):
    """A member's settings. The controller sends them first, and again after each change."""

    type: Literal["orders"] = "orders"
    heartbeat: float
    """The seconds between the agent's beats."""
    silence: float
    """The seconds after which a member counts as silent."""
    level: Level
    """Which connections are replicated."""
    hold: Hold
    """What the last packet of a TCP handshake waits for."""
    hold_limit: float
    """The most seconds that it waits."""
    address: Address
    """The member's own address on the link between the members."""
    members: list[Address]
    """The addresses of all members."""
    peers: list[Address]
    """The addresses of the members that could take over."""
    secret: str
    """The key that authenticates the messages between members."""
    region: Region
    """The traffic that the member carries."""


class ProbeRun(Inbound):
    """The latest probes of another member that have arrived with none missing."""

    member: Address
    """The address of the other member."""
    first: int
    """The number of the first probe in the run."""
    last: int
    """The number of the last probe in the run."""


class Probes(Inbound):
    """A test of replication. Each member has conntrackd replicate four numbered probes a second."""

    sent: int
    """The number of the member's latest probe."""
    resent_from: int
    """The number of the probe just before the member last sent all its connections."""
    runs: Annotated[list[ProbeRun], Field(max_length=MAX_MEMBERS)]
    """The probes that have arrived from each other member."""


class BeatOp(Inbound):
    """A member's heartbeat."""

    op: Literal["beat"] = "beat"
    filtering: bool
    """Whether the member has rules to filter by."""
    ruleset: Text | None
    """The SHA-256 of those rules, if they are the controller's."""
    epoch: int
    """How often the member has lost the other members' state."""
    synced: bool
    """Whether the member has that state now."""
    hears_peers: bool
    """Whether the member hears any other member."""
    problem: Text | None
    """What needs attention, if anything does."""
    probes: Probes | None = None
    """The member's probes. Null if it does not replicate."""


class Resend(Outbound):
    """Replicate every connection in the member's slots again."""

    type: Literal["resend"] = "resend"
    round: int
    """A number that the answer repeats."""


class ResentOp(Inbound):
    """The answer to `resend`."""

    op: Literal["resent"] = "resent"
    round: int
    """The number from `resend`."""
    sample: Annotated[list[Flow], Field(max_length=MAX_SAMPLE)]
    """Some of the connections that were sent."""


class SyncCheck(Outbound):
    """The active members have sent their state again. A member that has the sample is synced."""

    type: Literal["census"] = "census"
    epoch: int
    """The member's epoch to which this applies."""
    sample: list[Flow]
    """The connections that the member must have."""
    region: Region | None
    """The traffic whose state was sent. Null if no member was there to send any."""


Op = ReadyOp | BeatOp | ResentOp
Event = Keep | Synchronised | Return | Ruleset | MemberConfig | Resend | SyncCheck
OP: TypeAdapter[Op] = TypeAdapter(Annotated[Op, Field(discriminator="op")])
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="type")])


def digest_of(ruleset: str) -> str:
    return hashlib.sha256(ruleset.encode()).hexdigest()
