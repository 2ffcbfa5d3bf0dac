"""Converts SciPass's domains: their ports, sensor groups and balancer settings."""

from collections import Counter
from collections.abc import Sequence
from ipaddress import ip_network
from typing import Any, NamedTuple

from spillway.api.values import MAX_SECONDS, parse_network
from spillway.model.topology import MAX_PREFIXES
from spillway.scipass.document import Ids, Node, bandwidth, one_of, share, whole_number

# A table of the TOML that is to be written.
Keys = dict[str, Any]

_COUNT = whole_number(1, 2**31)


class Converted(NamedTuple):
    name: str
    node: Node
    # The domain's tables under `domains` and under `scipass.domains`.
    keys: Keys
    old: Keys
    max_flow_count: int | None


class Domains:
    """Converts the domains of one file. Domain and sensor ids are unique across its switches."""

    def __init__(self, nodes: Sequence[Node], notes: list[str]) -> None:
        self._notes = notes
        self._domain_ids = Ids("domain", (node.peek("name") for node in nodes))
        groups = (group for node in nodes for group in node.all("sensor_group"))
        sensors = (sensor for group in groups for sensor in group.all("sensor"))
        self._sensor_ids = Ids("sensor", (sensor.peek("sensor_id") for sensor in sensors))
        # Domains may share a sensor. The key is its old name, and which use of that name in a
        # domain this is.
        self._sensors: dict[tuple[str, int], str] = {}

    def convert(self, node: Node, switch: str, *, alone: bool) -> Converted:
        alias = node.get("name", str) or ""
        name, old = self._domain_ids.take(alias), Keys()
        if alias and name != alias:
            old["alias"] = alias
            self._renamed(node, name)
        if (status := node.get("admin_status", str.lower)) not in (None, "active"):
            self._notes.append(
                f'{node.where}: admin_status "{status:.80}" is left out. SciPass ran the domain '
                "regardless, and so does Spillway; delete it from the config to stop it"
            )
        if idle_timeout := node.get("idle_timeout", whole_number(0, MAX_SECONDS)):
            old["idle_timeout"] = idle_timeout
        elif idle_timeout == 0:
            self._notes.append(f"{node.where}: idle_timeout 0 is left out; a bypass has a default")
        keys = {
            "switch": switch,
            **_cabling(node, self._notes, alone=alone),
            "balancer": self._balancer(node),
            "sensor_groups": self._groups(node, old),
        }
        return Converted(name, node, keys, old, node.get("max_flow_count", _COUNT))

    def _balancer(self, domain: Node) -> Keys:
        budget = domain.get("max_prefixes", _COUNT)
        if budget is not None and budget > MAX_PREFIXES:
            budget = MAX_PREFIXES
            self._notes.append(f"{domain.where}: max_prefixes is lowered to the limit, {budget}")
        ignore_load = domain.get("ignore_sensor_load", one_of("true", "false"))
        return _given(
            max_prefixes=budget,
            longest_ipv4=domain.get("most_specific_prefix_len", whole_number(1, 32)),
            longest_ipv6=domain.get("ipv6most_specific_prefix_len", whole_number(1, 128)),
            min_load=domain.get("sensor_min_load_threshold", share),
            use_load=False if ignore_load == "true" else None,
        )

    def _groups(self, domain: Node, old: Keys) -> Keys:
        nodes, groups, seen = domain.all("sensor_group"), Keys(), Counter[str]()
        ids = Ids("group", (node.peek("group_id") for node in nodes))
        for node in nodes:
            alias, keys = node.need("group_id", str), self._group(node)
            if not node.all("sensor"):
                self._notes.append(f"{node.where}: left out; it has no sensor")
                continue
            if (name := ids.take(alias)) != alias:
                old.setdefault("group_aliases", {})[name] = alias
                self._renamed(node, name)
            sensors = dict(self._sensor(sensor, seen, old) for sensor in node.all("sensor"))
            groups[name] = keys | {"sensors": sensors}
        if not groups:
            raise domain.fault("it has no sensor; give a <sensor_group> with a <sensor>")
        if not any(group.get("enabled", True) for group in groups.values()):
            self._notes.append(f"{domain.where}: no sensor group is active, so none gets traffic")
        return groups

    def _group(self, node: Node) -> Keys:
        state = node.get("admin_state", one_of("active", "disabled", "spare")) or "active"
        if state == "spare":
            self._notes.append(
                f"{node.where}: a spare is disabled, and does not step in by itself; "
                "set enabled = true to use it"
            )
        return _given(
            description=node.get("description", str),
            capacity=node.get("bw", bandwidth),
            enabled=None if state == "active" else False,
        )

    def _sensor(self, node: Node, seen: Counter[str], old: Keys) -> tuple[str, int]:
        alias = node.need("sensor_id", str)
        seen[alias] += 1
        if (which := (alias, seen[alias])) not in self._sensors:
            self._sensors[which] = self._sensor_ids.take(alias)
        if (name := self._sensors[which]) != alias:
            old.setdefault("sensor_aliases", {})[name] = alias
            self._renamed(node, name)
        return name, node.need("of_port_id", _port_number)

    def _renamed(self, node: Node, name: str) -> None:
        self._notes.append(f"{node.where}: its id is {name}; the /scipass routes keep the old name")


def _given(**keys: object) -> Keys:
    return {key: value for key, value in keys.items() if value is not None}


_PORT_TYPES = ("lan", "wan", "fw_lan", "fw_wan")
_port_number = whole_number(1, 0xFFFFFF00)

# Sites wrote this where they had no IPv6 prefix to give.
_PLACEHOLDER = ip_network("::/128")


class _Port(NamedTuple):
    node: Node
    number: int
    prefixes: list[str]


def _cabling(domain: Node, notes: list[str], *, alone: bool) -> dict[str, object]:
    """Return the keys for a domain's mode and ports. `alone` says that it has its own switch."""
    mode = domain.need("mode", one_of("SciDMZ", "InlineIDS", "Balancer", "SimpleBalancer"))
    ports: dict[str, list[_Port]] = {kind: [] for kind in _PORT_TYPES}
    for node in domain.all("port"):
        kind, number = (
            node.need("type", one_of(*_PORT_TYPES)),
            node.need("of_port_id", _port_number),
        )
        ports[kind].append(_Port(node, number, _prefixes(node, notes)))
        if kind != "lan" and node.all("prefix"):
            notes.append(f"{node.where}: its prefixes are left out; only a lan port's are local")
    lans = ports.pop("lan")
    if not any(lan.prefixes for lan in lans):
        raise domain.fault('it has no local prefix; give a <port type="lan"> with a <prefix>')

    if mode in ("Balancer", "SimpleBalancer"):
        anywhere = mode == "SimpleBalancer"
        if anywhere and not alone:
            notes.append(f"{domain.where}: it shares its switch, so only its lan ports are taps")
        keys = _passive(lans, anywhere=anywhere and alone)
    else:
        keys = {"mode": "inline", "lan": [_lan(lan) for lan in lans]}
        keys["wan_port"] = _take_one(domain, ports, "wan")
        if mode == "SciDMZ" and (ports["fw_lan"] or ports["fw_wan"]):
            inside, outside = _take_one(domain, ports, "fw_lan"), _take_one(domain, ports, "fw_wan")
            keys |= {"mode": "science-dmz", "firewall": {"lan_port": inside, "wan_port": outside}}
        elif mode == "SciDMZ":
            notes.append(f"{domain.where}: it has no firewall ports, so its mode is inline")
    for kind, unused in ports.items():
        notes += (f"{port.node.where}: left out; {mode} uses no {kind} port" for port in unused)
    return keys


def _prefixes(port: Node, notes: list[str]) -> list[str]:
    prefixes = []
    for node in port.all("prefix"):
        # The prefix shows its own family.
        node.get("type", str)
        if (prefix := port.read("prefix", node.text, parse_network)) == _PLACEHOLDER:
            notes.append(f"{port.where}: {prefix} is left out; list the site's own IPv6 prefixes")
        else:
            prefixes.append(str(prefix))
    return prefixes


def _passive(taps: list[_Port], *, anywhere: bool) -> dict[str, object]:
    return {
        "mode": "passive",
        "tap_ports": "any" if anywhere else [tap.number for tap in taps],
        # Each tap lists all that it may see, so the same prefix comes many times.
        "local_prefixes": list(dict.fromkeys(prefix for tap in taps for prefix in tap.prefixes)),
    }


def _lan(port: _Port) -> dict[str, object]:
    if not port.prefixes:
        raise port.node.fault("it has no prefix; list those behind it, so that traffic finds them")
    return {"port": port.number, "prefixes": port.prefixes}


def _take_one(domain: Node, ports: dict[str, list[_Port]], kind: str) -> int:
    found = ports.pop(kind)
    if len(found) != 1:
        raise domain.fault(f"it has {len(found)} ports of type {kind}; give exactly one")
    return found[0].number
