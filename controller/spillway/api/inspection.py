"""What the controller tells of its table, of a packet's path, and of what a switch can do."""

from typing import Annotated, Literal

from pydantic import Field

from spillway.api.messages import ShuntView
from spillway.api.values import Address, Id, Outbound, Params, Port


class TraceQuery(Params):
    """A packet to trace. A port that is left out stands for one that no entry names."""

    src: Address
    """The source address."""
    dst: Address
    """The destination address."""
    proto: Annotated[int, Field(ge=0, le=255)] = 6
    """The IP protocol number."""
    src_port: Port | None = None
    """The source port."""
    dst_port: Port | None = None
    """The destination port."""
    flags: Annotated[int, Field(ge=0, le=255)] = 0x10
    """The byte of TCP flags. The default is a bare ACK, as on data."""
    fragment: Literal["first", "later"] | None = None
    """Which fragment the packet is, if it is one."""
    in_port: Annotated[int, Field(ge=1, le=0xFFFFFF00)] | None = None
    """The switch port where the packet enters. The default is where its source lives."""
    domain: Id | None = None
    """The domain. The default is each that has one of the addresses."""


class EntryView(Outbound):
    """A flow entry or a group, in the syntax of `ovs-ofctl`."""

    match: str
    """The entry's priority and match."""
    actions: str
    """The entry's actions."""
    purpose: str
    """What the entry is for."""
    shunts: list[str]
    """The shunts that use the entry, as CLIENT/ID."""


class TableView(Outbound):
    """The table that the controller wants a switch to have."""

    entries: list[EntryView]
    """The flow entries and groups."""


class Place(Outbound):
    """What a switch port is cabled to."""

    port: int
    """The switch port."""
    kind: str
    """`lan`, `wan`, `tap`, `firewall` or `sensor`."""
    name: str | None = None
    """The name of the sensor, or of the cluster's member."""
    group: str | None = None
    """The sensor's group."""
    side: str | None = None
    """The side of the firewall: `inside` or `outside`."""


class Hop(Outbound):
    """One pass through the switch."""

    enters: Place
    """Where the packet enters."""
    entry: EntryView | None
    """The entry that it matches. Null if there is none."""
    leaves: list[Place]
    """Where the packet and its copies leave."""


class Path(Outbound):
    """A packet's path through one domain."""

    domain: str
    """The domain."""
    switch: str
    """The domain's switch."""
    hops: list[Hop]
    """Each pass through the switch, in order."""
    shunts: list[ShuntView]
    """The shunts that decide the path."""
    standing_bypass: str | None
    """The standing bypass that decides the path, if one does."""
    other_shunts: list[ShuntView]
    """Some of the shunts that name these hosts and do not decide the path."""
    warnings: list[str]
    """Why the switch may be doing something else."""


class Trace(Outbound):
    paths: list[Path]
    """One path for each domain that the packet crosses."""


class Finding(Outbound):
    """The result of trying one capability."""

    capability: str
    """What was tried."""
    works: bool | None
    """Whether it works. Null if the trial could not tell."""
    detail: str = ""
    """More about the result, for people."""


class Probe(Outbound):
    """What a switch can do."""

    switch: str
    """The switch's name."""
    openflow: str
    """The OpenFlow version in use."""
    findings: list[Finding]
    """The result for each capability."""
    ports_up: list[int]
    """The ports that have a link."""
    ports_down: list[int]
    """The ports that have none."""
