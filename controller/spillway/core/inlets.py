"""The ways into a domain. They are all that tells one mode from another."""

from typing import NamedTuple

from spillway.api.values import IPAddress
from spillway.config.network import Domain
from spillway.core.entries import Direction, Output, Via
from spillway.core.slots import slot_of


class Inlet(NamedTuple):
    # None for any port.
    port: int | None
    direction: Direction
    # The next hop, by default and around the firewall. A passive domain has neither.
    onward: tuple[Output, ...] = ()
    direct: tuple[int, ...] = ()


def inlets(domain: Domain, host: IPAddress | None = None) -> list[Inlet]:
    """With `host`, what heads for the LAN goes to that local host's port alone."""
    if domain.wan_port is None:
        return [Inlet(port, way) for port in domain.tap_ports or [None] for way in Direction]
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
        *(Inlet(port, Direction.OUT, outward, wan) for port in domain.lan_ports),
        Inlet(domain.wan_port, Direction.IN, inward, lan),
    ]


def inlets_of_host(domain: Domain, host: IPAddress) -> list[Inlet]:
    """Those that a local host's own traffic takes. From another LAN port, its address is forged."""
    own = domain.lan_port_of(host)
    return [i for i in inlets(domain, host) if i.port == own or i.port not in domain.lan_ports]
