"""The entries that carry out a shunt."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from spillway.api.messages import Action, Flow, Prefix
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
from spillway.model.shunt import End, Shunt, ends_of
from spillway.model.topology import DomainConfig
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
