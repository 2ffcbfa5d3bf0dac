"""The config of a cluster of firewalls that share a domain's default path."""

import heapq
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, StrictInt, model_validator

from spillway.api.firewall import MAX_MEMBERS, Hold, Level
from spillway.api.settings import BadKey, Duration, Section
from spillway.api.values import Address, Id, IPNetwork
from spillway.model.units import Rate, SwitchPort


class Member(Section):
    lan_port: SwitchPort
    """The switch port to the firewall's inside."""
    wan_port: SwitchPort
    """The switch port to the firewall's outside."""
    address: Address
    """The member's IPv4 address on the link that carries the members' state."""


class Cluster(Section):
    members: Annotated[dict[Id, Member], Field(min_length=1, max_length=MAX_MEMBERS)]
    """The firewalls, each under the name of its agent's client."""
    active: Annotated[StrictInt, Field(ge=1)] | None = None
    """How many members carry traffic. The default is all but the standbys."""
    standby: Annotated[StrictInt, Field(ge=0)] | None = None
    """How many members should be ready to take over. The default is one, if one is left."""
    slots: Annotated[StrictInt, Field(ge=1, le=256)] = 32
    """Into how many parts each address family is cut. Each part can cost an entry for each LAN
    and WAN port."""
    when_all_fail: Literal["closed", "open"] = "closed"
    """With no member left, `"closed"` drops traffic that has no bypass, and `"open"` passes it
    unfiltered."""
    heartbeat: Annotated[Duration, Field(ge=0.02)] = 0.25
    """How often the agents report."""
    silence: Duration = 1.0
    """A member counts as silent after this long. It is at least three times `heartbeat`."""
    hold_down: Duration = 5.0
    """How long a member that has failed waits before it is used, if there is another."""
    level: Level = "established"
    """Which connections are replicated: none, the established ones, or handshakes too."""
    hold: Hold = "none"
    """Whether the last packet of a TCP handshake waits until a peer has received the connection,
    or has written it to its table."""
    hold_limit: Annotated[Duration, Field(le=1)] = 0.05
    """The longest that such a packet waits."""
    ruleset: Path | None = None
    """A file of nftables rules for the members, of up to 512 KiB."""
    capacity: Rate = 10e9
    """The bits a second that one member can pass."""
    sustain: Duration = 300.0
    """How long a load must last before status asks for more members, or fewer."""

    @property
    def actives(self) -> int:
        standby = min(1, len(self.members) - 1) if self.standby is None else self.standby
        return self.active or len(self.members) - standby

    @property
    def standbys(self) -> int:
        return min(1, len(self.members) - self.actives) if self.standby is None else self.standby

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not 0 < self.actives <= len(self.members) - max(0, self.standbys):
            raise BadKey(
                "active" if self.active else "standby",
                f"there are {len(self.members)} members; active and standby may add up to that, "
                "and one must be active",
            )
        if self.silence < 3 * self.heartbeat:
            raise BadKey("silence", "must be at least three times heartbeat")
        if self.hold != "none" and self.level == "none":
            raise BadKey("hold", 'at level "none" there is no state to wait for')
        owners: dict[object, str] = {}
        for name, member in self.members.items():
            key, address = f"members.{name}.address", member.address
            if address.version != 4 or address.is_multicast or address.is_unspecified:
                raise BadKey(key, "expected the member's IPv4 address on the link between members")
            if (owner := owners.setdefault(address, name)) != name:
                raise BadKey(key, f"member {owner} has it too; each needs its own")
        return self


def cut_into_slots(prefixes: Sequence[IPNetwork], count: int) -> list[IPNetwork]:
    """Halve the largest prefixes until each family has `count`. Return them in address order."""
    slots: list[IPNetwork] = []
    for version in (4, 6):
        heap = sorted(
            (p.prefixlen, int(p.network_address), p) for p in prefixes if p.version == version
        )
        while 0 < len(heap) < count and heap[0][2].num_addresses > 1:
            for half in heapq.heappop(heap)[2].subnets():
                heapq.heappush(heap, (half.prefixlen, int(half.network_address), half))
        slots += [prefix for _, _, prefix in sorted(heap, key=lambda each: each[1])]
    return slots
