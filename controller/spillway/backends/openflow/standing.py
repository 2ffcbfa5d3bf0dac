"""The entries of standing bypasses.

They rank below local-to-local traffic and below every shunt. Fragments read as port 0, which
no range contains, so they take the default path.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from ipaddress import collapse_addresses, ip_network
from typing import NamedTuple

from spillway.api.values import IPAddress, IPNetwork
from spillway.backends.openflow.default_paths import ingress_paths_of_host
from spillway.backends.openflow.entries import PROTOCOLS, Band, Direction, Entry, Match
from spillway.backends.openflow.shunt_entries import DATA, NO_SYN
from spillway.model.capabilities import Capabilities
from spillway.model.standing import StandingBypass
from spillway.model.topology import NOT_ROUTED, DomainConfig, SwitchConfig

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


def pass_entries(
    bypass: StandingBypass, domain: DomainConfig, switch: Capabilities, group: str | None
) -> Iterator[Entry]:
    if lets_syns_in(bypass, domain, switch):
        return
    for ports in cover(bypass.ranges, masks=switch.port_masks):
        yield from _pass(bypass, ports, domain, switch, domain.sensor_ports(group))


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
        count += matches * len([*_pass(bypass, Ports(1, None), domain, able, ())])
    return count


def _never_peers(host: IPAddress, domain: DomainConfig) -> list[IPNetwork]:
    prefixes = (*domain.prefixes, *domain.never_bypass, *NOT_ROUTED)
    family = [prefix for prefix in prefixes if prefix.version == host.version]
    return list(collapse_addresses(family))  # type: ignore[type-var]


def _pass(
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
