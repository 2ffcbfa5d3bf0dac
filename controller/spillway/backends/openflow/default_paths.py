"""The entries that carry a domain's traffic when no shunt applies.

The modes of a domain differ only in their ingress paths. Every other entry is made from those.
"""

from collections.abc import Iterator
from ipaddress import collapse_addresses
from itertools import product
from typing import NamedTuple

from spillway.api.values import IPAddress, IPNetwork
from spillway.backends.openflow.entries import (
    ABOVE_EVERY_PREFIX,
    ETH_ARP,
    ETH_IP,
    PROTOCOLS,
    Band,
    Direction,
    Entry,
    Match,
    Output,
    Via,
)
from spillway.model.assignment import NO_GROUP, Coverage, Piece, even_split
from spillway.model.cluster import Firewall
from spillway.model.slots import cells, slot_of
from spillway.model.topology import DomainConfig

_NEIGHBOUR_SOLICITATION, _NEIGHBOUR_ADVERTISEMENT = 135, 136


class IngressPath(NamedTuple):
    """A port where traffic enters a domain, and where that traffic goes next."""

    # The port is None if a passive domain takes traffic from any port.
    port: int | None
    direction: Direction
    # The next hop by default, and the next hop around the firewall. A passive domain has neither.
    onward: tuple[Output, ...] = ()
    direct: tuple[int, ...] = ()


def ingress_paths(domain: DomainConfig, host: IPAddress | None = None) -> list[IngressPath]:
    """Return a domain's ingress paths. With `host`, inbound traffic goes only to its LAN port."""
    if domain.wan_port is None:
        return [IngressPath(port, way) for port in domain.tap_ports or [None] for way in Direction]
    lan_port = None if host is None else domain.lan_port_of(host)
    lan, wan = (domain.lan_ports if lan_port is None else (lan_port,)), (domain.wan_port,)
    outward: tuple[Output, ...] = wan
    inward: tuple[Output, ...] = lan
    if domain.firewall is not None:
        outward, inward = (domain.firewall.lan_port,), (domain.firewall.wan_port,)
    elif domain.cluster is not None:
        slot = None if host is None else slot_of(domain, host)
        outward, inward = ((Via(domain.wan_port, slot, way),) for way in Direction)
    return [
        *(IngressPath(port, Direction.OUT, outward, wan) for port in domain.lan_ports),
        IngressPath(domain.wan_port, Direction.IN, inward, lan),
    ]


def ingress_paths_of_host(domain: DomainConfig, host: IPAddress) -> list[IngressPath]:
    """Return the ingress paths of a local host. On any other LAN port its address is forged."""
    own = domain.lan_port_of(host)
    return [
        i for i in ingress_paths(domain, host) if i.port == own or i.port not in domain.lan_ports
    ]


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
    return len(fixed_entries(domain, NO_GROUP)) + pieces * len(ingress_paths(domain))


def piece_entries(domain: DomainConfig, piece: Piece) -> Iterator[Entry]:
    """Yield the entries that copy one piece of the assignment to its sensor group.

    Each direction is matched by its local address where it enters, so both reach the same group.
    """
    copies = domain.sensor_ports(piece.group)
    for cell in cells(domain, piece.prefix):
        for port, direction, onward, _ in ingress_paths(domain, cell.network_address):
            match = Match(port, src=cell) if direction is Direction.OUT else Match(port, dst=cell)
            yield Entry(Band.ASSIGNMENT + cell.prefixlen, match, (*onward, *copies))


def fixed_entries(domain: DomainConfig, default_group: str) -> list[Entry]:
    """Return the default entries that do not depend on the assignment."""
    copies = domain.sensor_ports(default_group)
    entries = outside_entries(domain, default_group)
    entries += [Entry(Band.CATCH_ALL, Match(port), hop) for port, hop in _onward(domain).items()]
    if not domain.forwards:
        return [*entries, *_tapped_local_to_local(domain, copies), *_from_sensors(domain)]
    entries += _local_to_local(domain, copies)
    if not domain.firewalls:
        return [*entries, *_broadcasts_from_wan(domain, copies)]
    return [*entries, *(e for each in domain.firewalls for e in out_of_firewall(domain, each))]


def outside_entries(domain: DomainConfig, default_group: str) -> list[Entry]:
    """Return the entries for IP traffic that no piece of the assignment matches."""
    copies = domain.sensor_ports(default_group)
    return [
        Entry(Band.CATCH_ALL + 1, Match(port, eth_type=eth_type), (*hop, *copies))
        for port, hop in _onward(domain).items()
        for eth_type in ETH_IP.values()
    ]


def _onward(domain: DomainConfig) -> dict[int | None, tuple[Output, ...]]:
    return {path.port: path.onward for path in ingress_paths(domain)}


def _local_to_local(domain: DomainConfig, copies: tuple[int, ...]) -> Iterator[Entry]:
    """Yield the entries for traffic from one LAN port to another."""
    onward = _onward(domain)
    for port in domain.lan_ports:
        others = [lan for lan in domain.lan if lan.port != port]
        for lan in others:
            for prefix in lan.prefixes:
                match = Match(port, dst=prefix)
                yield Entry(Band.LOCAL + prefix.prefixlen, match, (lan.port, *copies))
        if others:
            # The next hop never sends a frame back out of the side it came in on, so hosts
            # behind different LAN ports would not find each other through it.
            everywhere = (*onward[port], *(lan.port for lan in others))
            yield from (Entry(Band.LOCAL, match, everywhere) for match in _address_lookups(port))


def _address_lookups(port: int) -> Iterator[Match]:
    yield Match(port, eth_type=ETH_ARP)
    for kind in (_NEIGHBOUR_SOLICITATION, _NEIGHBOUR_ADVERTISEMENT):
        yield Match(port, eth_type=ETH_IP[6], proto=PROTOCOLS["icmpv6"], icmpv6_type=kind)


def _tapped_local_to_local(domain: DomainConfig, copies: tuple[int, ...]) -> Iterator[Entry]:
    """Yield the entries that send tapped traffic between local hosts to the default group.

    Such a packet matches two pieces, so its answer might otherwise reach another group.
    """
    for version in ETH_IP:
        family = [prefix for prefix in domain.prefixes if prefix.version == version]
        prefixes: list[IPNetwork] = list(collapse_addresses(family))  # type: ignore[type-var]
        for port, src, dst in product(_onward(domain), prefixes, prefixes):
            yield Entry(Band.LOCAL, Match(port, src=src, dst=dst), copies)


def _from_sensors(domain: DomainConfig) -> Iterator[Entry]:
    """Yield the entries that drop what sensors send, in a domain that takes any port."""
    if domain.takes_any_port:
        for _, port in domain.ports():
            yield Entry(Band.LOCAL + ABOVE_EVERY_PREFIX, Match(port), ())


def _broadcasts_from_wan(domain: DomainConfig, copies: tuple[int, ...]) -> Iterator[Entry]:
    """Yield the entries that send a subnet's broadcasts to every LAN port, not just to one."""
    if len(domain.lan) > 1:
        for prefix in domain.prefixes:
            match = Match(domain.wan_port, multicast=True, dst=prefix)
            yield Entry(Band.LOCAL + prefix.prefixlen, match, (*domain.lan_ports, *copies))


def out_of_firewall(domain: DomainConfig, firewall: Firewall) -> Iterator[Entry]:
    """Yield the entries for traffic that has passed a firewall."""
    assert domain.wan_port is not None
    inside = firewall.lan_port
    yield Entry(Band.CATCH_ALL, Match(firewall.wan_port), (domain.wan_port,))
    yield Entry(Band.CATCH_ALL, Match(inside), domain.lan_ports)
    if len(domain.lan) > 1:
        for lan in domain.lan:
            for prefix in lan.prefixes:
                match = Match(inside, dst=prefix)
                yield Entry(Band.CATCH_ALL + prefix.prefixlen, match, (lan.port,))
        # A broadcast goes to every LAN port, whichever prefix its address lies in.
        match = Match(inside, multicast=True)
        yield Entry(Band.CATCH_ALL + ABOVE_EVERY_PREFIX, match, domain.lan_ports)
