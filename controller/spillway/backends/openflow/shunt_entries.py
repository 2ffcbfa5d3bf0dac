"""The entries of shunts and of standing bypasses.

Standing bypasses rank below local-to-local traffic and below every shunt. Fragments read as port 0,
which no range of theirs contains, so they take the default path.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from ipaddress import collapse_addresses, ip_network
from typing import NamedTuple

from spillway.api.messages import Action, Flow, Prefix
from spillway.api.values import IPAddress, IPNetwork
from spillway.backends.openflow.default_paths import ingress_paths, ingress_paths_of_host
from spillway.backends.openflow.entries import (
    ABOVE_EVERY_PREFIX,
    ACK,
    FIN,
    PROTOCOLS,
    RST,
    SYN,
    Band,
    Direction,
    Entry,
    Flags,
    Match,
)
from spillway.model.capabilities import Capabilities
from spillway.model.shunt import End, Shunt, ends_of
from spillway.model.standing import StandingBypass
from spillway.model.topology import NOT_ROUTED, DomainConfig, SwitchConfig
from spillway.util.prefix_map import host_prefix

# DATA matches the packets that neither open nor close a connection. NO_SYN ranks just below it,
# and so takes the packets that close one.
DATA = Flags(ACK, ACK | SYN | FIN | RST)
NO_SYN = Flags(0, SYN)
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
    return [(path.port, path.direction) for path in ingress_paths(domain)], domain.prefixes


def guard_of(entry: Entry) -> Entry | None:
    """Return the entry that keeps a bypass's or a whitelist's packets on the default path.

    The two entries for one direction of a TCP connection have the same guard.
    """
    if entry.default_path is None:
        return None
    match = entry.match if entry.match.tcp_flags is None else replace(entry.match, tcp_flags=None)
    return Entry(entry.priority - entry.priority % 2 + _GUARD, match, entry.default_path)


def _one_way(
    in_port: int | None, flow: Flow, src: End, dst: End, flags: Flags | None = None
) -> Match:
    return Match(
        in_port,
        src=host_prefix(src.host),
        dst=host_prefix(dst.host),
        proto=PROTOCOLS[flow.proto] if flow.proto else None,
        src_port=src.port,
        dst_port=dst.port,
        tcp_flags=flags,
    )


def _narrowness(local: End, remote: End) -> int:
    # The two ports weigh differently: OpenFlow leaves a tie between overlapping matches undefined.
    return (local.port is not None) + 2 * (remote.port is not None)


def _block(what: Flow | Prefix, domain: DomainConfig) -> Iterator[Entry]:
    """Yield entries that drop on each ingress path, and so spare the switch's other domains."""
    for port, direction, _, _ in ingress_paths(domain):
        if isinstance(what, Prefix):
            rank = what.prefix.prefixlen
            matches = Match(port, src=what.prefix), Match(port, dst=what.prefix)
        else:
            local, remote = ends_of(what, domain)
            rank = ABOVE_EVERY_PREFIX + (what.proto is not None) + _narrowness(local, remote)
            matches = _one_way(port, what, local, remote), _one_way(port, what, remote, local)
        for match in matches:
            yield Entry(Band.BLOCK + rank, match, (), direction)
            if match.src_port or match.dst_port:
                # A fragment shows no ports, so every fragment between the two hosts is dropped.
                fragments = replace(match, src_port=0, dst_port=0)
                yield Entry(Band.BLOCK + _BLOCKED_FRAGMENTS, fragments, (), direction)


def _pass(shunt: Shunt, flow: Flow, domain: DomainConfig, tcp_flags: bool) -> Iterator[Entry]:
    """Yield the entries of a bypass or a whitelist, which differ only in band and next hop."""
    local, remote = ends_of(flow, domain)
    mirror, whitelist = shunt.request.mirror, shunt.action is Action.WHITELIST
    band = Band.WHITELIST if whitelist else Band.MIRRORED_BYPASS if mirror else Band.BYPASS
    priority = band + 2 * _narrowness(local, remote)
    copies = domain.sensor_ports(shunt.sensor_group)

    for port, direction, onward, direct in ingress_paths_of_host(domain, local.host):
        src, dst = (local, remote) if direction is Direction.OUT else (remote, local)
        match, hop = partial(_one_way, port, flow, src, dst), onward if whitelist else direct
        data, usual = (*hop, *copies) if mirror else hop, (*onward, *copies)
        if flow.proto == "tcp" and tcp_flags:
            # A SYN matches neither entry: it takes the default path, where it can be refused.
            yield Entry(priority + 1, match(DATA), data, direction, usual)
            yield Entry(priority, match(NO_SYN), (*hop, *copies), direction, usual)
        else:
            yield Entry(priority, match(), data, direction, usual)
        if flow.open_ports == 2:
            # Fragments read as port 0 with no flags, so they would match the entries above.
            fragments = replace(match(), src_port=0, dst_port=0)
            yield Entry(band + _ABOVE_EVERY_FLOW, fragments, usual)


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
    bypass: StandingBypass, domain: DomainConfig, switch: Capabilities, group: str | None
) -> Iterator[Entry]:
    if lets_syns_in(bypass, domain, switch):
        return
    for ports in cover(bypass.ranges, masks=switch.port_masks):
        yield from _standing(bypass, ports, domain, switch, domain.sensor_ports(group))


def exception_entries(host: IPAddress, domain: DomainConfig, group: str | None) -> Iterator[Entry]:
    """Yield the entries that keep some peers on the default path, such as a forged local source."""
    copies, own, peers = domain.sensor_ports(group), ip_network(host), _never_peers(host, domain)
    for port, direction, onward, _ in ingress_paths_of_host(domain, host):
        for peer in peers:
            src, dst = (own, peer) if direction is Direction.OUT else (peer, own)
            yield Entry(_EXCEPTIONS, Match(port, src=src, dst=dst), (*onward, *copies))


def count_standing(domain: DomainConfig, switch: SwitchConfig) -> int:
    """Count a domain's standing entries without making them: a mistake may need very many."""
    bypasses, able = domain.standing_bypasses.values(), Capabilities().allowed_by(switch)
    count = sum(
        len([*exception_entries(host, domain, None)]) for host in {b.host for b in bypasses}
    )
    for bypass in bypasses:
        masked = len([*cover(bypass.ranges, masks=True)])
        matches = masked if switch.port_masks else sum(map(len, bypass.ranges))
        count += matches * len([*_standing(bypass, Ports(1, None), domain, able, ())])
    return count


def _never_peers(host: IPAddress, domain: DomainConfig) -> list[IPNetwork]:
    prefixes = (*domain.prefixes, *domain.never_bypass, *NOT_ROUTED)
    family = [prefix for prefix in prefixes if prefix.version == host.version]
    return list(collapse_addresses(family))  # type: ignore[type-var]


def _standing(
    bypass: StandingBypass,
    ports: Ports,
    domain: DomainConfig,
    switch: Capabilities,
    copies: tuple[int, ...],
) -> Iterator[Entry]:
    own, proto = ip_network(bypass.host), PROTOCOLS[bypass.proto]
    for port, direction, _, direct in ingress_paths_of_host(domain, bypass.host):
        outward = direction is Direction.OUT
        hosts = Match(port, src=own, proto=proto) if outward else Match(port, dst=own, proto=proto)
        for side in bypass.sides:
            if (side == "host") == outward:
                match = replace(hosts, src_port=ports.first, src_port_mask=ports.mask)
            else:
                match = replace(hosts, dst_port=ports.first, dst_port_mask=ports.mask)
            # OpenFlow leaves a tie between overlapping matches undefined.
            priority = Band.STANDING + 2 * (side == "host")
            if bypass.proto == "tcp" and switch.tcp_flags and not bypass.allow_syn:
                # As for any bypass: a SYN matches neither entry, and the sensors see a close.
                yield Entry(priority + 1, replace(match, tcp_flags=DATA), direct, direction)
                yield Entry(
                    priority, replace(match, tcp_flags=NO_SYN), (*direct, *copies), direction
                )
            else:
                yield Entry(priority, match, direct, direction)
