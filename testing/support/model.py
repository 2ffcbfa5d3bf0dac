"""A model of a switch and the firewall beside it, to push packets through."""

from dataclasses import dataclass, replace

from spillway.api.messages import Action
from spillway.backends.openflow.default_paths import default_entries
from spillway.backends.openflow.shunt_entries import (
    exception_entries,
    shunt_entries,
    standing_entries,
)
from spillway.inspect import matching
from spillway.model.assignment import NO_GROUP, Coverage, even_split
from spillway.model.capabilities import Capabilities
from spillway.model.shunt import Key, Shunt, action_in, ends_of

TCP, UDP, ICMPV6 = 6, 17, 58


@dataclass(frozen=True)
class Packet(matching.Packet):
    src_port: int = 40000
    dst_port: int = 50000
    dst_mac: str = "02:00:00:00:00:02"
    src_mac: str = "02:00:00:00:00:01"
    seq: int = 1

    def answer(self, in_port):
        return replace(
            self,
            in_port=in_port,
            src=self.dst,
            dst=self.src,
            src_port=self.dst_port,
            dst_port=self.src_port,
        )


def lan_ports(domain):
    return [lan.port for lan in domain.lan]


def lan_port_of(domain, host):
    """Return the LAN port of a host in a domain with one link, or None if it is not local."""
    return next((lan.port for lan in domain.lan if any(host in p for p in lan.prefixes)), None)


def outputs(entries, packet):
    """Return the ports that one pass through the table sends a packet to."""
    read = packet.as_read()
    hits = [entry for entry in entries if matching.matches(entry.match, read)]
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
    # These are the LAN and WAN ports that the packet leaves by.
    exits: frozenset[int]
    sensors: frozenset[int]
    firewalled: bool


def fate(entries, domain, packet):
    """Follow a packet through the switch and a firewall that lets everything pass."""
    across = {}
    if domain.firewall:
        inside, outside = domain.firewall.lan_port, domain.firewall.wan_port
        across = {inside: outside, outside: inside}
    edges = {*lan_ports(domain), domain.wan_port}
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
    return Coverage(
        even_split(domain), domain.default_group or min(domain.sensor_groups, default=NO_GROUP)
    )


def table_of(config, requests=(), domain_name="campus"):
    """Return the default entries of every domain, and those of some shunts in one."""
    entries = [e for d in config.domains.values() for e in default_entries(d, first_coverage(d))]
    domain = config.domains[domain_name]
    able = Capabilities(port_masks=False).allowed_by(config.switches[domain.switch])
    for bypass in domain.standing_bypasses.values():
        group = even_split(domain).group_of(bypass.host)
        entries += exception_entries(bypass.host, domain, group)
        entries += standing_entries(bypass, domain, able, group)
    for request in requests:
        downgraded = action_in(domain, request.action) is not request.action
        shunt = Shunt(Key("c", "1"), request, domain_name, None, 0, 1, 1, downgraded=downgraded)
        if request.action is not Action.BLOCK:
            local = ends_of(request.match, domain)[0].host
            shunt = replace(shunt, sensor_group=even_split(domain).group_of(local))
        entries += shunt_entries(shunt, domain, tcp_flags=able.tcp_flags)
    return entries
