"""A shunt, and the entries that make it happen."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from ipaddress import ip_network
from typing import NamedTuple

from spillway.api.messages import Action, Flow, Prefix, ShuntRequest
from spillway.api.values import IPAddress
from spillway.config.network import Domain
from spillway.core.entries import (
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

_DATA = Flags(ACK, ACK | SYN | FIN | RST)
_NO_SYN = Flags(0, SYN)
_ABOVE_EVERY_PREFIX = 200
_ABOVE_EVERY_FLOW = 100
_BLOCKED_FRAGMENTS = _ABOVE_EVERY_PREFIX + _ABOVE_EVERY_FLOW


class Key(NamedTuple):
    """Ids are scoped to the client that chose them."""

    client: str
    id: str

    def __str__(self) -> str:
        return f"{self.client}/{self.id}"


@dataclass(frozen=True)
class Shunt:
    key: Key
    request: ShuntRequest
    domain: str
    # Fixed at install, so that the sensor that saw a connection open also sees it close.
    sensor_group: str | None
    requested_at: float
    # Seconds from `requested_at`; None for a permanent block.
    lifetime: float | None
    idle_timeout: float | None
    installed_at: float | None = None


class End(NamedTuple):
    host: IPAddress
    port: int | None


def ends_of(flow: Flow, domain: Domain) -> tuple[End, End]:
    """A flow's two ends, a local one first."""
    orig, resp = End(flow.orig_h, flow.orig_p), End(flow.resp_h, flow.resp_p)
    return (resp, orig) if domain.lan_port_of(orig.host) is None else (orig, resp)


def shunt_entries(
    request: ShuntRequest, domain: Domain, sensor_group: str | None, *, tcp_flags: bool
) -> tuple[Entry, ...]:
    """The entries of a request that `limits.admit` has passed."""
    if request.action is Action.BLOCK or isinstance(request.match, Prefix):
        return tuple(_block(request.match, domain))
    copies = domain.sensor_ports(sensor_group)
    return tuple(_pass(request, request.match, domain, copies, tcp_flags))


def _one_way(in_port: int, flow: Flow, src: End, dst: End) -> Match:
    return Match(
        in_port,
        src=ip_network(src.host),
        dst=ip_network(dst.host),
        proto=PROTOCOLS[flow.proto] if flow.proto else None,
        src_port=src.port,
        dst_port=dst.port,
    )


def _narrowness(local: End, remote: End) -> int:
    # The two ports weigh differently: OpenFlow leaves a tie between overlapping matches undefined.
    return (local.port is not None) + 2 * (remote.port is not None)


def _block(what: Flow | Prefix, domain: Domain) -> Iterator[Entry]:
    """Drop at every way into the domain, and in no other domain on the same switch."""
    for port in (*domain.lan_ports, domain.wan_port):
        if isinstance(what, Prefix):
            rank = what.prefix.prefixlen
            matches = Match(port, src=what.prefix), Match(port, dst=what.prefix)
        else:
            local, remote = ends_of(what, domain)
            rank = _ABOVE_EVERY_PREFIX + (what.proto is not None) + _narrowness(local, remote)
            matches = _one_way(port, what, local, remote), _one_way(port, what, remote, local)
        direction = Direction.IN if port == domain.wan_port else Direction.OUT
        for match in matches:
            yield Entry(Band.BLOCK + rank, match, (), direction)
            if match.src_port or match.dst_port:
                # A fragment shows no ports, so all between the two hosts have to go.
                fragments = replace(match, src_port=0, dst_port=0)
                yield Entry(Band.BLOCK + _BLOCKED_FRAGMENTS, fragments, (), direction)


def _pass(
    request: ShuntRequest, flow: Flow, domain: Domain, copies: tuple[int, ...], tcp_flags: bool
) -> Iterator[Entry]:
    """A bypass or a whitelist. They differ only in their band and in the next hop."""
    local, remote = ends_of(flow, domain)
    lan, wan = domain.lan_port_of(local.host), domain.wan_port
    assert lan is not None
    whitelist = request.action is Action.WHITELIST
    band = Band.WHITELIST if whitelist else Band.MIRRORED_BYPASS if request.mirror else Band.BYPASS
    priority = band + 2 * _narrowness(local, remote)

    for direction, match, direct, firewall in (
        (Direction.OUT, _one_way(lan, flow, local, remote), wan, domain.firewall.lan_port),
        (Direction.IN, _one_way(wan, flow, remote, local), lan, domain.firewall.wan_port),
    ):
        hop = firewall if whitelist else direct
        data = (hop, *copies) if request.mirror else (hop,)
        if flow.proto == "tcp" and tcp_flags:
            # A SYN matches neither entry: it takes the default path, where it can be refused.
            yield Entry(priority + 1, replace(match, tcp_flags=_DATA), data, direction)
            yield Entry(priority, replace(match, tcp_flags=_NO_SYN), (hop, *copies), direction)
        else:
            yield Entry(priority, match, data, direction)
        if flow.open_ports == 2:
            # Fragments read as port 0 with no flags, and would otherwise match the above.
            fragments = replace(match, src_port=0, dst_port=0)
            yield Entry(band + _ABOVE_EVERY_FLOW, fragments, (firewall, *copies))
