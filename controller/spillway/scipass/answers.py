"""Describes domains and sensors in the shapes, and under the names, that SciPass used."""

from collections.abc import Iterable
from time import monotonic

from spillway.api.values import IPNetwork
from spillway.config.schema import SciPassDomain
from spillway.model.links import Side
from spillway.model.units import format_rate
from spillway.sensors.balancer import Balancer
from spillway.sensors.health import State

Json = dict[str, object]


def domain(balancer: Balancer) -> Json:
    domain, settings = balancer.domain, balancer.domain.balancer
    # SciPass knew one switch in a domain.
    links = domain.on(domain.switches[0]).cabling
    lans = {side: prefixes for link in links for side, prefixes in link.lans.items()}
    taps = domain.tap_ports or ([] if domain.forwards else ["any"])
    return {
        "config": {
            "max_prefixes": domain.budget,
            "prefixCount": len(balancer.coverage.coverage.assignment.pieces),
            # The misspelling is SciPass's own.
            "ignoreSnesorLoad": int(not settings.use_load),
            "mostSpecificPrefixLen": settings.longest_ipv4,
            "leastSpecificPrefixLen": min(prefix.prefixlen for prefix in domain.prefixes),
            "sensorLoadMinThreshold": settings.min_load,
            "sensorLoadDeltaThreshold": settings.tolerance,
        },
        "ports": {
            "lan": [
                *(port for side, prefixes in lans.items() for port in _ports([side], prefixes)),
                *(_port(tap, domain.local_prefixes) for tap in taps),
            ],
            "wan": _ports(link.wan for link in links),
            "fw_lan": _ports(link.inside for link in links),
            "fw_wan": _ports(link.outside for link in links),
        },
    }


def _ports(sides: Iterable[Side | None], prefixes: Iterable[IPNetwork] = ()) -> list[Json]:
    return [
        _port(port, prefixes) | {"vlan_tag": side.vlan or None}
        for side in dict.fromkeys(filter(None, sides))
        for port in side.ports
    ]


def _port(number: int | str, prefixes: Iterable[IPNetwork]) -> Json:
    return {
        "port_id": str(number),
        "name": str(number),
        "description": "",
        "vlan_tag": None,
        "prefixes": [
            {"type": f"v{prefix.version}", "prefix": str(prefix), "prefix_str": str(prefix)}
            for prefix in prefixes
        ],
    }


def group(balancer: Balancer, old: SciPassDomain, name: str) -> Json:
    config, state = balancer.domain.sensor_groups[name], balancer.health.state(name, monotonic())
    pieces = balancer.coverage.coverage.assignment.pieces
    return {
        "group_id": old.group_name(name),
        "bw": format_rate(config.capacity),
        "admin_state": "disabled" if state in (State.DISABLED, State.DRAINED) else "active",
        "description": config.description,
        "status": int(state is State.UP),
        "load": max(_load(balancer, each) for each in config.sensors),
        "prefixes": [str(piece.prefix) for piece in pieces if piece.group == name],
        "sensors": {old.sensor_name(each): sensor(balancer, old, each) for each in config.sensors},
    }


def sensor(balancer: Balancer, old: SciPassDomain, name: str) -> Json:
    domain = balancer.domain
    return {
        "sensor_id": old.sensor_name(name),
        "port_id": str(domain.sensor_groups[domain.group_of_sensor[name]].sensors[name]),
        "status": sensor_status(balancer, name),
        "load": _load(balancer, name),
    }


def sensor_status(balancer: Balancer, name: str) -> int:
    # Until the switch has connected, its ports are taken to be up.
    return int(
        balancer.steering.ready and balancer.health.sensor_state(name, monotonic()) is State.UP
    )


def _load(balancer: Balancer, sensor: str) -> float:
    report = balancer.health.load_of(sensor, monotonic())
    return report.load if report else 0
