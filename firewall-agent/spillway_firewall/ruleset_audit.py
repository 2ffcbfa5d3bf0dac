"""Find the traffic that crosses the firewall unfiltered.

The audit reads the loaded rules and, unless the firewall routes, the bridge's settings.
"""

import json
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from spillway_firewall import host

# The names of the agent's tables begin with this. None of them has the site's filter rules.
_AGENT_TABLE_PREFIX = "spillway"
_BASELINE = "load table `bridge frames` from packaging/firewall/ruleset.nft"
_IPV4, _IPV6, _DOT1Q, _DOT1AD, _PPPOE, _MPLS = 0x0800, 0x86DD, 0x8100, 0x88A8, 0x8864, 0x8847
_TYPE_NAMES = {"ip": _IPV4, "ip6": _IPV6, "vlan": _DOT1Q, "8021q": _DOT1Q, "8021ad": _DOT1AD}

# A frame is described by its EtherTypes, the outermost first.
_Frame = tuple[int, ...]
# The bridge does not pass these frames to the forward hook.
_UNSEEN: dict[str, list[_Frame]] = {
    "double-tagged frames (802.1Q or 802.1ad)": list(product((_DOT1Q, _DOT1AD), repeat=2)),
    "PPPoE frames": [(_PPPOE,), (_DOT1Q, _PPPOE)],
    "MPLS frames": [(_MPLS,), (_DOT1Q, _MPLS)],
}
# This is one statement of a rule, in nft's JSON.
_Statement = dict[str, Any]


class Chain(NamedTuple):
    family: str
    table: str
    hook: str | None
    policy: str | None
    rules: list[list[_Statement]]


class LoadedRuleset(NamedTuple):
    """The nftables ruleset that is in the kernel now."""

    tables: list[str]
    chains: list[Chain]

    @classmethod
    def read(cls) -> "LoadedRuleset":
        try:
            listed = json.loads(host.nft("--json", "--terse", "list", "ruleset"))["nftables"]
        except ValueError as error:
            raise host.HostError(f"cannot read nft's listing of the ruleset: {error}") from None
        rules = defaultdict(list)
        for rule in (each["rule"] for each in listed if "rule" in each):
            rules[rule["family"], rule["table"], rule["chain"]].append(rule["expr"])
        chains = [
            Chain(*place[:2], chain.get("hook"), chain.get("policy"), rules[place])
            for chain in (each["chain"] for each in listed if "chain" in each)
            for place in [(chain["family"], chain["table"], chain["name"])]
        ]
        return cls([each["table"]["name"] for each in listed if "table" in each], chains)

    def filters(self, *, routed: bool) -> bool:
        """Return whether the site's rules filter any forwarded traffic at all."""
        return any(
            self._is_filtered(v) and (routed or host.bridges_call(v)) for v in host.IP_TABLES
        )

    def gaps(self, *, routed: bool) -> list[str]:
        """Return a message, with the remedy, for each kind of traffic that crosses unfiltered."""
        gaps = [
            f"{version} crosses the firewall unfiltered: no rule on the forward hook checks it"
            for version in host.IP_TABLES
            if not self._is_filtered(version)
        ]
        # A router forwards nothing but IP.
        return gaps if routed else gaps + self._bridge_gaps()

    def _bridge_gaps(self) -> list[str]:
        gaps = []
        if not host.sysctl("net.bridge.bridge-nf-filter-vlan-tagged"):
            gaps.append(
                "VLAN-tagged frames cross the firewall unfiltered; "
                "run `sysctl net.bridge.bridge-nf-filter-vlan-tagged=1`"
            )
        pppoe_is_seen = host.sysctl("net.bridge.bridge-nf-filter-pppoe-tagged")
        allowlists = [chain for chain in self._site_chains("bridge") if chain.policy == "drop"]
        for kind, frames in _UNSEEN.items():
            passing = any(all(_may_accept(chain, each) for chain in allowlists) for each in frames)
            if passing and not (pppoe_is_seen and kind.startswith("PPPoE")):
                gaps.append(f"{kind} cross the firewall unfiltered; {_BASELINE}")
        return gaps

    def _site_chains(self, *families: str) -> list[Chain]:
        return [
            chain
            for chain in self.chains
            if chain.family in families
            and chain.hook == "forward"
            and not chain.table.startswith(_AGENT_TABLE_PREFIX)
        ]

    def _is_filtered(self, version: str) -> bool:
        """Return whether the site's rules filter this IP version.

        An empty chain with an accept policy, as distributions install, does not count.
        """
        family = "ip" if version == "IPv4" else "ip6"
        chains = self._site_chains("inet", family)
        return any(c.policy == "drop" or c.rules for c in chains) or _has_legacy_rules(family)


def _may_accept(chain: Chain, frame: _Frame) -> bool:
    """Return whether a rule that accepts, or that leaves the chain, could match this frame."""
    return any(
        any(statement.keys() & {"accept", "jump", "goto", "vmap"} for statement in rule)
        and not any(_excludes(statement, frame) for statement in rule)
        for rule in chain.rules
    )


def _excludes(statement: _Statement, frame: _Frame) -> bool:
    """Return whether this statement certainly does not match the frame's EtherTypes."""
    match statement.get("match", {}).get("left"):
        case {"payload": {"protocol": "ether", "field": "type"}}:
            types = {frame[0]}
        case {"payload": {"protocol": "vlan", "field": "type"}}:
            types = set(frame[1:2])
        case {"payload": {"base": "ll", "offset": 128, "len": 16}} if frame[1:]:
            types = {frame[1]}
        case {"meta": {"key": "protocol"}}:
            # Newer kernels look behind a second tag and PPPoE.
            types = {frame[-1]} if _MPLS in frame else {frame[-1], _IPV4, _IPV6}
        case _:
            return False
    match statement["match"]:
        case {"op": "==", "right": {"set": values}}:
            pass
        case {"op": "==", "right": value}:
            values = [value]
        case _:
            return False
    # A range or a named set may contain any type.
    plain = all(isinstance(v, int | str) and not str(v).startswith("@") for v in values)
    return plain and types.isdisjoint(_TYPE_NAMES.get(value, value) for value in values)


def _has_legacy_rules(family: str) -> bool:
    """Return whether iptables-legacy has a filter table.

    CAP_NET_ADMIN is not enough to read its rules, so the agent assumes that the table filters.
    """
    try:
        return "filter" in Path(f"/proc/net/{family}_tables_names").read_text().split()
    except FileNotFoundError:
        return False
    except PermissionError:
        return Path(f"/sys/module/{family}table_filter/initstate").exists()
