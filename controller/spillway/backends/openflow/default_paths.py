"""The ways into a domain. They are all that tells one mode from another."""

from collections.abc import Iterator
from ipaddress import collapse_addresses
from itertools import product
from typing import NamedTuple

from spillway.api.values import IPAddress, IPNetwork
from spillway.backends.openflow.entries import (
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


class IngressPath(NamedTuple):
    # None for any port.
    port: int | None
    direction: Direction
    # The next hop, by default and around the firewall. A passive domain has neither.
    onward: tuple[Output, ...] = ()
    direct: tuple[int, ...] = ()


def ingress_paths(domain: DomainConfig, host: IPAddress | None = None) -> list[IngressPath]:
    """With `host`, what heads for the LAN goes to that local host's port alone."""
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
    """Those that a local host's own traffic takes. From another LAN port, its address is forged."""
    own = domain.lan_port_of(host)
    return [
        i for i in ingress_paths(domain, host) if i.port == own or i.port not in domain.lan_ports
    ]


_NEIGHBOUR_SOLICITATION, _NEIGHBOUR_ADVERTISEMENT = 135, 136
_ABOVE_EVERY_PREFIX = 200


def default_entries(domain: DomainConfig, coverage: Coverage) -> list[Entry]:
    pieces = coverage.assignment.pieces
    return [
        *fixed_entries(domain, coverage.default_group),
        *(entry for piece in pieces for entry in piece_entries(domain, piece)),
    ]


def most_entries(domain: DomainConfig) -> int:
    """How many default entries there can be, with the balancer's budget used up."""
    adaptive = domain.balancer.adaptive and domain.sensor_groups
    pieces = domain.budget if adaptive else len(even_split(domain).pieces) + 1
    pieces += len(domain.slots)
    return len(fixed_entries(domain, NO_GROUP)) + pieces * len(ingress_paths(domain))


def piece_entries(domain: DomainConfig, piece: Piece) -> Iterator[Entry]:
    """Copy each direction where it enters, by its local address, so both reach one group."""
    copies = domain.sensor_ports(piece.group)
    for cell in cells(domain, piece.prefix):
        for port, direction, onward, _ in ingress_paths(domain, cell.network_address):
            match = Match(port, src=cell) if direction is Direction.OUT else Match(port, dst=cell)
            yield Entry(Band.ASSIGNMENT + cell.prefixlen, match, (*onward, *copies))


def fixed_entries(domain: DomainConfig, default_group: str) -> list[Entry]:
    """Those that do not depend on the assignment."""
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
    """IP traffic that no piece takes."""
    copies = domain.sensor_ports(default_group)
    return [
        Entry(Band.CATCH_ALL + 1, Match(port, eth_type=eth_type), (*hop, *copies))
        for port, hop in _onward(domain).items()
        for eth_type in ETH_IP.values()
    ]


def _onward(domain: DomainConfig) -> dict[int | None, tuple[Output, ...]]:
    return {inlet.port: inlet.onward for inlet in ingress_paths(domain)}


def _local_to_local(domain: DomainConfig, copies: tuple[int, ...]) -> Iterator[Entry]:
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
    """On a tap such a packet matches two pieces, and its answer might pick the other."""
    for version in ETH_IP:
        family = [prefix for prefix in domain.prefixes if prefix.version == version]
        prefixes: list[IPNetwork] = list(collapse_addresses(family))  # type: ignore[type-var]
        for port, src, dst in product(_onward(domain), prefixes, prefixes):
            yield Entry(Band.LOCAL, Match(port, src=src, dst=dst), copies)


def _from_sensors(domain: DomainConfig) -> Iterator[Entry]:
    if domain.takes_any_port:
        for _, port in domain.ports():
            yield Entry(Band.LOCAL + _ABOVE_EVERY_PREFIX, Match(port), ())


def _broadcasts_from_wan(domain: DomainConfig, copies: tuple[int, ...]) -> Iterator[Entry]:
    """A subnet's broadcast address lies in one prefix, but is meant for every port."""
    if len(domain.lan) > 1:
        for prefix in domain.prefixes:
            match = Match(domain.wan_port, multicast=True, dst=prefix)
            yield Entry(Band.LOCAL + prefix.prefixlen, match, (*domain.lan_ports, *copies))


def out_of_firewall(domain: DomainConfig, firewall: Firewall) -> Iterator[Entry]:
    assert domain.wan_port is not None
    inside = firewall.lan_port
    yield Entry(Band.CATCH_ALL, Match(firewall.wan_port), (domain.wan_port,))
    yield Entry(Band.CATCH_ALL, Match(inside), domain.lan_ports)
    if len(domain.lan) > 1:
        for lan in domain.lan:
            for prefix in lan.prefixes:
                match = Match(inside, dst=prefix)
                yield Entry(Band.CATCH_ALL + prefix.prefixlen, match, (lan.port,))
        # As from the WAN, where there is no firewall: broadcasts are for every port.
        match = Match(inside, multicast=True)
        yield Entry(Band.CATCH_ALL + _ABOVE_EVERY_PREFIX, match, domain.lan_ports)
