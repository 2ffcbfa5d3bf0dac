"""The entries of shunts and of standing bypasses.

Standing bypasses rank below local-to-local traffic and below every shunt. Fragments read as port 0,
which no range of theirs contains, so they take the default path.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from ipaddress import collapse_addresses, ip_network
from itertools import product
from typing import NamedTuple

from spillway.api.messages import Action, Flow, Prefix
from spillway.api.values import IPAddress, IPNetwork
from spillway.backends.openflow.actions import CONTROLLER, Outputs, as_copy, route, with_copies
from spillway.backends.openflow.default_paths import (
    IngressPath,
    egress_paths,
    ingress_paths,
    ingress_paths_of_host,
)
from spillway.backends.openflow.entries import (
    ABOVE_EVERY_PREFIX,
    DATA,
    NO_SYN,
    PROTOCOLS,
    RECHECK_IN,
    RECHECK_OUT,
    Band,
    Entry,
    Flags,
    Match,
)
from spillway.model.capabilities import Capabilities
from spillway.model.crossings import Crossing
from spillway.model.links import Direction
from spillway.model.shunt import End, Shunt, ends_of
from spillway.model.standing import StandingBypass
from spillway.model.topology import NOT_ROUTED, DomainConfig, SwitchConfig
from spillway.util.prefix_map import host_prefix

_ABOVE_EVERY_FLOW = 100
# A guard ranks this far above the entries that it covers, and below the fragments' entries.
_GUARD = 50
_BLOCKED_FRAGMENTS = ABOVE_EVERY_PREFIX + _ABOVE_EVERY_FLOW


def shunt_entries(shunt: Shunt, domain: DomainConfig, *, tcp_flags: bool) -> tuple[Entry, ...]:
    """Return the entries of a shunt. Its request must have passed the controller's limits."""
    match = shunt.request.match
    if shunt.action is Action.BLOCK or isinstance(match, Prefix):
        return tuple(_block(match, domain))
    return tuple(_pass(shunt, match, domain, tcp_flags))


def block_layout(domain: DomainConfig) -> object:
    """Return a value that is equal for two configs under which blocks have the same entries."""
    return [(link.lans, link.wan) for link in domain.cabling], domain.prefixes


def guard_of(entry: Entry) -> Entry | None:
    """Return the entry that keeps a bypass's or a whitelist's packets on the default path.

    The two entries for one direction of a TCP connection have the same guard.
    """
    if entry.default_path is None:
        return None
    match = entry.match if entry.match.tcp_flags is None else replace(entry.match, tcp_flags=None)
    return Entry(entry.priority - entry.priority % 2 + _GUARD, match, entry.default_path)


def _one_way(
    path: IngressPath,
    flow: Flow,
    src: End,
    dst: End,
    flags: Flags | None = None,
    eth_dst: str | None = None,
) -> Match:
    return Match(
        path.port,
        src=host_prefix(src.host),
        dst=host_prefix(dst.host),
        proto=PROTOCOLS[flow.proto] if flow.proto else None,
        src_port=src.port,
        dst_port=dst.port,
        tcp_flags=flags,
        vlan=path.vlan,
        eth_dst=eth_dst,
    )


def _narrowness(local: End, remote: End) -> int:
    # The two ports weigh differently: OpenFlow leaves a tie between overlapping matches undefined.
    return (local.port is not None) + 2 * (remote.port is not None)


def _block(what: Flow | Prefix, domain: DomainConfig) -> Iterator[Entry]:
    """Yield entries that drop on each ingress path, and so spare the switch's other domains."""
    for path in ingress_paths(domain, vlan=None if isinstance(what, Prefix) else what.vlan):
        if isinstance(what, Prefix):
            rank = what.prefix.prefixlen
            matches = path.match(src=what.prefix), path.match(dst=what.prefix)
        else:
            local, remote = ends_of(what, domain)
            rank = ABOVE_EVERY_PREFIX + (what.proto is not None) + _narrowness(local, remote)
            matches = _one_way(path, what, local, remote), _one_way(path, what, remote, local)
        for match in matches:
            yield Entry(Band.BLOCK + rank, match, (), path.direction)
            if match.src_port or match.dst_port:
                # A fragment shows no ports, so every fragment between the two hosts is dropped.
                fragments = replace(match, src_port=0, dst_port=0)
                yield Entry(Band.BLOCK + _BLOCKED_FRAGMENTS, fragments, (), path.direction)


def _around(path: IngressPath, crossings: Iterable[Crossing]) -> tuple[str | None, Outputs] | None:
    """Return the MAC address that a bypass matches, if any, and its way around the firewall.

    Return None if the firewall routes, and what it does with this path's packets is unknown.
    """
    if path.link is None or not path.link.router:
        return None, path.direct
    here = path.link.switch, path.side, path.direction
    crossing = next((each for each in crossings if each.ingress == here), None)
    return crossing and (crossing.firewall_mac, route(path.port, crossing))


def _pass(shunt: Shunt, flow: Flow, domain: DomainConfig, tcp_flags: bool) -> Iterator[Entry]:
    """Yield the entries of a bypass or a whitelist, which differ only in band and next hop."""
    local, remote = ends_of(flow, domain)
    ends = {Direction.OUT: (flow, local, remote), Direction.IN: (flow, remote, local)}
    mirror, whitelist = shunt.request.mirror, shunt.action is Action.WHITELIST
    band = Band.WHITELIST if whitelist else Band.MIRRORED_BYPASS if mirror else Band.BYPASS
    narrowness, copies = _narrowness(local, remote), domain.sensor_ports(shunt.sensor_group)
    routed = domain.is_routed and not whitelist

    for path in ingress_paths_of_host(domain, local.host, flow.vlan):
        direction, usual, hosts = path.direction, path.usual(copies), ends[path.direction]
        # The VLAN narrows the match only where the port takes every VLAN.
        narrowed = flow.vlan is not None and (path.side is None or path.side.vlan is None)
        priority = band + 2 * (narrowness + 4 * narrowed)
        if routed:
            # This takes the packets that miss the bypass, so the controller learns of a new path.
            yield Entry(RECHECK_IN + narrowness, _one_way(path, *hosts), (CONTROLLER, *usual))
        if (way := (None, path.onward) if whitelist else _around(path, shunt.crossings)) is None:
            continue
        mac, hop = way
        closing = with_copies(hop, copies)
        data = closing if mirror else hop
        if shunt.request.service and not whitelist:
            # Otherwise the firewall would keep an entry for each of a great many connections.
            closing = with_copies(
                (*as_copy(path.onward, path.side and path.side.vlan), *hop), copies
            )
        if shunt.rechecking:
            data = closing = CONTROLLER, *usual
        if flow.proto == "tcp" and tcp_flags:
            # A SYN matches neither entry: it takes the default path, where it can be refused.
            yield Entry(priority + 1, _one_way(path, *hosts, DATA, mac), data, direction, usual)
            yield Entry(priority, _one_way(path, *hosts, NO_SYN, mac), closing, direction, usual)
        else:
            yield Entry(priority, _one_way(path, *hosts, None, mac), data, direction, usual)
        if flow.open_ports == 2:
            # Fragments read as port 0 with no flags, so they would match the entries above.
            fragments = replace(_one_way(path, *hosts), src_port=0, dst_port=0)
            yield Entry(band + _ABOVE_EVERY_FLOW, fragments, usual)
    # These entries are always there, so that a recheck never lacks room. SYNs are copied anyway.
    for path in egress_paths(domain, local.host) if routed else ():
        match = _one_way(
            path, *ends[path.direction], NO_SYN if flow.proto == "tcp" and tcp_flags else None
        )
        actions = (CONTROLLER, *path.onward) if shunt.rechecking else path.onward
        yield Entry(RECHECK_OUT + narrowness, match, actions)


_EXCEPTIONS = Band.STANDING + 100


class Ports(NamedTuple):
    """A block of ports that one match can take."""

    first: int
    # The mask is None for a single port.
    mask: int | None


def cover(ranges: Iterable[range], *, masks: bool) -> Iterator[Ports]:
    """Yield the fewest matches that take exactly these ports."""
    for ports in ranges:
        port = ports.start
        while port < ports.stop:
            size = min(port & -port, 1 << (ports.stop - port).bit_length() - 1) if masks else 1
            yield Ports(port, 0x10000 - size if size > 1 else None)
            port += size


def lets_syns_in(bypass: StandingBypass, domain: DomainConfig, switch: Capabilities) -> bool:
    """Whether SYNs would skip the firewall although the config does not allow that."""
    filtered = bypass.proto == "tcp" and bool(domain.firewalls) and not bypass.allow_syn
    return filtered and not switch.tcp_flags


def standing_entries(
    bypass: StandingBypass,
    domain: DomainConfig,
    switch: Capabilities,
    group: str | None,
    crossings: Collection[Crossing] = (),
) -> Iterator[Entry]:
    if lets_syns_in(bypass, domain, switch) or (crossings and not switch.rewrites):
        return
    copies, proto = domain.sensor_ports(group), PROTOCOLS[bypass.proto]
    paths = ingress_paths_of_host(domain, bypass.host)
    for ports in cover(bypass.ranges, masks=switch.port_masks):
        for path, side in product(paths, bypass.sides):
            if (way := _around(path, crossings)) is None:
                continue
            (mac, hop), direction = way, path.direction
            match = replace(path.match_local(ip_network(bypass.host)), proto=proto, eth_dst=mac)
            if (side == "host") == (direction is Direction.OUT):
                match = replace(match, src_port=ports.first, src_port_mask=ports.mask)
            else:
                match = replace(match, dst_port=ports.first, dst_port_mask=ports.mask)
            # OpenFlow leaves a tie between overlapping matches undefined.
            priority = Band.STANDING + 2 * (side == "host")
            if _filters_syns(bypass, switch):
                # As for any bypass: a SYN matches neither entry, and the sensors see a close.
                yield Entry(priority + 1, replace(match, tcp_flags=DATA), hop, direction)
                closing = with_copies(hop, copies)
                yield Entry(priority, replace(match, tcp_flags=NO_SYN), closing, direction)
            else:
                yield Entry(priority, match, hop, direction)


def _filters_syns(bypass: StandingBypass, switch: Capabilities) -> bool:
    return bypass.proto == "tcp" and switch.tcp_flags and not bypass.allow_syn


def exception_entries(host: IPAddress, domain: DomainConfig, group: str | None) -> Iterator[Entry]:
    """Yield the entries that keep some peers on the default path, such as a forged local source."""
    copies, own, peers = domain.sensor_ports(group), ip_network(host), _never_peers(host, domain)
    for path, peer in product(ingress_paths_of_host(domain, host), peers):
        src, dst = (own, peer) if path.direction is Direction.OUT else (peer, own)
        yield Entry(_EXCEPTIONS, path.match(src=src, dst=dst), path.usual(copies))


def count_standing(domain: DomainConfig, switch: SwitchConfig) -> int:
    """Count a domain's standing entries without making them: a mistake may need very many."""
    bypasses, able = domain.standing_bypasses.values(), Capabilities().allowed_by(switch)
    count = sum(
        len([*exception_entries(host, domain, None)]) for host in {b.host for b in bypasses}
    )
    for bypass in bypasses:
        masked = len([*cover(bypass.ranges, masks=True)])
        matches = masked if switch.port_masks else sum(map(len, bypass.ranges))
        paths = len(ingress_paths_of_host(domain, bypass.host))
        count += matches * paths * len(bypass.sides) * (1 + _filters_syns(bypass, able))
    return count


def _never_peers(host: IPAddress, domain: DomainConfig) -> list[IPNetwork]:
    prefixes = (*domain.prefixes, *domain.never_bypass, *NOT_ROUTED)
    family = [prefix for prefix in prefixes if prefix.version == host.version]
    return list(collapse_addresses(family))  # type: ignore[type-var]
