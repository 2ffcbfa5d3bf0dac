"""What clients and the controller say to each other. docs/api.md is the reference."""

from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import Discriminator, Field, Tag, TypeAdapter, model_validator

from spillway.api.reports import FeedLost, Relayed
from spillway.api.values import Address, Id, Network, Port, Seconds, Share, Text, spell
from spillway.api.values import Inbound as Inbound
from spillway.api.values import Outbound as Outbound
from spillway.api.values import Refused as Refused

DEFAULT_PORT = 8653
MAX_MESSAGE_BYTES = 64 * 1024
MAX_PAGE = 1000


class Action(StrEnum):
    BYPASS = "bypass"
    WHITELIST = "whitelist"
    BLOCK = "block"


class Code(StrEnum):
    """Why a request was refused."""

    INVALID = "invalid"
    UNAUTHORIZED = "unauthorized"
    FORBIDDEN = "forbidden"
    TOO_WIDE = "too_wide"
    NOT_FOUND = "not_found"
    CONFLICT = "conflict"
    ENDED = "ended"
    HELD = "held"
    OBSERVED = "observed"
    TOO_LARGE = "too_large"
    RATE_LIMITED = "rate_limited"
    TABLE_FULL = "table_full"
    SWITCH_ERROR = "switch_error"
    UNAVAILABLE = "unavailable"


class Refusal(Exception):
    """A request that was turned down, having changed nothing."""

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(reason)
        self.code = code
        self.reason = reason


class Flow(Inbound):
    """Both directions between two hosts. A port that is left out is open."""

    proto: Literal["tcp", "udp"] | None = None
    orig_h: Address
    orig_p: Port | None = None
    resp_h: Address
    resp_p: Port | None = None

    @property
    def open_ports(self) -> int:
        return (self.orig_p is None) + (self.resp_p is None)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.orig_h.version != self.resp_h.version:
            raise ValueError("orig_h and resp_h must both be IPv4 or both be IPv6")
        if self.orig_h == self.resp_h:
            raise ValueError("orig_h and resp_h must differ")
        if self.proto is None and self.open_ports < 2:
            raise ValueError("a port needs a proto: tcp or udp")
        return self

    def __str__(self) -> str:
        orig, resp = (
            f"{f'[{host}]' if host.version == 6 else spell(host)}:{port or '*'}"
            for host, port in ((self.orig_h, self.orig_p), (self.resp_h, self.resp_p))
        )
        return f"{self.proto or 'ip'} {orig} {resp}"


class Prefix(Inbound):
    """Everything to or from an address or a prefix."""

    prefix: Network

    def __str__(self) -> str:
        return str(self.prefix)


def _kind_of_match(value: object) -> str:
    names_prefix = isinstance(value, Prefix) or (isinstance(value, dict) and "prefix" in value)
    return "address" if names_prefix else "flow"


class ShuntRequest(Inbound):
    action: Action
    match: Annotated[
        Annotated[Flow, Tag("flow")] | Annotated[Prefix, Tag("address")],
        Discriminator(_kind_of_match),
    ]
    domain: Id | None = None
    lifetime: Seconds | None = None
    permanent: bool = False
    # An operator means this block to cut off much of the site or of the Internet.
    wide: bool = False
    idle_timeout: Seconds | None = None
    mirror: bool = False
    watched: bool = False
    # The ends of the control channel, if they are not the match's, and for how many seconds
    # the client must have seen it without a break.
    watched_hosts: Annotated[list[Address], Field(max_length=2)] = Field(default_factory=list)
    watched_for: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    # The feed of reports that it rests on, in place of a sensor's sight.
    feed: Id | None = None
    policy: Text = ""
    user: Text = ""
    path: Text = ""
    note: Text = ""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.action is Action.BLOCK:
            if self.watched:
                raise ValueError("a block outlives its client, so it cannot be watched")
        elif isinstance(self.match, Prefix):
            raise ValueError(f"only a block takes a prefix; a {self.action} needs two hosts")
        elif self.match.proto is None:
            raise ValueError(f"a {self.action} needs a proto: tcp or udp")
        elif self.permanent:
            raise ValueError(f"only a block can be permanent; give the {self.action} a lifetime")
        if self.permanent and (self.lifetime or self.idle_timeout):
            raise ValueError("a permanent block takes no lifetime or idle_timeout")
        if not self.watched and (self.watched_hosts or self.watched_for or self.feed):
            raise ValueError("watched_hosts and watched_for need watched, and so does feed")
        if self.wide and not isinstance(self.match, Prefix):
            raise ValueError("only a block of an address or a prefix can be wide")
        if self.mirror and self.action is not Action.BYPASS:
            raise ValueError("only a bypass can be mirrored")
        return self


class Renewal(Inbound):
    lifetime: Seconds


class Load(Inbound):
    """What a sensor says of itself."""

    # 1 is all that it can take.
    load: Share
    # Its share of the packets since its last report.
    dropped: Share = 0.0


class Size(Inbound):
    """How many of a cluster's members should be active. None is the config's number."""

    active: Annotated[int, Field(ge=1)] | None


class Done(Outbound):
    # False for a change that has not yet reached the switch.
    confirmed: bool = True


class ShuntView(Outbound):
    """A shunt as it stands. Times are seconds since the epoch."""

    client: str
    id: str
    domain: str
    action: Action
    match: Flow | Prefix
    mirror: bool
    watched: bool
    policy: str
    user: str
    path: str
    note: str
    installed_at: float
    deadline: float | None
    idle_timeout: float | None
    bytes_out: int
    bytes_in: int
    bytes_complete: bool
    ended_at: float | None = None
    end_reason: str = ""
    # Bits a second, both directions. None once it has ended, and while it is not known.
    rate: float | None = None
    # It was never installed, since its domain was observe-only.
    observed: bool = False


class Outcome(Outbound):
    type: Literal["outcome"] = "outcome"
    id: str
    status: Literal["installed", "ended"]
    reason: str = ""
    # The client that asked for the end, unless idleness, a deadline or a fault brought it.
    revoked_by: str | None = None
    # Set if the connections of a bypass that has ended may not get through the firewall.
    warning: str = ""
    # False for an end that has not yet reached the switch, or the store.
    confirmed: bool = True
    # None for an id that was revoked before it was requested.
    shunt: ShuntView | None = None


class ShuntPage(Outbound):
    shunts: list[ShuntView]
    next: str | None


class RequestOp(Inbound):
    op: Literal["request"] = "request"
    id: Id
    shunt: ShuntRequest


class RenewOp(Renewal):
    op: Literal["renew"] = "renew"
    id: Id


class RevokeOp(Inbound):
    op: Literal["revoke"] = "revoke"
    id: Id
    reason: Text = ""


class LoadOp(Load):
    """`id` is the sensor's name. Only a refusal is answered."""

    op: Literal["load"] = "load"
    id: Id


class SyncOp(Inbound):
    """Ask for a `Synced` once all that came before is answered.

    With `last`, the client has now asked again for every shunt that it still watches.
    """

    op: Literal["sync"] = "sync"
    last: bool


class ListenOp(Inbound):
    """Ask for the reports that are meant for this client. Only a refusal is answered."""

    op: Literal["listen"] = "listen"


class Welcome(Outbound):
    type: Literal["welcome"] = "welcome"
    client: str
    early_bypass: bool
    max_lifetime: float
    # Whether any reporter reports to this client.
    reports: bool = False


class Synced(Outbound):
    type: Literal["synced"] = "synced"
    last: bool


Op = RequestOp | RenewOp | RevokeOp | LoadOp | SyncOp | ListenOp
Event = Welcome | Outcome | Refused | Synced | Relayed | FeedLost
OP: TypeAdapter[Op] = TypeAdapter(Annotated[Op, Field(discriminator="op")])
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="type")])
