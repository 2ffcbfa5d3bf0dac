"""Switches and the domains on them: how the network is cabled."""

import ipaddress
from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import Field, PlainValidator, StrictBool, StrictInt, model_validator

from spillway.api.values import Address, Id, IPAddress, IPNetwork
from spillway.config.base import BadKey, Listed, Networks, Section
from spillway.config.units import parse_dpid

# Higher numbers are OpenFlow's reserved ports, such as "flood" and "controller".
SwitchPort = Annotated[StrictInt, Field(ge=1, le=0xFFFFFF00)]


class SwitchConfig(Section):
    dpid: Annotated[int, PlainValidator(parse_dpid)]
    address: Address | None = None
    tcp_flags: StrictBool = False
    max_entries: Annotated[StrictInt, Field(ge=1, le=500_000)] = 2000
    block_reserve: Annotated[float, Field(ge=0, lt=1, strict=True)] = 0.1

    @property
    def reserved_entries(self) -> int:
        return round(self.max_entries * self.block_reserve)


class Lan(Section):
    port: SwitchPort
    prefixes: Annotated[Networks, Field(min_length=1, max_length=1024)]


class Firewall(Section):
    lan_port: SwitchPort
    wan_port: SwitchPort


class SensorGroup(Section):
    sensors: Annotated[dict[Id, SwitchPort], Field(min_length=1, max_length=16)]


class Domain(Section):
    switch: Id
    mode: Literal["science-dmz"] = "science-dmz"
    lan: Annotated[tuple[Lan, ...], Listed, Field(min_length=1, max_length=64)]
    wan_port: SwitchPort
    firewall: Firewall
    sensor_groups: Annotated[dict[Id, SensorGroup], Field(min_length=1, max_length=256)]
    default_group: Id | None = None
    early_bypass: StrictBool = False
    never_bypass: Networks = ()
    never_block: Networks = ()

    @property
    def lan_ports(self) -> tuple[int, ...]:
        return tuple(lan.port for lan in self.lan)

    @property
    def prefixes(self) -> list[IPNetwork]:
        """The local prefixes: IPv4, then IPv6, each in address order."""
        prefixes = (prefix for lan in self.lan for prefix in lan.prefixes)
        return sorted(prefixes, key=ipaddress.get_mixed_type_key)

    def lan_port_of(self, address: IPAddress) -> int | None:
        """The LAN port behind which an address lives, or None if it is not local."""
        return next((lan.port for lan in self.lan if any(address in p for p in lan.prefixes)), None)

    def sensor_ports(self, group: str | None = None) -> tuple[int, ...]:
        name = group or self.default_group or min(self.sensor_groups)
        return tuple(self.sensor_groups[name].sensors.values())

    def ports(self) -> Iterator[tuple[str, int]]:
        """Every switch port of the domain, with the key that names it."""
        for index, lan in enumerate(self.lan):
            yield f"lan[{index}].port", lan.port
        yield "wan_port", self.wan_port
        yield "firewall.lan_port", self.firewall.lan_port
        yield "firewall.wan_port", self.firewall.wan_port
        for name, group in self.sensor_groups.items():
            for sensor, port in group.sensors.items():
                yield f"sensor_groups.{name}.sensors.{sensor}", port

    @model_validator(mode="after")
    def _check(self) -> Self:
        for prefix in self.prefixes:
            if prefix.prefixlen == 0 or prefix.is_multicast or prefix.is_link_local:
                raise BadKey(
                    "lan", f"{prefix} cannot be local; list the site's own unicast prefixes"
                )
        for first, second in pairwise(self.prefixes):
            if second.network_address in first:
                raise BadKey("lan", f"{first} overlaps {second}; list each address once")
        if self.default_group is not None and self.default_group not in self.sensor_groups:
            known = ", ".join(self.sensor_groups)
            raise BadKey("default_group", f"no such sensor group; use one of {known}")
        return self
