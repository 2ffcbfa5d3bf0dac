"""From a SciPass.xml to a checked config, and a list of what could not be carried over."""

import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import tomli_w
from pydantic import ValidationError

from spillway.api.client import token_digest
from spillway.api.settings import BadKey, ConfigError, describe_all
from spillway.api.values import IPNetwork, parse_dpid, printable
from spillway.config.schema import Config
from spillway.config.scipass import DEFAULT_PORT
from spillway.inspect.needs import count_entries, ingress_paths, most_entries
from spillway.model.topology import DomainConfig, SwitchConfig
from spillway.scipass.document import Ids, Node, read_document
from spillway.scipass.domains import Converted, Domains, Keys

# Of a table, what the default paths leave for bypasses and blocks, if they can.
_SHUNTS_SHARE = 0.35
_MOST_FAULTS = 20
_DEFAULT_ENTRIES: int = SwitchConfig.model_fields["max_entries"].default

_PRIORITIES = "priorities are fixed, and a block outranks a bypass"
_WIDEST = "the balancer merges prefixes as far as the local ones"
_WHY_LEFT_OUT = {
    "blacklist_priority": _PRIORITIES,
    "whitelist_priority": _PRIORITIES,
    "least_specific_prefix_len": _WIDEST,
    "ipv6least_specific_prefix_len": _WIDEST,
    "hard_timeout": "SciPass never applied it; scipass.lifetime sets one",
    "sensor_load_delta_threshold": "the nearest key, balancer.tolerance, is measured from the mean",
    "sensor_configurable_threshold": "the nearest key, balancer.min_load, is a share of capacity",
    "vlan_tag": "tagged and untagged frames fare alike",
}


class Imported(NamedTuple):
    toml: str
    notes: list[str]


def convert(path: Path, open_to: Sequence[IPNetwork] = (), token: str = "") -> Imported:
    """With `token`, the config has an operator, and that token's digest."""
    notes: list[str] = []
    try:
        root = read_document(path)
        switches, domains = _network(root, notes)
        table: Keys = {
            "switches": switches,
            "domains": {domain.name: domain.keys for domain in domains},
            "clients": _clients(token, notes),
            "scipass": _routes(open_to, notes),
        }
        if old := {domain.name: domain.old for domain in domains if domain.old}:
            table["scipass"]["domains"] = old
        config = Config.model_validate(table)
        for domain in domains:
            _fit(domain, config.domains[domain.name], notes)
        toml = tomli_w.dumps(table)
        _check_tables(Config.model_validate(tomllib.loads(toml)), notes)
    except ValidationError as error:
        raise ConfigError(path, *describe_all(error.errors())[:_MOST_FAULTS]) from None
    except BadKey as error:
        raise ConfigError(path, f"{error.key}: {error}") from None
    notes += _left_out(root)
    notes.append(
        f"switches must connect to {config.openflow.listen}, or set openflow.listen; "
        "put each in secure fail mode, and delete SciPass's entries, which would outrank the new"
    )
    return Imported(toml, [printable(note) for note in notes])


def _network(root: Node, notes: list[str]) -> tuple[Keys, list[Converted]]:
    nodes, switches, domains = root.all("switch"), Keys(), list[Converted]()
    if not nodes:
        raise root.fault("it has no <switch>; give at least one")
    ids = Ids("switch", (node.peek("name") for node in nodes))
    converter = Domains([domain for node in nodes for domain in node.all("domain")], notes)
    for node in nodes:
        dpid, own = node.need("dpid", parse_dpid), node.all("domain")
        if not own:
            raise node.fault("it has no <domain>; give one, or remove the switch")
        name = ids.take(node.get("name", str) or f"switch-{dpid:x}")
        converted = [converter.convert(domain, name, alone=len(own) == 1) for domain in own]
        switches[name] = {"dpid": f"{dpid:016x}", "max_entries": sum(map(_entries, converted))}
        domains += converted
    return switches, domains


def _entries(domain: Converted) -> int:
    return domain.max_flow_count or _DEFAULT_ENTRIES


def _fit(converted: Converted, domain: DomainConfig, notes: list[str]) -> None:
    """SciPass enforced neither limit, so its sites often allow more prefixes than entries."""
    entries = _entries(converted)
    excess = most_entries(domain) - int(entries * (1 - _SHUNTS_SHARE))
    least = max(len(domain.prefixes), len(domain.enabled_groups)) + 1
    budget = max(least, domain.budget + -excess // len(ingress_paths(domain)))
    if budget < domain.budget:
        converted.keys["balancer"]["max_prefixes"] = budget
        notes.append(
            f"{converted.node.where}: max_prefixes is lowered from {domain.budget} to {budget}, "
            f"to leave room for shunts among {entries} entries; if the switch holds more, "
            "raise max_flow_count"
        )


def _check_tables(config: Config, notes: list[str]) -> None:
    for name, switch in config.switches.items():
        try:
            room = switch.max_entries - switch.reserved_entries - count_entries(config, name)
        except BadKey as error:
            # Its remedy, fewer prefixes, has been tried.
            cause = str(error).partition(";")[0]
            raise BadKey(f"switch {name}", f"max_flow_count {cause}; raise it") from None
        notes.append(f"switch {name}: {room} of its {switch.max_entries} entries are for bypasses")


def _clients(token: str, notes: list[str]) -> Keys:
    clients: Keys = {"scipass": {"actions": ["bypass", "block"], "open_ports": 0}}
    if token:
        clients["admin"] = {"role": "operator", "token_sha256": token_digest(token).hex()}
    else:
        notes.append("no client has a token, which `spillway status` needs; -o makes an operator's")
    return clients


def _routes(open_to: Sequence[IPNetwork], notes: list[str]) -> Keys:
    keys: Keys = {"enabled": bool(open_to), "client": "scipass"}
    if not open_to:
        notes.append("the /scipass routes are off; --open-to PREFIX turns them on for its hosts")
        return keys
    version = min(net.version for net in open_to)
    reached = [net for net in open_to if net.version == version]
    loopback, everywhere = ("127.0.0.1", "0.0.0.0") if version == 4 else ("[::1]", "[::]")
    listen = f"{loopback if all(n.is_loopback for n in reached) else everywhere}:{DEFAULT_PORT}"
    notes.append(
        f"the /scipass routes listen on {listen}; with no token, "
        f"{', '.join(map(str, reached))} may ask for bypasses and blocks"
    )
    if len(reached) < len(open_to):
        notes.append("scipass.listen is one address, so the IPv6 sources cannot reach it")
    if not all(net.is_loopback for net in reached):
        keys["allow_plaintext"] = True
        notes.append("as in SciPass, they are not encrypted; scipass.tls replaces allow_plaintext")
    return keys | {"listen": listen, "open_to": [str(net) for net in open_to]}


def _left_out(root: Node) -> Iterator[str]:
    for tag, name in dict.fromkeys(root.unread()):
        why = _WHY_LEFT_OUT.get(name, "there is no such key")
        yield f"{name:.80} of <{tag}> is left out: {why}"
