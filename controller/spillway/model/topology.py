"""Sensor groups, and how traffic is balanced over them."""

import ipaddress
from collections.abc import Iterator
from functools import cached_property
from ipaddress import ip_network
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, StrictBool, StrictInt, model_validator

from spillway.api.settings import BadKey, Duration, Listed, Section
from spillway.api.values import Address, Id, IPAddress, IPNetwork, Text, parse_dpid
from spillway.config.listening import Digests
from spillway.model.cluster import Cluster, Firewall, cut_into_slots
from spillway.model.standing import StandingBypass, check_apart
from spillway.model.units import Networks, Rate, SwitchPort
from spillway.util.prefix_map import PrefixMap

MAX_PREFIXES = 16_384


class SensorGroup(Section):
    sensors: Annotated[dict[Id, SwitchPort], Field(min_length=1, max_length=16)]
    capacity: Rate = 10e9
    enabled: StrictBool = True
    description: Text = ""


class BalancerConfig(Section):
    adaptive: StrictBool = True
    interval: Duration = 10.0
    max_prefixes: Annotated[StrictInt, Field(ge=1, le=MAX_PREFIXES)] | None = None
    longest_ipv4: Annotated[StrictInt, Field(ge=1, le=32)] = 32
    longest_ipv6: Annotated[StrictInt, Field(ge=1, le=128)] = 128
    tolerance: Annotated[float, Field(ge=0.03, le=10, strict=True)] = 0.15
    min_load: Annotated[float, Field(ge=0, le=1, strict=True)] = 0.02
    use_load: StrictBool = True
    silence: Duration = 30.0
    hold_down: Duration = 10.0

    def bits_to_split(self, prefix: IPNetwork) -> int:
        """How many times over a prefix may still be halved."""
        longest = self.longest_ipv4 if prefix.version == 4 else self.longest_ipv6
        return max(0, longest - prefix.prefixlen)


Mode = Literal["science-dmz", "inline", "passive"]

# The keys that say how each mode is cabled. A mode needs its own, and takes no others.
_CABLING: dict[Mode, tuple[str, ...]] = {
    "science-dmz": ("lan", "wan_port", "firewall"),
    "inline": ("lan", "wan_port"),
    "passive": ("tap_ports", "local_prefixes"),
}


def _read_taps(value: object) -> object:
    if value == "any":
        return ()
    if not isinstance(value, list | tuple) or not value:
        raise ValueError('expected a list of ports in square brackets, or "any"')
    return value


class SwitchConfig(Section):
    dpid: Annotated[int, PlainValidator(parse_dpid)]
    address: Address | None = None
    certificate_sha256: Digests | None = None
    # With None, each is used if the switch has it.
    tcp_flags: StrictBool | None = None
    groups: StrictBool | None = None
    port_masks: StrictBool | None = None
    # Whether to install exact TCP bypasses although their SYNs cannot be kept out.
    allow_syn: StrictBool = False
    table: Annotated[StrictInt, Field(ge=0, le=254)] = 0
    max_entries: Annotated[StrictInt, Field(ge=1, le=500_000)] = 2000
    block_reserve: Annotated[float, Field(ge=0, lt=1, strict=True)] = 0.1

    @property
    def reserved_entries(self) -> int:
        return round(self.max_entries * self.block_reserve)


class Lan(Section):
    port: SwitchPort
    prefixes: Annotated[Networks, Field(min_length=1, max_length=1024)]


class DomainConfig(Section):
    switch: Id
    mode: Mode = "science-dmz"
    lan: Annotated[tuple[Lan, ...], Listed, Field(min_length=1, max_length=64)] = ()
    wan_port: SwitchPort | None = None
    firewall: Firewall | None = None
    cluster: Cluster | None = None
    # In a passive domain, none stands for any.
    tap_ports: Annotated[
        tuple[SwitchPort, ...], BeforeValidator(_read_taps), Field(max_length=64)
    ] = ()
    local_prefixes: Annotated[Networks, Field(min_length=1, max_length=256)] = ()
    sensor_groups: Annotated[dict[Id, SensorGroup], Field(max_length=256, default_factory=dict)]
    default_group: Id | None = None
    balancer: BalancerConfig = BalancerConfig()
    early_bypass: StrictBool = False
    observe_only: StrictBool = False
    # Whether the firewall takes back a connection after a bypass. None leaves that to its agent.
    survives_return: StrictBool | None = None
    return_wait: Annotated[Duration, Field(le=5)] = 0.1
    never_bypass: Networks = ()
    never_block: Networks = ()
    standing_bypasses: Annotated[
        dict[Id, StandingBypass], Field(max_length=64, default_factory=dict)
    ]

    @property
    def forwards(self) -> bool:
        """False if the switch sees only copies of the traffic."""
        return self.wan_port is not None

    @property
    def takes_any_port(self) -> bool:
        return not self.forwards and not self.tap_ports

    @property
    def firewalls(self) -> list[Firewall]:
        if self.cluster is not None:
            return list(self.cluster.members.values())
        return [] if self.firewall is None else [self.firewall]

    @cached_property
    def slots(self) -> list[IPNetwork]:
        """The units in which a cluster's members share the local addresses."""
        return cut_into_slots(self.prefixes, self.cluster.slots) if self.cluster else []

    @cached_property
    def lan_ports(self) -> tuple[int, ...]:
        return tuple(lan.port for lan in self.lan)

    @cached_property
    def prefixes(self) -> list[IPNetwork]:
        """The local prefixes: IPv4, then IPv6, each in address order."""
        prefixes = (*self.local_prefixes, *(prefix for lan in self.lan for prefix in lan.prefixes))
        return sorted(prefixes, key=ipaddress.get_mixed_type_key)

    @cached_property
    def enabled_groups(self) -> list[str]:
        return sorted(name for name, group in self.sensor_groups.items() if group.enabled)

    @property
    def budget(self) -> int:
        """The most prefixes that the assignment may have in the table, even in mid-change."""
        roomy = len(self.prefixes) + 16 * len(self.sensor_groups)
        return self.balancer.max_prefixes or min(max(128, roomy), MAX_PREFIXES)

    @cached_property
    def group_of_sensor(self) -> dict[str, str]:
        return {s: name for name, group in self.sensor_groups.items() for s in group.sensors}

    @cached_property
    def _local(self) -> PrefixMap[bool]:
        return PrefixMap(dict.fromkeys(self.prefixes, True))

    @cached_property
    def _lan_port(self) -> PrefixMap[int]:
        return PrefixMap({prefix: lan.port for lan in self.lan for prefix in lan.prefixes})

    def is_local(self, address: IPAddress) -> bool:
        return self._local.get(address) is not None

    def lan_port_of(self, address: IPAddress) -> int | None:
        """The LAN port behind which an address lives, if any."""
        return self._lan_port.get(address)

    def sensor_ports(self, group: str | None) -> tuple[int, ...]:
        return tuple(self.sensor_groups[group].sensors.values()) if group else ()

    def ports(self) -> Iterator[tuple[str, int]]:
        """Every switch port of the domain, with the key that names it."""
        for index, lan in enumerate(self.lan):
            yield f"lan[{index}].port", lan.port
        for index, port in enumerate(self.tap_ports):
            yield f"tap_ports[{index}]", port
        if self.wan_port is not None:
            yield "wan_port", self.wan_port
        if self.firewall is not None:
            yield "firewall.lan_port", self.firewall.lan_port
            yield "firewall.wan_port", self.firewall.wan_port
        for name, member in self.cluster.members.items() if self.cluster else ():
            yield f"cluster.members.{name}.lan_port", member.lan_port
            yield f"cluster.members.{name}.wan_port", member.wan_port
        for name, group in self.sensor_groups.items():
            for sensor, port in group.sensors.items():
                yield f"sensor_groups.{name}.sensors.{sensor}", port

    @model_validator(mode="after")
    def _check_cabling(self) -> Self:
        needed, given = _CABLING[self.mode], self.model_fields_set
        if self.cluster is not None:
            if "firewall" not in needed or "firewall" in given:
                raise BadKey("cluster", 'takes the place of firewall, in mode "science-dmz"')
            if len(self.slots) < self.cluster.actives:
                raise BadKey(
                    "cluster.slots", f"{len(self.slots)} are too few to give each active member one"
                )
            given = given | {"firewall"}
        for key in dict.fromkeys(key for keys in _CABLING.values() for key in keys):
            if key in needed and key not in given:
                raise BadKey(key, f'missing; mode "{self.mode}" needs {", ".join(needed)}')
            if key not in needed and key in given:
                raise BadKey(key, f'mode "{self.mode}" has none; it takes {", ".join(needed)}')
        return self

    @model_validator(mode="after")
    def _check_prefixes(self) -> Self:
        key = "lan" if self.forwards else "local_prefixes"
        for prefix in self.prefixes:
            if prefix.prefixlen == 0 or prefix.is_multicast or prefix.is_link_local:
                raise BadKey(key, f"{prefix} cannot be local; list the site's own unicast prefixes")
        for first, second in pairwise(self.prefixes):
            if second.network_address in first:
                raise BadKey(key, f"{first} overlaps {second}; list each address once")
        if self.budget < (least := max(len(self.prefixes), len(self.enabled_groups)) + 1):
            raise BadKey(
                "balancer.max_prefixes",
                f"{self.budget} is too few; it takes at least {least}: one for each local prefix "
                "and for each sensor group, and a spare for changes",
            )
        return self

    @model_validator(mode="after")
    def _check_standing(self) -> Self:
        for name, bypass in self.standing_bypasses.items():
            key, host = f"standing_bypasses.{name}", bypass.host
            if not self.is_local(host):
                raise BadKey(f"{key}.host", f"{host} is in none of the domain's local prefixes")
            if any(host in prefix for prefix in self.never_bypass):
                raise BadKey(f"{key}.host", f"{host} is listed in never_bypass")
            if bypass.allow_syn and bypass.proto != "tcp":
                raise BadKey(f"{key}.allow_syn", "only TCP has a SYN; leave this key out")
        check_apart(self.standing_bypasses)
        return self

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        if not self.sensor_groups and not self.forwards:
            raise BadKey("sensor_groups", "missing; a passive domain does nothing but feed them")
        if self.default_group is not None and self.default_group not in self.sensor_groups:
            known = ", ".join(self.sensor_groups) or "sensor_groups, which is empty"
            raise BadKey("default_group", f"no such sensor group; use one of {known}")
        groups: dict[str, str] = {}
        for name, group in self.sensor_groups.items():
            for sensor in group.sensors:
                if (owner := groups.setdefault(sensor, name)) != name:
                    raise BadKey(
                        f"sensor_groups.{name}.sensors.{sensor}",
                        f"group {owner} has a sensor of this name; each reports under its own",
                    )
        return self


NOT_ROUTED = [
    ip_network(net)
    for net in ("0.0.0.0/32", "169.254.0.0/16", "224.0.0.0/3", "::/128", "fe80::/10", "ff00::/8")
]
