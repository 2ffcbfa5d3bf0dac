"""The ways into a domain. They are all that tells one mode from another."""

from typing import NamedTuple

from spillway.api.values import IPAddress
from spillway.config.network import Domain
from spillway.core.entries import Direction


class Inlet(NamedTuple):
    # None for any port.
    port: int | None
    direction: Direction
    # The next hop, by default and around the firewall. A passive domain has neither.
    onward: tuple[int, ...] = ()
    direct: tuple[int, ...] = ()


def inlets(domain: Domain, host: IPAddress | None = None) -> list[Inlet]:
    """With `host`, what heads for the LAN goes to that local host's port alone."""
    if domain.wan_port is None:
        return [Inlet(port, way) for port in domain.tap_ports or [None] for way in Direction]
    lan_port = None if host is None else domain.lan_port_of(host)
    lan, wan = (domain.lan_ports if lan_port is None else (lan_port,)), (domain.wan_port,)
    firewall = domain.firewall
    outward, inward = ((firewall.lan_port,), (firewall.wan_port,)) if firewall else (wan, lan)
    return [
        *(Inlet(port, Direction.OUT, outward, wan) for port in domain.lan_ports),
        Inlet(domain.wan_port, Direction.IN, inward, lan),
    ]
