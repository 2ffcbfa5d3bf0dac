"""From a SciPass domain's mode and ports to the keys that say how a domain is cabled."""

from ipaddress import ip_network
from typing import NamedTuple

from spillway.api.values import parse_network
from spillway.scipass.attributes import one_of, whole
from spillway.scipass.document import Node

PORT_TYPES = ("lan", "wan", "fw_lan", "fw_wan")
port_number = whole(1, 0xFFFFFF00)

# Sites wrote this where they had no IPv6 prefix to give.
_PLACEHOLDER = ip_network("::/128")


class _Port(NamedTuple):
    node: Node
    number: int
    prefixes: list[str]


def cabling(domain: Node, notes: list[str], *, alone: bool) -> dict[str, object]:
    """`alone` says that the domain has its switch to itself."""
    mode = domain.need("mode", one_of("SciDMZ", "InlineIDS", "Balancer", "SimpleBalancer"))
    ports: dict[str, list[_Port]] = {kind: [] for kind in PORT_TYPES}
    for node in domain.all("port"):
        kind, number = node.need("type", one_of(*PORT_TYPES)), node.need("of_port_id", port_number)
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
