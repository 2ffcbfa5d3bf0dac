"""A model of a switch and the firewall beside it, to push packets through."""

from dataclasses import dataclass, replace
from ipaddress import IPv4Address, IPv6Address

from spillway.core.assignment import Coverage, even_split
from spillway.core.default_paths import default_entries
from spillway.core.entries import ACK
from spillway.core.shunts import Key, Shunt, action_in, shunt_entries
from spillway.core.standing import guard_entries, pass_entries
from spillway.live import homed

TCP, UDP, ICMPV6, IPV6_FRAGMENT = 6, 17, 58, 44


@dataclass(frozen=True)
class Packet:
    in_port: int
    # For a frame that is not IP.
    eth_type: int | None = None
    src: IPv4Address | IPv6Address | None = None
    dst: IPv4Address | IPv6Address | None = None
    proto: int = TCP
    src_port: int = 40000
    dst_port: int = 50000
    flags: int = ACK
    icmp_type: int = 1
    fragment: str | None = None
    multicast: bool = False
    vlan: int | None = None

    def answer(self, in_port):
        return replace(
            self,
            in_port=in_port,
            src=self.dst,
            dst=self.src,
            src_port=self.dst_port,
            dst_port=self.src_port,
        )

    def as_read(self):
        """What Open vSwitch reads from it: no ports in a fragment, and no flags in a later one."""
        if self.src is None:
            return self
        read = replace(self, eth_type=0x0800 if self.src.version == 4 else 0x86DD)
        if self.fragment:
            read = replace(read, src_port=0, dst_port=0, icmp_type=0)
        if self.fragment == "later":
            read = replace(
                read, flags=0, proto=IPV6_FRAGMENT if self.src.version == 6 else self.proto
            )
        return read


def matches(match, packet):
    exact = (
        (match.in_port, packet.in_port),
        (match.multicast, packet.multicast),
        (match.eth_type, packet.eth_type),
        (match.proto, packet.proto),
        (match.src_port, packet.src_port & (match.src_port_mask or 0xFFFF)),
        (match.dst_port, packet.dst_port & (match.dst_port_mask or 0xFFFF)),
        (match.icmpv6_type, packet.icmp_type),
    )
    return (
        all(wanted is None or wanted == actual for wanted, actual in exact)
        and (match.src is None or packet.src in match.src)
        and (match.dst is None or packet.dst in match.dst)
        and (
            match.tcp_flags is None or packet.flags & match.tcp_flags.mask == match.tcp_flags.value
        )
    )


def outputs(entries, packet):
    """The ports that one pass through the table sends a packet to."""
    read = packet.as_read()
    hits = [entry for entry in entries if matches(entry.match, read)]
    assert hits, f"no entry matches {packet}"
    top = max(entry.priority for entry in hits)
    choices = {entry.outputs for entry in hits if entry.priority == top}
    assert len(choices) == 1, f"entries of one priority disagree on {packet}"
    ports = choices.pop()
    assert packet.in_port not in ports, "a switch does not send a packet back where it came from"
    assert len(set(ports)) == len(ports)
    return set(ports)


@dataclass(frozen=True)
class Fate:
    # LAN and WAN ports.
    exits: frozenset[int]
    sensors: frozenset[int]
    firewalled: bool


def fate(entries, domain, packet):
    """Follow a packet through the switch and a firewall that lets everything pass."""
    across = {}
    if domain.firewall:
        inside, outside = domain.firewall.lan_port, domain.firewall.wan_port
        across = {inside: outside, outside: inside}
    edges = {*domain.lan_ports, domain.wan_port}
    ports = outputs(entries, packet)
    firewalled = bool(ports & across.keys())
    for side in ports & across.keys():
        onward = outputs(entries, replace(packet, in_port=across[side]))
        assert onward <= edges, f"{packet} loops, or is copied twice"
        assert not onward & ports, f"{packet} is delivered twice"
        ports = ports - {side} | onward
    assert ports <= {port for _, port in domain.ports()}, f"{packet} leaves its domain"
    return Fate(frozenset(ports & edges), frozenset(ports - edges), firewalled)


def first_coverage(domain):
    return Coverage(even_split(domain), domain.default_group or min(domain.sensor_groups))


def table_of(config, requests=(), domain_name="campus"):
    """The entries of every domain, and those of some shunts in one."""
    entries = [e for d in config.domains.values() for e in default_entries(d, first_coverage(d))]
    domain = config.domains[domain_name]
    for bypass in domain.standing_bypasses.values():
        group = even_split(domain).group_of(bypass.host)
        entries += guard_entries(bypass.host, domain, group)
        entries += pass_entries(bypass, domain, config.switches[domain.switch], group)
    for request in requests:
        downgraded = action_in(domain, request.action) is not request.action
        shunt = Shunt(Key("c", "1"), request, domain_name, None, 0, 1, 1, downgraded=downgraded)
        flags = config.switches[domain.switch].tcp_flags
        entries += shunt_entries(homed(shunt, domain, even_split(domain)), domain, tcp_flags=flags)
    return entries
