"""The entries that carry a domain's traffic when no shunt applies."""

from collections.abc import Iterator

from spillway.config.network import Domain
from spillway.core.assignment import Assignment
from spillway.core.entries import ETH_ARP, ETH_IP, PROTOCOLS, Band, Entry, Match

_NEIGHBOUR_SOLICITATION, _NEIGHBOUR_ADVERTISEMENT = 135, 136
_ABOVE_EVERY_PREFIX = 200


def default_entries(domain: Domain, assignment: Assignment) -> list[Entry]:
    return [
        *_local_to_local(domain),
        *_assigned(domain, assignment),
        *_into_firewall(domain),
        *_out_of_firewall(domain),
    ]


def _local_to_local(domain: Domain) -> Iterator[Entry]:
    copies = domain.sensor_ports()
    for port in domain.lan_ports:
        others = [lan for lan in domain.lan if lan.port != port]
        for lan in others:
            for prefix in lan.prefixes:
                match = Match(port, dst=prefix)
                yield Entry(Band.LOCAL + prefix.prefixlen, match, (lan.port, *copies))
        if others:
            # The firewall never sends a frame back out of the side it came in on, so hosts
            # behind different LAN ports would not find each other through it.
            everywhere = (domain.firewall.lan_port, *(lan.port for lan in others))
            yield from (Entry(Band.LOCAL, match, everywhere) for match in _address_lookups(port))


def _address_lookups(port: int) -> Iterator[Match]:
    yield Match(port, eth_type=ETH_ARP)
    for kind in (_NEIGHBOUR_SOLICITATION, _NEIGHBOUR_ADVERTISEMENT):
        yield Match(port, eth_type=ETH_IP[6], proto=PROTOCOLS["icmpv6"], icmpv6_type=kind)


def _assigned(domain: Domain, assignment: Assignment) -> Iterator[Entry]:
    """Copy each direction where it enters, by its local address, so both reach one group."""
    firewall = domain.firewall
    for prefix, group in assignment.pieces:
        priority, copies = Band.ASSIGNMENT + prefix.prefixlen, domain.sensor_ports(group)
        for port in domain.lan_ports:
            yield Entry(priority, Match(port, src=prefix), (firewall.lan_port, *copies))
        yield Entry(priority, Match(domain.wan_port, dst=prefix), (firewall.wan_port, *copies))


def _into_firewall(domain: Domain) -> Iterator[Entry]:
    for port in domain.lan_ports:
        yield Entry(Band.CATCH_ALL, Match(port), (domain.firewall.lan_port,))
    yield Entry(Band.CATCH_ALL, Match(domain.wan_port), (domain.firewall.wan_port,))


def _out_of_firewall(domain: Domain) -> Iterator[Entry]:
    inside = domain.firewall.lan_port
    yield Entry(Band.CATCH_ALL, Match(domain.firewall.wan_port), (domain.wan_port,))
    yield Entry(Band.CATCH_ALL, Match(inside), domain.lan_ports)
    if len(domain.lan) > 1:
        for lan in domain.lan:
            for prefix in lan.prefixes:
                match = Match(inside, dst=prefix)
                yield Entry(Band.CATCH_ALL + prefix.prefixlen, match, (lan.port,))
        # A subnet's broadcast address lies in one prefix, but is meant for every port.
        match = Match(inside, multicast=True)
        yield Entry(Band.CATCH_ALL + _ABOVE_EVERY_PREFIX, match, domain.lan_ports)
