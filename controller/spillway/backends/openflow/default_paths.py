"""The entries that carry a domain's traffic on one switch when no shunt applies.

The modes of a domain differ only in their ingress paths. Every other entry is made from those.
"""

from collections.abc import Iterator
from dataclasses import replace
from ipaddress import collapse_addresses
from itertools import product
from typing import Any, NamedTuple

from spillway.api.values import IPAddress, IPNetwork
from spillway.backends.openflow.actions import CONTROLLER, Outputs, Via, send, with_copies
from spillway.backends.openflow.entries import (
    ABOVE_EVERY_PREFIX,
    ETH_ARP,
    ETH_IP,
    HANDSHAKE_IN,
    HANDSHAKE_OUT,
    OPENS,
    PROTOCOLS,
    Band,
    Entry,
    Match,
)
from spillway.model.assignment import NO_GROUP, Coverage, Piece, even_split
from spillway.model.links import Direction, Link, Side
from spillway.model.slots import cells, slot_of
from spillway.model.topology import DomainConfig

_NEIGHBOUR_SOLICITATION, _NEIGHBOUR_ADVERTISEMENT = 135, 136


class IngressPath(NamedTuple):
    """A port where traffic enters a domain, and where that traffic goes next."""

    # The port is None if a passive domain takes traffic from any port.
    port: int | None
    direction: Direction
    vlan: int | None = None
    # The actions by default, and those that go around a bridge. A passive domain has neither.
    onward: Outputs = ()
    direct: Outputs = ()
    # The port's side and link, unless the domain is passive.
    side: Side | None = None
    link: Link | None = None

    def match(self, **fields: Any) -> Match:
        return Match(self.port, vlan=self.vlan, **fields)

    def match_local(self, prefix: IPNetwork) -> Match:
        """Match the packets whose local address is in a prefix."""
        return self.match(src=prefix) if self.direction is Direction.OUT else self.match(dst=prefix)

    def usual(self, copies: Outputs) -> Outputs:
        """Return the default actions, with copies to these sensors."""
        return with_copies(self.onward, copies)

    def is_forged(self, host: IPAddress) -> bool:
        """Return whether this is a LAN that a local host is not on."""
        outward = self.direction is Direction.OUT
        return outward and self.link is not None and self.link.lan_of(host) != self.side


def ingress_paths(
    domain: DomainConfig, host: IPAddress | None = None, vlan: int | None = None
) -> list[IngressPath]:
    """Return a domain's ingress paths. With `host`, inbound traffic goes only to its LAN.

    With `vlan`, return those that a match on that VLAN covers.
    """
    if not domain.forwards:
        taps = domain.tap_ports or [None]
        return [IngressPath(port, way, vlan) for port in taps for way in Direction]
    # Links that share a LAN have the same paths from it.
    paths: dict[tuple[int, int | None], IngressPath] = {}
    slot = slot_of(domain, host) if domain.cluster and host else None
    for link in (each for each in domain.cabling if each.carries(vlan, host)):
        own = None if host is None else link.lan_of(host)
        for side, way, firewall, beyond in (
            *((lan, Direction.OUT, link.inside, (link.wan,)) for lan in link.lans),
            (link.wan, Direction.IN, link.outside, (own,) if own else tuple(link.lans)),
        ):
            for port in side.ports:
                onward = direct = send(port, side.vlan, *beyond)
                if firewall:
                    onward = send(port, side.vlan, firewall)
                elif domain.cluster:
                    onward = (Via(link.wan.ports[0], slot, way),)
                tag = vlan if side.vlan is None else side.vlan
                paths.setdefault(
                    (port, tag), IngressPath(port, way, tag, onward, direct, side, link)
                )
    return list(paths.values())


def ingress_paths_of_host(
    domain: DomainConfig, host: IPAddress, vlan: int | None = None
) -> list[IngressPath]:
    """Return the ingress paths of a local host. On any other LAN its address is forged."""
    return [path for path in ingress_paths(domain, host, vlan) if not path.is_forged(host)]


def egress_paths(domain: DomainConfig, host: IPAddress) -> list[IngressPath]:
    """Return the ports where a local host's traffic comes out of a firewall, and its way on."""
    paths = {}
    for link in domain.firewalls:
        for way, side, beyond in (
            (Direction.OUT, link.outside, link.wan),
            (Direction.IN, link.inside, link.lan_of(host)),
        ):
            assert side is not None
            assert beyond is not None
            for port in side.ports:
                onward = send(port, side.vlan, beyond)
                paths[port, side.vlan] = IngressPath(port, way, side.vlan, onward, (), side, link)
    return list(paths.values())


def default_entries(domain: DomainConfig, coverage: Coverage) -> list[Entry]:
    pieces = coverage.assignment.pieces
    return [
        *fixed_entries(domain, coverage.default_group),
        *(entry for piece in pieces for entry in piece_entries(domain, piece)),
    ]


def most_entries(domain: DomainConfig) -> int:
    """Return how many default entries there are when the balancer has used up its budget."""
    adaptive = domain.balancer.adaptive and domain.sensor_groups
    pieces = domain.budget if adaptive else len(even_split(domain).pieces) + 1
    pieces += len(domain.slots)
    # The pieces cut the transfer nodes into parts, and each part has entries for its handshakes.
    nodes = domain.transfer_nodes
    parts = min(pieces + len(nodes), sum(each.num_addresses for each in nodes))
    return len(fixed_entries(domain, NO_GROUP)) + (pieces + parts) * len(ingress_paths(domain))


def piece_entries(domain: DomainConfig, piece: Piece) -> Iterator[Entry]:
    """Yield the entries that copy one piece of the assignment to its sensor group.

    Each direction is matched by its local address where it enters, so both reach the same group.
    """
    copies = domain.sensor_ports(piece.group)
    for cell in cells(domain, piece.prefix):
        host, transfer_nodes = cell.network_address, domain.transfer_nodes_in(cell)
        for path in ingress_paths(domain, host):
            actions = path.usual(copies)
            yield Entry(Band.ASSIGNMENT + cell.prefixlen, path.match_local(cell), actions)
            for nodes in transfer_nodes if transfer_nodes and not path.is_forged(host) else ():
                yield _handshakes(HANDSHAKE_IN, path.match_local(nodes), actions)


def _handshakes(priority: int, match: Match, actions: Outputs) -> Entry:
    """Return an entry that acts as usual, and copies TCP's SYN and SYN-ACK to the controller."""
    match = replace(match, proto=PROTOCOLS["tcp"], tcp_flags=OPENS)
    return Entry(priority, match, (CONTROLLER, *actions))


def fixed_entries(domain: DomainConfig, default_group: str) -> list[Entry]:
    """Return the default entries that do not depend on the assignment."""
    copies = domain.sensor_ports(default_group)
    entries = outside_entries(domain, default_group)
    entries += [Entry(Band.CATCH_ALL, path.match(), path.onward) for path in _entrances(domain)]
    if not domain.forwards:
        return [*entries, *_tapped_local_to_local(domain, copies), *_from_sensors(domain)]
    entries += (*_local_to_local(domain, copies), *other_vlans(domain))
    if not domain.firewalls:
        entries += _broadcasts_from_wan(domain, copies)
    entries += (entry for link in domain.firewalls for entry in out_of_firewall(link))
    for nodes in (part for prefix in domain.prefixes for part in domain.transfer_nodes_in(prefix)):
        for path in egress_paths(domain, nodes.network_address):
            entries.append(_handshakes(HANDSHAKE_OUT, path.match_local(nodes), path.onward))
    return list({entry.cookie: entry for entry in entries}.values())


def outside_entries(domain: DomainConfig, default_group: str) -> list[Entry]:
    """Return the entries for IP traffic that no piece of the assignment matches."""
    copies = domain.sensor_ports(default_group)
    return [
        Entry(Band.CATCH_ALL + 1, path.match(eth_type=eth_type), path.usual(copies))
        for path in _entrances(domain)
        for eth_type in ETH_IP.values()
    ]


def other_vlans(domain: DomainConfig) -> Iterator[Entry]:
    """Yield the entries that drop, and count, the VLANs of a port that the config does not name."""
    for _, _, side in domain.sides():
        yield from map(other_vlans_of, side.ports if side.vlan is not None else ())


def other_vlans_of(port: int) -> Entry:
    return Entry(Band.OTHER_VLANS, Match(port), ())


def _entrances(domain: DomainConfig) -> list[IngressPath]:
    """Return one path for each port and VLAN. A tap has a path in each direction."""
    return list({(path.port, path.vlan): path for path in ingress_paths(domain)}.values())


def _local_to_local(domain: DomainConfig, copies: Outputs) -> Iterator[Entry]:
    """Yield the entries for traffic from one LAN to another."""
    for path in ingress_paths(domain):
        link, port, vlan = path.link, path.port, path.vlan
        if link is None or path.direction is Direction.IN:
            continue
        others = [lan for lan in link.lans if lan != path.side]
        # A routing firewall has local addresses of its own, and may route between the LANs.
        router = [link.inside] if link.router and link.inside else []
        for lan in others:
            actions = with_copies(send(port, vlan, lan, *router), copies)
            for prefix in link.lans[lan]:
                yield Entry(Band.LOCAL + prefix.prefixlen, path.match(dst=prefix), actions)
        if others:
            # The next hop never sends a frame back out of the side it came in on, so hosts
            # behind different LAN ports would not find each other through it.
            everywhere = (*path.onward, *send(port, vlan, *others))
            if not domain.cluster:
                everywhere = send(port, vlan, link.inside or link.wan, *others)
            yield from (Entry(Band.LOCAL, match, everywhere) for match in _address_lookups(path))


def _address_lookups(path: IngressPath) -> Iterator[Match]:
    yield path.match(eth_type=ETH_ARP)
    for kind in (_NEIGHBOUR_SOLICITATION, _NEIGHBOUR_ADVERTISEMENT):
        yield path.match(eth_type=ETH_IP[6], proto=PROTOCOLS["icmpv6"], icmpv6_type=kind)


def _tapped_local_to_local(domain: DomainConfig, copies: Outputs) -> Iterator[Entry]:
    """Yield the entries that send tapped traffic between local hosts to the default group.

    Such a packet matches two pieces, so its answer might otherwise reach another group.
    """
    for version in ETH_IP:
        family = [prefix for prefix in domain.prefixes if prefix.version == version]
        prefixes: list[IPNetwork] = list(collapse_addresses(family))  # type: ignore[type-var]
        for path, src, dst in product(_entrances(domain), prefixes, prefixes):
            yield Entry(Band.LOCAL, path.match(src=src, dst=dst), copies)


def _from_sensors(domain: DomainConfig) -> Iterator[Entry]:
    """Yield the entries that drop what sensors send, in a domain that takes any port."""
    if domain.takes_any_port:
        for _, port in domain.ports():
            yield Entry(Band.LOCAL + ABOVE_EVERY_PREFIX, Match(port), ())


def _broadcasts_from_wan(domain: DomainConfig, copies: Outputs) -> Iterator[Entry]:
    """Yield the entries that send a subnet's broadcasts to every LAN port, not just to one."""
    for path in ingress_paths(domain):
        if path.direction is Direction.IN and path.link and len(path.link.lans) > 1:
            for prefix in domain.prefixes:
                match = path.match(multicast=True, dst=prefix)
                yield Entry(Band.LOCAL + prefix.prefixlen, match, path.usual(copies))


def out_of_firewall(link: Link) -> Iterator[Entry]:
    """Yield the entries for traffic that has passed a firewall."""
    assert link.inside is not None
    assert link.outside is not None
    for port in link.outside.ports:
        vlan = link.outside.vlan
        yield Entry(Band.CATCH_ALL, Match(port, vlan=vlan), send(port, vlan, link.wan))
    for port in link.inside.ports:
        vlan = link.inside.vlan
        match, everywhere = Match(port, vlan=vlan), send(port, vlan, *link.lans)
        yield Entry(Band.CATCH_ALL, match, everywhere)
        if len(link.lans) == 1:
            continue
        for lan, prefixes in link.lans.items():
            for prefix in prefixes:
                priority = Band.CATCH_ALL + prefix.prefixlen
                yield Entry(priority, replace(match, dst=prefix), send(port, vlan, lan))
        # A broadcast goes to every LAN port, whichever prefix its address lies in.
        priority = Band.CATCH_ALL + ABOVE_EVERY_PREFIX
        yield Entry(priority, replace(match, multicast=True), everywhere)
