"""How the controller stands, as the API shows it. Rates are bits a second."""

from pydantic import Field

from spillway.api.holds import HoldView
from spillway.api.values import Outbound


class SwitchStatus(Outbound):
    name: str
    dpid: str
    state: str
    problem: str | None
    # The version in use, once it has connected.
    openflow: str | None
    # The optional features that it turned out not to have, and in words what does not work.
    lacks: list[str] = Field(default_factory=list)
    lost: list[str]
    entries: int
    foreign_entries: int
    # Those of them with a priority that can take packets from ours.
    rival_entries: int
    max_entries: int


class SensorStatus(Outbound):
    name: str
    port: int
    state: str
    # None unless it has reported lately.
    load: float | None
    dropped: float | None


class GroupStatus(Outbound):
    name: str
    state: str
    capacity: float
    rate: float
    sensors: list[SensorStatus]


class Oversized(Outbound):
    """A prefix that by itself sends its group more than that can take."""

    prefix: str
    group: str
    rate: float


class MemberStatus(Outbound):
    name: str
    state: str
    # Of the local addresses.
    share: float
    slots: list[str]
    rate: float
    ruleset: str | None
    problem: str | None


class ClusterStatus(Outbound):
    members: list[MemberStatus]
    wanted_active: int
    wanted_standby: int
    # How many more active members the load has needed for a while; negative for fewer.
    need: int
    ruleset: str | None
    problem: str | None


class StandingStatus(Outbound):
    """A standing bypass. Its bytes are the switch's counts, since it got the entries."""

    name: str
    host: str
    proto: str
    ports: str
    side: str
    allow_syn: bool
    # Why it is, if it is.
    suspended: str | None
    problem: str | None
    entries: int
    bytes_out: int
    bytes_in: int
    rate: float


class PathRates(Outbound):
    """Both directions together, over the last few seconds. A path that a mode lacks has 0."""

    lan: float = 0.0
    wan: float = 0.0
    tap: float = 0.0
    # What is sent into the firewall, whitelisted traffic included.
    firewall: float = 0.0
    # Between LAN and WAN with no shunt and no firewall: inline, or a cluster that has failed open.
    direct: float = 0.0
    bypass: float = 0.0
    whitelist: float = 0.0
    blocked: float = 0.0
    local: float = 0.0
    # What is copied to each sensor group.
    groups: dict[str, float]


class DomainStatus(Outbound):
    name: str
    switch: str
    mode: str
    problem: str | None
    early_bypass: bool
    # No shunt is installed in it; those that would be are in the history.
    observe_only: bool = False
    assignment: dict[str, list[str]]
    max_prefixes: int
    groups: list[GroupStatus]
    oversized: list[Oversized]
    # IP traffic with no local address: where it is copied, and how much there has been.
    default_group: str | None
    outside_bytes: int
    shunts: dict[str, int]
    standing_bypasses: list[StandingStatus]
    # Each firewall agent, and whether it is connected.
    agents: dict[str, bool]
    # Why a connection that comes back from a bypass may stall, if it may.
    return_warning: str | None
    cluster: ClusterStatus | None
    # None while the switch's counters cannot be read.
    rates: PathRates | None = None


class Fault(Outbound):
    """Background work of the controller that has failed, and has not worked since."""

    name: str
    # None if it is not one domain's.
    domain: str | None
    error: str
    since: float
    failures: int
    # Whether the controller keeps starting it again.
    retried: bool


class Status(Outbound):
    version: str
    # Why the last reload failed, if it did. The config from before it is still in force.
    reload_problem: str | None = None
    # Why the store cannot be written, if it cannot.
    store_problem: str | None = None
    faults: list[Fault] = Field(default_factory=list)
    switches: list[SwitchStatus]
    domains: list[DomainStatus]
    streams: dict[str, int]
    holds: list[HoldView] = Field(default_factory=list)
