"""The messages between the controller and a sensor's agent.

The agent says hello, and then answers each order in turn with one or more reports.
"""

import socket
import struct
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from spillway.api.messages import Flow
from spillway.api.values import Inbound, Outbound

MAX_INTERFACES = 32
# The size of a filter's table.
MAX_ENTRIES = 250_000
# The most entries in one message.
PAGE = 250

ANY_VLAN = 0xFFFF
# An entry has two addresses with the lower one first, their ports, the VLAN, the protocol and the
# IP version. An IPv4 address is followed by zeros, and an open port is 0.
ENTRY = struct.Struct("!16s16sHHHBB")

Entry = Annotated[str, Field(pattern=f"^[0-9a-f]{{{2 * ENTRY.size}}}$")]
Octets = Annotated[int, Field(ge=0, lt=2**64)]
# The bytes that an entry has dropped from its first address, and from its second.
Counts = Annotated[tuple[Octets, Octets], Field(strict=False)]


def entry_of(flow: Flow) -> str:
    """Return the entry for both directions of a flow, in hex."""
    ends = sorted([(flow.orig_h.packed, flow.orig_p or 0), (flow.resp_h.packed, flow.resp_p or 0)])
    hosts, ports = zip(*ends, strict=True)
    proto = socket.IPPROTO_TCP if flow.proto == "tcp" else socket.IPPROTO_UDP
    vlan = ANY_VLAN if flow.vlan is None else flow.vlan
    return ENTRY.pack(*hosts, *ports, vlan, proto, flow.orig_h.version).hex()


class Change(Outbound):
    """Add, renew or delete entries. The report has the counts of each."""

    type: Literal["change"] = "change"
    deadlines: dict[Entry, float | None]
    """Each entry's deadline, in seconds of the agent's clock. Null deletes the entry."""


class Read(Outbound):
    """Report each entry that has changed since it was last reported on this stream."""

    type: Literal["read"] = "read"


class Hello(Inbound):
    """The agent's first message."""

    op: Literal["hello"] = "hello"
    interfaces: Annotated[
        dict[Annotated[str, Field(max_length=128)], Literal["native", "generic"]],
        Field(min_length=1, max_length=MAX_INTERFACES),
    ]
    """The interfaces that have the filter, each with its XDP mode."""


class Totals(Inbound):
    """What a filter has done since it was first attached."""

    clock: Annotated[float, Field(ge=0, lt=1e10)]
    """The agent's monotonic clock at the reading, in seconds."""
    passed: Octets
    """The bytes that it has passed to Zeek."""
    dropped: Octets
    """The bytes that it has kept from Zeek."""


class Report(Inbound):
    """The answer to an order, or a part of it."""

    op: Literal["report"] = "report"
    counts: dict[Entry, Counts] = Field(default_factory=dict)
    """The bytes that entries have dropped, from their first address and from their second."""
    gone: list[Entry] = Field(default_factory=list)
    """The entries that the filter no longer has."""
    refused: dict[Entry, Annotated[int, Field(ge=0, lt=4096)]] = Field(default_factory=dict)
    """The entries that the kernel would not take, each with its error number."""
    totals: Totals | None = None
    """The filter's totals, in the last report of a reading."""
    more: bool = False
    """Whether another report follows for the same order."""


Op = Hello | Report
Event = Change | Read
OP: TypeAdapter[Op] = TypeAdapter(Annotated[Op, Field(discriminator="op")])
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="type")])
