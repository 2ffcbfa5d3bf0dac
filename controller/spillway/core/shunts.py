"""A shunt, and the entries that make it happen."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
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
    host_prefix,
)
from spillway.core.inlets import inlets, inlets_of_host

DATA = Flags(ACK, ACK | SYN | FIN | RST)
NO_SYN = Flags(0, SYN)
_ABOVE_EVERY_PREFIX = 200
_ABOVE_EVERY_FLOW = 100
# A guard ranks this far above the entries that it covers, and below the fragments' entries.
_GUARD = 50
_BLOCKED_FRAGMENTS = _ABOVE_EVERY_PREFIX + _ABOVE_EVERY_FLOW


class Key(NamedTuple):
    """Ids are scoped to the client that chose them."""

    client: str
    id: str

    def __str__(self) -> str:
        return f"{self.client}/{self.id}"


class Uptime(NamedTuple):
    """A reading of the monotonic clock, which means something only within one boot of the host."""

    boot: str
    seconds: float


@dataclass(frozen=True)
class Shunt:
    key: Key
    request: ShuntRequest
    domain: str
    # The group that saw the connection open also sees it close, unless it goes out of service.
    sensor_group: str | None
    requested_at: float
    # Seconds from `requested_at`; None for a permanent block.
    lifetime: float | None
    idle_timeout: float | None
    installed_at: float | None = None
    # A bypass that became a whitelist, for want of a firewall. It stays one if a firewall comes.
    downgraded: bool = False
    # Its domain was observe-only, so it was recorded and never installed.
    observed: bool = False
    # `requested_at`, by a clock that cannot be stepped.
    requested_uptime: Uptime | None = None

    @property
    def action(self) -> Action:
        return Action.WHITELIST if self.downgraded else self.request.action

    @property
    def watched_hosts(self) -> list[IPAddress]:
        """The ends of the control channel that it rests on, if a sensor reads one for it."""
        request = self.request
        if not request.watched or request.feed or isinstance(request.match, Prefix):
            return []
        return request.watched_hosts or [request.match.orig_h, request.match.resp_h]


class End(NamedTuple):
    host: IPAddress
    port: int | None


def ends_of(flow: Flow, domain: Domain) -> tuple[End, End]:
    """A flow's two ends, a local one first."""
    orig, resp = End(flow.orig_h, flow.orig_p), End(flow.resp_h, flow.resp_p)
    return (orig, resp) if domain.is_local(orig.host) else (resp, orig)


def action_in(domain: Domain, asked: Action) -> Action:
    """Where there is no firewall to skip, a bypass is a whitelist."""
    return Action.WHITELIST if asked is Action.BYPASS and not domain.firewalls else asked


def shunt_entries(shunt: Shunt, domain: Domain, *, tcp_flags: bool) -> tuple[Entry, ...]:
    """The entries of a shunt whose request `limits.admit` has passed."""
    match = shunt.request.match
    if shunt.action is Action.BLOCK or isinstance(match, Prefix):
        return tuple(_block(match, domain))
    return tuple(_pass(shunt, match, domain, tcp_flags))


def guard_of(entry: Entry) -> Entry | None:
    """The entry that keeps a bypass's or a whitelist's packets on the default path.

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


def _block(what: Flow | Prefix, domain: Domain) -> Iterator[Entry]:
    """Drop at every way into the domain, and in no other domain on the same switch."""
    for port, direction, _, _ in inlets(domain):
        if isinstance(what, Prefix):
            rank = what.prefix.prefixlen
            matches = Match(port, src=what.prefix), Match(port, dst=what.prefix)
        else:
            local, remote = ends_of(what, domain)
            rank = _ABOVE_EVERY_PREFIX + (what.proto is not None) + _narrowness(local, remote)
            matches = _one_way(port, what, local, remote), _one_way(port, what, remote, local)
        for match in matches:
            yield Entry(Band.BLOCK + rank, match, (), direction)
            if match.src_port or match.dst_port:
                # A fragment shows no ports, so all between the two hosts have to go.
                fragments = replace(match, src_port=0, dst_port=0)
                yield Entry(Band.BLOCK + _BLOCKED_FRAGMENTS, fragments, (), direction)


def _pass(shunt: Shunt, flow: Flow, domain: Domain, tcp_flags: bool) -> Iterator[Entry]:
    """A bypass or a whitelist. They differ only in their band and in the next hop."""
    local, remote = ends_of(flow, domain)
    mirror, whitelist = shunt.request.mirror, shunt.action is Action.WHITELIST
    band = Band.WHITELIST if whitelist else Band.MIRRORED_BYPASS if mirror else Band.BYPASS
    priority = band + 2 * _narrowness(local, remote)
    copies = domain.sensor_ports(shunt.sensor_group)

    for port, direction, onward, direct in inlets_of_host(domain, local.host):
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
            # Fragments read as port 0 with no flags, and would otherwise match the above.
            fragments = replace(match(), src_port=0, dst_port=0)
            yield Entry(band + _ABOVE_EVERY_FLOW, fragments, usual)
