"""A link: one way from the campus to the outside, with its ports, its VLANs and its firewall."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Annotated, NamedTuple, Self

from pydantic import Field, PlainValidator, StrictBool, StrictInt, TypeAdapter, model_validator

from spillway.api.settings import BadKey, Listed, Section
from spillway.api.values import Id, IPAddress, IPNetwork, Network
from spillway.model.units import Networks, SwitchPort
from spillway.util.prefix_map import PrefixMap

UNTAGGED = 0
# The name of the link of a domain that has no `links`.
ONLY_LINK = "default"

_PORT = TypeAdapter(SwitchPort)
# A member's number becomes part of the id of an OpenFlow group.
_MEMBERS = TypeAdapter(
    Annotated[
        list[Annotated[StrictInt, Field(ge=1, le=0xFFFF)]], Field(min_length=1, max_length=16)
    ]
)


def _parse_ports(value: object) -> int | tuple[int, ...]:
    if not isinstance(value, list | tuple):
        return _PORT.validate_python(value)
    ports = sorted(_MEMBERS.validate_python(value))
    if len(set(ports)) < len(ports):
        raise ValueError("a port is listed twice; list each member of the aggregate once")
    return tuple(ports) if len(ports) > 1 else ports[0]


def _parse_mac(value: object) -> str:
    digits = re.sub("[:.-]", "", value) if isinstance(value, str) else ""
    if (
        not re.fullmatch("[0-9a-fA-F]{12}", digits)
        or int(digits[:2], 16) & 1
        or not int(digits, 16)
    ):
        raise ValueError('expected a unicast MAC address, such as "02:00:5e:10:00:01"')
    return bytes.fromhex(digits).hex(":")


# One port, or the members of a link aggregate.
Ports = Annotated[int | tuple[int, ...], PlainValidator(_parse_ports)]
Mac = Annotated[str, PlainValidator(_parse_mac)]
VlanId = Annotated[StrictInt, Field(ge=UNTAGGED, le=4094)]


class Direction(Enum):
    OUT = "out"
    IN = "in"


class Lan(Section):
    port: Ports
    """The switch port, or a list of up to 16 for a link aggregate. Each LAN must be a separate
    layer 2 segment."""
    vlan: VlanId | None = None
    """The LAN's VLAN on that port, or 0 for untagged frames. The tagged LANs of one link must
    have the same VLAN, since the switch joins them."""
    prefixes: Annotated[Networks, Field(min_length=1, max_length=1024)]
    """The local prefixes behind the port. They may not overlap."""


Lans = Annotated[tuple[Lan, ...], Listed, Field(min_length=1, max_length=64)]


class Firewall(Section):
    lan_port: Ports
    """The switch port to the firewall's inside, or a list for a link aggregate."""
    wan_port: Ports
    """The switch port to the firewall's outside, or a list. On a trunk it may be `lan_port`."""
    lan_vlan: VlanId | None = None
    """The VLAN of the firewall's inside. The default is the LAN's."""
    wan_vlan: VlanId | None = None
    """The VLAN of the firewall's outside. The default is the WAN's."""
    routed: StrictBool = False
    """Whether the firewall routes. By default it is taken to bridge."""
    lan_mac: Mac | None = None
    """The MAC address of a routing firewall's inside. Only `next_hops` needs it."""
    wan_mac: Mac | None = None
    """The MAC address of a routing firewall's outside. Only `next_hops` needs it."""
    next_hops: Annotated[dict[Network, Mac], Field(max_length=1024, default_factory=dict)]
    """The MAC address to which the firewall sends each prefix, as `{ "0.0.0.0/0" = "02:…" }`.
    These serve only where its traffic has not shown a next hop."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        keys = "lan_mac", "wan_mac", "next_hops"
        given = [key for key in keys if getattr(self, key)]
        if given and not self.routed:
            raise BadKey(given[0], "only a routing firewall has this; add routed = true")
        for key in keys if given else ():
            if key not in given:
                raise BadKey(key, "missing; lan_mac, wan_mac and next_hops go together")
        return self


class LinkConfig(Section):
    switch: Id | None = None
    """The name of the link's switch. The default is the domain's."""
    lan: Lans
    """The ports towards the campus, as for a domain. All links list the same prefixes."""
    wan_port: Ports
    """The port to the outside, or a list for a link aggregate."""
    wan_vlan: VlanId | None = None
    """The VLAN on that port, or 0 for untagged frames."""
    firewall: Firewall | None = None
    """The link's way through the firewall, as for a domain. Required in a Science DMZ."""


class Side(NamedTuple):
    """Where a LAN, the WAN or one side of a firewall meets the switch."""

    # Several ports are the members of a link aggregate.
    ports: tuple[int, ...]
    # With None, the side takes frames with any tag or none, and leaves the tag as it is.
    vlan: int | None = None

    def has(self, port: int | None, vlan: int | None) -> bool:
        return port in self.ports and self.vlan in (None, vlan)


@dataclass(frozen=True)
class Link:
    """A link as it is cabled, with the defaults of its config filled in."""

    name: str
    switch: str
    lans: Mapping[Side, Sequence[IPNetwork]]
    wan: Side
    # These are None if the domain is inline or has a cluster.
    inside: Side | None = None
    outside: Side | None = None
    # This is the firewall's config if it routes.
    router: Firewall | None = None

    @property
    def is_transparent(self) -> bool:
        """Whether frames of every VLAN pass, with their tags unchanged."""
        return self.wan.vlan is None

    @cached_property
    def _lan_map(self) -> PrefixMap[Side]:
        return PrefixMap({prefix: side for side, each in self.lans.items() for prefix in each})

    def lan_of(self, address: IPAddress) -> Side | None:
        return self._lan_map.get(address)

    def carries(self, vlan: int | None, host: IPAddress | None = None) -> bool:
        """Return whether a match on this VLAN covers the link, for any local host or for one."""
        return vlan is None or self.is_transparent or vlan in self.vlans(host)

    def vlans(self, host: IPAddress | None) -> set[int | None]:
        """Return the VLANs of the WAN, and of every LAN or of one local host's."""
        own = None if host is None else self.lan_of(host)
        return {side.vlan for side in (self.wan, *([own] if own else self.lans))}

    def sides(self) -> Iterator[tuple[str, Side]]:
        """Yield each side, with the key below the link's config that names its port."""
        for index, side in enumerate(self.lans):
            yield f"lan[{index}].port", side
        yield "wan_port", self.wan
        if self.inside and self.outside:
            yield "firewall.lan_port", self.inside
            yield "firewall.wan_port", self.outside


def cable(name: str, config: LinkConfig, switch: str) -> Link:
    """Fill in a link's defaults, or raise `BadKey`. `switch` is its domain's."""
    firewall, lan_vlans = config.firewall, {lan.vlan for lan in config.lan}
    named = lan_vlans | {config.wan_vlan}
    if firewall:
        named |= {firewall.lan_vlan, firewall.wan_vlan}
    router = firewall if firewall and firewall.routed else None
    unnamed = None if named == {None} and not router else UNTAGGED

    def side(ports: int | tuple[int, ...], *vlans: int | None) -> Side:
        vlan = next((vlan for vlan in vlans if vlan is not None), unnamed)
        return Side(ports if isinstance(ports, tuple) else (ports,), vlan)

    lans: dict[Side, Sequence[IPNetwork]] = {}
    for index, lan in enumerate(config.lan):
        if (each := side(lan.port, lan.vlan)) in lans:
            raise BadKey(f"lan[{index}].port", "another LAN has it; list all its prefixes there")
        lans[each] = lan.prefixes
    if len(tags := sorted({each.vlan for each in lans if each.vlan})) > 1:
        raise BadKey(
            "lan",
            f"traffic between a link's LANs skips the firewall, so VLANs {tags[0]} and {tags[1]} "
            "would be joined; keep one here, and carry the other in an inline domain",
        )
    inside = outside = None
    if firewall:
        if firewall.lan_vlan is None and len({each.vlan for each in lans}) > 1:
            raise BadKey(
                "firewall.lan_vlan", "missing; it has no default, as the LANs' VLANs differ"
            )
        inside = side(firewall.lan_port, firewall.lan_vlan, *lan_vlans)
        outside = side(firewall.wan_port, firewall.wan_vlan, config.wan_vlan)
    wan = side(config.wan_port, config.wan_vlan)
    return Link(name, config.switch or switch, lans, wan, inside, outside, router)


def frames_of(vlan: int | None) -> str:
    return f"frames of VLAN {vlan}" if vlan else "untagged frames"


def why_not_both(one: Side, other: Side) -> str | None:
    """Return why two sides that have a port in common cannot both be used, if they cannot."""
    if one.vlan is None or other.vlan is None:
        return "a port has one use, unless each use names its own VLAN"
    if one.vlan == other.vlan:
        return f"both would take its {frames_of(one.vlan)}, and each use needs its own VLAN"
    return None if one.ports == other.ports else "list the same members of an aggregate each time"
