"""Learn what a firewall does to packets, by pairing copies of them as they go in and come out.

There is no I/O and no clock here. A next hop comes only from a frame that has left the firewall,
or from the config.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from spillway.api.status import Mismatch, MismatchCode
from spillway.api.values import IPAddress
from spillway.model.links import ONLY_LINK, Direction, Link, Side
from spillway.model.topology import DomainConfig
from spillway.util.recent import Recent

MAX_HOST_PAIRS = MAX_CONNECTIONS = 65_536
MAX_UNPAIRED_COPIES = 4096
MAX_NEXT_HOPS_SHOWN = 256
# The two copies of one packet arrive within this many seconds.
_PAIRING_TIME = 1.0
# Copies on the same ports after this long a silence are taken to be of a new connection.
_CONNECTION_MEMORY = 60.0
# A host has a choice of next hops if another was used this shortly before the latest.
_CHOICE_MEMORY = 600.0


class Frame(NamedTuple):
    """The headers of a TCP or UDP packet that a switch has copied to the controller."""

    dst_mac: str
    src_mac: str
    vlan: int
    proto: str
    src: IPAddress
    src_port: int
    dst: IPAddress
    dst_port: int
    is_syn: bool
    # These bytes tell the packet from others: TCP's sequence numbers, or UDP's length and checksum.
    serial: bytes


class Connection(NamedTuple):
    proto: str | None
    local: IPAddress
    local_port: int | None
    remote: IPAddress
    remote_port: int | None


class Ingress(NamedTuple):
    """Where packets of one direction enter the border."""

    switch: str
    side: Side
    direction: Direction


class Crossing(NamedTuple):
    """What a routing firewall does with packets from one ingress. A bypass does the same."""

    ingress: Ingress
    # The packets are addressed to this MAC address, which may be a virtual one.
    firewall_mac: str
    # They leave the border here, with these two addresses.
    egress: Side
    source_mac: str
    next_hop_mac: str


Crossings = dict[Ingress, Crossing]


class NextHop(NamedTuple):
    link: str
    direction: Direction
    mac: str


class _Copy(NamedTuple):
    link: Link
    going_in: bool
    frame: Frame
    at: float


@dataclass(slots=True)
class Observed:
    """What has been seen of one connection."""

    at: float
    # Each direction that has been seen, and whether that was on its way into the firewall.
    copies: set[tuple[Direction, bool]] = field(default_factory=set)
    crossed_at: dict[Direction, float] = field(default_factory=dict)
    # Why a bypass would break the connection, if it would.
    fault: str | None = None

    def has_crossed_since(self, moment: float) -> bool:
        return len(self.crossed_at) == 2 and min(self.crossed_at.values()) >= moment

    @property
    def seems_translated(self) -> bool:
        """Whether its addresses occur on the inside alone. Copies on their way may disprove it."""
        return self.copies == {(Direction.OUT, True), (Direction.IN, False)}


class FirewallObserver:
    """What one domain's firewall has been seen to do. Each table forgets its oldest rows first."""

    def __init__(self, domain: DomainConfig) -> None:
        self.domain = domain
        self.connections = Recent[Connection, Observed](MAX_CONNECTIONS)
        # When each next hop was last used.
        self.next_hops = Recent[NextHop, float](MAX_NEXT_HOPS_SHOWN)
        # When each link was last seen at work, and how that disagreed with the config, if it did.
        self.verdicts: dict[str, tuple[float, Mismatch | None]] = {}
        self.outdated_next_hops: dict[tuple[str, Direction], Mismatch] = {}
        self._unpaired = Recent[tuple[Connection, Direction, bytes], _Copy](MAX_UNPAIRED_COPIES)
        self._pairs = Recent[tuple[IPAddress, IPAddress], Crossings](MAX_HOST_PAIRS)
        # For each local host and ingress, when each of its latest two crossings was seen.
        self._hosts = Recent[IPAddress, dict[Ingress, Recent[Crossing, float]]](MAX_HOST_PAIRS)

    @property
    def mismatch(self) -> Mismatch | None:
        """A disagreement with the config that rules out every bypass."""
        return next((found for _, found in self.verdicts.values() if found), None)

    def see(self, switch: str, port: int, frame: Frame, now: float) -> Connection | None:
        """Take in a copy. Return its connection, or None if it is not this domain's."""
        if (outward := self.domain.is_local(frame.src)) == self.domain.is_local(frame.dst):
            return None
        src, dst = (frame.src, frame.src_port), (frame.dst, frame.dst_port)
        direction, (local, remote) = (
            (Direction.OUT, (src, dst)) if outward else (Direction.IN, (dst, src))
        )
        connection = Connection(frame.proto, *local, *remote)
        if (copy := self._locate(switch, port, frame, direction, connection.local, now)) is None:
            return None
        observed = self.connections.get(connection)
        if observed is None or now - observed.at > _CONNECTION_MEMORY:
            observed = Observed(now)
        observed.at = now
        observed.copies.add((direction, copy.going_in))
        self.connections.put(connection, observed)
        # A SYN is paired whatever its sequence number, since a firewall may change that.
        packet = connection, direction, b"" if frame.is_syn else frame.serial
        other = self._unpaired.pop(packet, None)
        if other is None or other.going_in == copy.going_in or now - other.at > _PAIRING_TIME:
            self._unpaired.put(packet, copy)
        else:
            before, after = (copy, other) if copy.going_in else (other, copy)
            observed.crossed_at[direction] = now
            observed.fault = self._compare(connection, direction, before, after) or observed.fault
        return connection

    def seen_between(self, local: IPAddress, remote: IPAddress) -> Crossings:
        return self._pairs.get((local, remote), {})

    def best_guess(self, local: IPAddress, remote: IPAddress | None) -> Crossings:
        """Return the crossings for two hosts, or for one with any peer. What was seen wins."""
        found = self._configured(local, remote)
        for ingress, seen in self._hosts.get(local, {}).items():
            *earlier, (latest, at) = seen.items()
            if all(at - other_at > _CHOICE_MEMORY for _, other_at in earlier):
                found[ingress] = latest
        return found if remote is None else found | self.seen_between(local, remote)

    def why_unknown(self, local: IPAddress, crossings: Iterable[Crossing]) -> str | None:
        """Return why these crossings do not make a bypass, unless they cover both directions."""
        known = {crossing.ingress.direction for crossing in crossings}
        for direction in (each for each in Direction if each not in known):
            way = f"from {local}" if direction is Direction.OUT else f"to {local}"
            if any(ingress.direction is direction for ingress in self._hosts.get(local, {})):
                return f"the firewall has several next hops for traffic {way}; this one is unknown"
            return f"the firewall's next hop for traffic {way} is unknown; a TCP handshake shows it"
        return None

    def _locate(
        self,
        switch: str,
        port: int,
        frame: Frame,
        direction: Direction,
        local: IPAddress,
        now: float,
    ) -> _Copy | None:
        for link in self.domain.cabling:
            way_out = link.outside if direction is Direction.OUT else link.inside
            if link.switch == switch and way_out:
                if _ends(link, direction, local)[0].has(port, frame.vlan):
                    return _Copy(link, True, frame, now)
                if way_out.has(port, frame.vlan):
                    return _Copy(link, False, frame, now)
        return None

    def _compare(
        self, connection: Connection, direction: Direction, before: _Copy, after: _Copy
    ) -> str | None:
        """Learn from one packet's two copies. Return why its connection cannot be bypassed."""
        now, local = max(before.at, after.at), connection.local
        # Links may share their LAN, so the WAN's end says which one the packet took.
        link = after.link if direction is Direction.OUT else before.link
        self.verdicts[link.name] = now, (mismatch := _mismatch(link, before, after))
        if mismatch or not link.router:
            return None
        if before.link.switch != after.link.switch:
            return (
                f"the firewall takes it from switch {before.link.switch} to switch "
                f"{after.link.switch}, which a bypass cannot do"
            )
        crossing = Crossing(
            Ingress(link.switch, _ends(before.link, direction, local)[0], direction),
            before.frame.dst_mac,
            _ends(after.link, direction, local)[1],
            after.frame.src_mac,
            after.frame.dst_mac,
        )
        self._learn(local, connection.remote, crossing, now)
        self.next_hops.put(NextHop(after.link.name, direction, crossing.next_hop_mac), now)
        self._check_config(link, connection, crossing)
        if before.frame.serial != after.frame.serial:
            return "the firewall changes its TCP sequence numbers; turn that off for transfer nodes"
        return None

    def _learn(self, local: IPAddress, remote: IPAddress, crossing: Crossing, now: float) -> None:
        pair, host = self.seen_between(local, remote), self._hosts.get(local, {})
        choices = host.setdefault(crossing.ingress, Recent(2))
        if earlier := pair.get(crossing.ingress):
            # The same peer has another next hop now, so the old one is gone and is no choice.
            choices.pop(earlier, None)
        choices.put(crossing, now)
        self._pairs.put((local, remote), pair | {crossing.ingress: crossing})
        self._hosts.put(local, host)

    def _check_config(self, link: Link, connection: Connection, seen: Crossing) -> None:
        direction = seen.ingress.direction
        if configured := self._configured(connection.local, connection.remote).get(seen.ingress):
            self.outdated_next_hops.pop((link.name, direction), None)
            if (configured.firewall_mac, configured.next_hop_mac) != (
                seen.firewall_mac,
                seen.next_hop_mac,
            ):
                host = connection.remote if direction is Direction.OUT else connection.local
                text = (
                    f"{_firewall_of(link)} takes traffic for {host} at {seen.firewall_mac} and "
                    f"sends it to {seen.next_hop_mac}, but the config says "
                    f"{configured.firewall_mac} and {configured.next_hop_mac}"
                )
                self.outdated_next_hops[link.name, direction] = Mismatch(
                    link=link.name, code=MismatchCode.NEXT_HOP, text=text
                )

    def _configured(self, local: IPAddress, remote: IPAddress | None) -> Crossings:
        """Return each ingress's crossing by the longest prefix. A tie decides nothing."""
        choices: dict[Ingress, dict[int, set[Crossing]]] = {}
        for length, crossing in self._routes(local, remote):
            choices.setdefault(crossing.ingress, {}).setdefault(length, set()).add(crossing)
        longest = (by_length[max(by_length)] for by_length in choices.values())
        return {one.ingress: one for one, *others in longest if not others}

    def _routes(self, local: IPAddress, remote: IPAddress | None) -> Iterator[tuple[int, Crossing]]:
        for link in self.domain.cabling:
            if not (router := link.router) or not router.lan_mac or not router.wan_mac:
                continue
            lan, wan = _ends(link, Direction.OUT, local)
            for prefix, mac in router.next_hops.items():
                if self.domain.covers(prefix):
                    if local in prefix:
                        way = Ingress(link.switch, wan, Direction.IN)
                        yield (
                            prefix.prefixlen,
                            Crossing(way, router.wan_mac, lan, router.lan_mac, mac),
                        )
                elif prefix.version == local.version and (remote is None or remote in prefix):
                    # For any peer all prefixes rank alike, so that they must agree.
                    length = 0 if remote is None else prefix.prefixlen
                    way = Ingress(link.switch, lan, Direction.OUT)
                    yield length, Crossing(way, router.lan_mac, wan, router.wan_mac, mac)


def usable(
    crossings: Iterable[Crossing], domain: DomainConfig, local: IPAddress, vlan: int | None = None
) -> tuple[Crossing, ...]:
    """Return the crossings that fit this config, for a match on this local host and VLAN."""

    def fits(crossing: Crossing) -> bool:
        switch, side, direction = crossing.ingress
        links = [link for link in domain.cabling if link.router and link.switch == switch]
        return any(
            _ends(link, direction, local)[0] == side and link.carries(vlan, local) for link in links
        ) and any(_ends(link, direction, local)[1] == crossing.egress for link in links)

    return tuple(filter(fits, crossings))


def _ends(link: Link, direction: Direction, local: IPAddress) -> tuple[Side, Side]:
    """Return where a local host's packets enter a link, and where they leave it."""
    lan = link.lan_of(local)
    assert lan is not None
    return (lan, link.wan) if direction is Direction.OUT else (link.wan, lan)


def _firewall_of(link: Link) -> str:
    return "the firewall" if link.name == ONLY_LINK else f"the firewall of link {link.name}"


def _mismatch(link: Link, before: _Copy, after: _Copy) -> Mismatch | None:
    came, went = before.frame, after.frame
    routes = (came.dst_mac, came.src_mac) != (went.dst_mac, went.src_mac)
    if routes and not link.router:
        code = MismatchCode.ROUTES
        what = "routes, but the config says that it bridges; set routed = true"
    elif link.router and not routes:
        code = MismatchCode.BRIDGES
        what = "bridges, but the config says that it routes; delete routed = true"
    elif not routes and before.link.name != after.link.name:
        code = MismatchCode.CABLING
        what = f"bridges link {before.link.name} to link {after.link.name}; check their ports"
    elif link.is_transparent and came.vlan != went.vlan:
        code = MismatchCode.RETAGS
        old, new = (f"VLAN {vlan}" if vlan else "untagged" for vlan in (came.vlan, went.vlan))
        what = f"changes frames from {old} to {new}, but the config names no VLAN; name them"
    else:
        return None
    return Mismatch(link=link.name, code=code, text=f"{_firewall_of(link)} {what}")
