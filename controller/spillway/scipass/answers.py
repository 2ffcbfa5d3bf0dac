"""Switches, entries, domains and sensors, in the shapes and under the names that SciPass gave."""

from collections.abc import Container, Iterable
from time import monotonic

from spillway.api.values import IPNetwork
from spillway.backends.openflow.connection import Connection
from spillway.backends.openflow.entries import PROTOCOLS, Entry, Group
from spillway.backends.openflow.switch import Switch
from spillway.config.scipass import SciPassDomain
from spillway.model.units import format_rate
from spillway.sensors.balancer import Balancer
from spillway.sensors.health import State

Json = dict[str, object]


def dpid_of(switch: Switch) -> str:
    return f"{switch.config.dpid:016x}"


def switch(switch: Switch, connection: Connection, hidden_ports: Container[int]) -> Json:
    ports = [
        {
            "port_no": port.number,
            "mac_addr": port.mac,
            "name": port.name,
            "config": port.config,
            "state": port.state,
            "curr": port.current,
            "advertised": port.advertised,
            "supported": port.supported,
            "peer": port.peer,
        }
        for port in sorted(filter(None, connection.ports.values()))
        if port.number not in hidden_ports
    ]
    address = str(connection.address)
    return {"dpid": dpid_of(switch), "address": address, "is_active": switch.ready, "ports": ports}


def entry(switch: Switch, entry: Entry) -> Json:
    match = entry.match
    transport = "udp" if match.proto == PROTOCOLS["udp"] else "tcp"
    header = {
        "phys_port": match.in_port,
        "multicast": match.multicast,
        "dl_type": match.eth_type,
        "nw_src": match.src and str(match.src),
        "nw_dst": match.dst and str(match.dst),
        "nw_proto": match.proto,
        # SciPass repeated whichever spelling it was sent, so a script may look for either.
        "tp_src": match.src_port,
        "tp_dst": match.dst_port,
        f"{transport}_src": match.src_port,
        f"{transport}_dst": match.dst_port,
        "icmpv6_type": match.icmpv6_type,
        "tcp_flags": match.tcp_flags and str(match.tcp_flags),
    }
    ports = (switch.table.groups[to.id] if isinstance(to, Group) else to for to in entry.outputs)
    return {
        "dpid": dpid_of(switch),
        "header": {field: value for field, value in header.items() if value is not None},
        "actions": [{"type": "output", "port": str(port)} for port in ports],
        "priority": entry.priority,
    }


def domain(balancer: Balancer) -> Json:
    domain, settings = balancer.domain, balancer.domain.balancer
    lans = [_port(lan.port, lan.prefixes) for lan in domain.lan]
    taps = domain.tap_ports or ([] if domain.forwards else ["any"])
    firewall = domain.firewall
    return {
        "config": {
            "max_prefixes": domain.budget,
            "prefixCount": len(balancer.sight.coverage.assignment.pieces),
            # SciPass's own spelling.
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
    pieces = balancer.sight.coverage.assignment.pieces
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
        balancer.switch.ready and balancer.health.sensor_state(name, monotonic()) is State.UP
    )


def _load(balancer: Balancer, sensor: str) -> float:
    report = balancer.health.load_of(sensor, monotonic())
    return report.load if report else 0
