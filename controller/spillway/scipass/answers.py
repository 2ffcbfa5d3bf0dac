"""Describes domains and sensors in the shapes, and under the names, that SciPass used."""

from collections.abc import Iterable
from time import monotonic

from spillway.api.values import IPNetwork
from spillway.config.schema import SciPassDomain
from spillway.model.units import format_rate
from spillway.sensors.balancer import Balancer
from spillway.sensors.health import State

Json = dict[str, object]


def domain(balancer: Balancer) -> Json:
    domain, settings = balancer.domain, balancer.domain.balancer
    lans = [_port(lan.port, lan.prefixes) for lan in domain.lan]
    taps = domain.tap_ports or ([] if domain.forwards else ["any"])
    firewall = domain.firewall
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
            "lan": lans + [_port(tap, domain.local_prefixes) for tap in taps],
            "wan": [_port(domain.wan_port)] if domain.wan_port else [],
            "fw_lan": [_port(firewall.lan_port)] if firewall else [],
            "fw_wan": [_port(firewall.wan_port)] if firewall else [],
        },
    }


def _port(number: int | str, prefixes: Iterable[IPNetwork] = ()) -> Json:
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
