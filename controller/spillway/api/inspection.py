"""What the controller tells of its table, of a packet's path, and of what a switch can do."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from spillway.api.messages import ShuntView
from spillway.api.values import Address, Id, Outbound, Port


class TraceQuery(BaseModel):
    """A packet. A port that is left out is one that no entry names."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    src: Address
    dst: Address
    proto: Annotated[int, Field(ge=0, le=255)] = 6
    src_port: Port | None = None
    dst_port: Port | None = None
    # TCP's, as in its header. The default is a bare ACK, as on data.
    flags: Annotated[int, Field(ge=0, le=255)] = 0x10
    fragment: Literal["first", "later"] | None = None
    in_port: Annotated[int, Field(ge=1, le=0xFFFFFF00)] | None = None
    domain: Id | None = None


class EntryView(Outbound):
    """An entry or a group, in the words of `ovs-ofctl`."""

    match: str
    actions: str
    purpose: str
    # Those that claim it, as client/id.
    shunts: list[str]


class TableView(Outbound):
    """The table that the controller keeps a switch at."""

    entries: list[EntryView]


class Place(Outbound):
    """What a switch port is cabled to."""

    port: int
    # lan, wan, tap, firewall or sensor.
    kind: str
    # Of a sensor, or of a cluster's member.
    name: str | None = None
    group: str | None = None
    # Of a firewall: inside or outside.
    side: str | None = None


class Hop(Outbound):
    """Once through the switch."""

    enters: Place
    # None if no entry matches.
    entry: EntryView | None
    leaves: list[Place]


class Path(Outbound):
    domain: str
    switch: str
    hops: list[Hop]
    # Those that decide the path.
    shunts: list[ShuntView]
    standing_bypass: str | None
    # Some of the shunts that name these hosts, and do not decide it.
    other_shunts: list[ShuntView]
    # Why the switch may be doing otherwise.
    warnings: list[str]


class Trace(Outbound):
    # One for each domain that the packet crosses.
    paths: list[Path]


class Finding(Outbound):
    capability: str
    # None if the trial could not tell.
    works: bool | None
    detail: str = ""


class Probe(Outbound):
    switch: str
    openflow: str
    findings: list[Finding]
    ports_up: list[int]
    ports_down: list[int]
