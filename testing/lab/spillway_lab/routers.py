"""Addresses and routes on the lab's routed borders, and the failovers that move them.

The firewall is host 1 of each network between two routers, and its neighbour is host 2.
"""

import os
from collections.abc import Sequence
from typing import NamedTuple

from spillway_lab.cables import ip, sysctl
from spillway_lab.topologies import CORE, FIREWALL, WAN_ROUTER, Link, Topology


class Address(NamedTuple):
    ipv4: str
    ipv6: str


LOCAL_GATEWAY = Address("192.0.2.1", "2001:db8:1::1")
REMOTE_GATEWAY = Address("198.51.100.1", "2001:db8:2::1")
_LOCAL = Address("192.0.2.0/24", "2001:db8:1::/48")
_ANYWHERE = Address("0.0.0.0/0", "::/0")
# A router uses its preferred route while that has a carrier, and otherwise a backup.
_PREFERRED, _BACKUP = 10, 20


def prepare(host: str) -> None:
    """Give a router the settings that its interfaces must be created with."""
    settings: dict[str, object] = {"net.ipv6.conf.default.accept_dad": 0}
    for family in ("ipv4", "ipv6"):
        settings[f"net.{family}.conf.default.ignore_routes_with_linkdown"] = 1
    # The firewall gets the rest from the guide's file.
    if host != FIREWALL:
        settings |= {"net.ipv4.ip_forward": 1, "net.ipv6.conf.all.forwarding": 1}
        settings |= {f"net.ipv4.conf.{each}.rp_filter": 0 for each in ("all", "default")}
    sysctl(host, settings)
    ip(host, "link set lo up")


def change_mac(host: str, interface: str, *, announce: bool = True) -> str:
    """Give an interface a new MAC address, as when a standby takes over, and return it.

    With `announce`, the host sends a gratuitous ARP and an unsolicited neighbour advertisement.
    """
    keys = f"net.ipv4.conf.{interface}.arp_notify", f"net.ipv6.conf.{interface}.ndisc_notify"
    sysctl(host, dict.fromkeys(keys, int(announce)))
    mac = (b"\x02" + os.urandom(5)).hex(":")
    ip(host, f"link set {interface} address {mac}")
    return mac


class Routers:
    """The firewall, the WAN's router and any core router, once they are cabled.

    Traffic leaves by the first link and returns by the last, until `steer` says otherwise.
    """

    def __init__(self, topology: Topology) -> None:
        self.links = {link.name: link for link in topology.links}
        self._has_core = topology.has_core
        self._wan_hosts = dict.fromkeys(self.links, 2)
        _add_address(WAN_ROUTER, "remote", REMOTE_GATEWAY, 48)
        _add_address(
            *((CORE, "lan") if self._has_core else (FIREWALL, "inside")), LOCAL_GATEWAY, 48
        )
        for link in topology.links:
            self._build(link)
        self.steer(out=topology.links[0].name, back=topology.links[-1].name)

    def steer(self, *, out: str, back: str) -> None:
        """Make traffic leave by the link named `out`, and return by the one named `back`."""
        self._out = leaving = self.links[out]
        if self._has_core:
            _route(CORE, _ANYWHERE, self._inside(leaving, 1), out, _PREFERRED)
        self._route_out(leaving)
        _route(WAN_ROUTER, _LOCAL, self._outside(self.links[back], 1), back, _PREFERRED)

    def replace_next_hop(self, name: str) -> str:
        """Replace a link's WAN router by one with other addresses, and return its MAC address.

        The firewall's routes change, and nothing is announced.
        """
        link = self.links[name]
        self._wan_hosts[name] += 1
        mac = change_mac(WAN_ROUTER, name, announce=False)
        _add_address(WAN_ROUTER, name, self.next_hop(name))
        self._route_out(link)
        return mac

    def next_hop(self, name: str) -> Address:
        """Return the WAN router's addresses on a link."""
        return self._outside(self.links[name], self._wan_hosts[name])

    def _build(self, link: Link) -> None:
        backup = _BACKUP + self._number(link)
        _add_address(FIREWALL, link.outside, self._outside(link, 1))
        _add_address(WAN_ROUTER, link.name, self.next_hop(link.name))
        _route(WAN_ROUTER, _LOCAL, self._outside(link, 1), link.name, backup)
        if self._has_core:
            _add_address(FIREWALL, link.inside, self._inside(link, 1))
            _add_address(CORE, link.name, self._inside(link, 2))
            _route(CORE, _ANYWHERE, self._inside(link, 1), link.name, backup)
            # The firewall keeps each packet on the switch that it came from, by a table per link.
            for table in (self._number(link), "main"):
                _route(FIREWALL, _LOCAL, self._inside(link, 2), link.inside, backup, table)
            for version in ("-4", "-6"):
                for side in (link.inside, link.outside):
                    rule = f"rule add iif {side} lookup {self._number(link)}"
                    ip(FIREWALL, rule, options=[version])
        self._out = link
        self._route_out(link)

    def _route_out(self, link: Link) -> None:
        """Point the firewall's routes over this link at the link's next hop."""
        way = FIREWALL, _ANYWHERE, self.next_hop(link.name), link.outside
        _route(*way, _BACKUP + self._number(link))
        if self._has_core:
            _route(*way, _PREFERRED, self._number(link))
        if link == self._out:
            _route(*way, _PREFERRED)

    def _number(self, link: Link) -> int:
        return list(self.links).index(link.name) + 1

    def _outside(self, link: Link, host: int) -> Address:
        return _between_routers(self._number(link), host)

    def _inside(self, link: Link, host: int) -> Address:
        return _between_routers(10 + self._number(link), host)


def _between_routers(network: int, host: int) -> Address:
    return Address(f"100.64.{network}.{host}", f"2001:db8:ff:{network}::{host}")


def _add_address(host: str, interface: str, address: Address, ipv6_length: int = 64) -> None:
    ip(
        host,
        f"address add {address.ipv4}/24 dev {interface}",
        f"address add {address.ipv6}/{ipv6_length} dev {interface} nodad",
    )


def _route(
    host: str,
    prefixes: Sequence[str],
    via: Address,
    interface: str,
    metric: int,
    table: int | str = "main",
) -> None:
    ip(
        host,
        *(
            f"route replace {prefix} via {hop} dev {interface} metric {metric} table {table}"
            for prefix, hop in zip(prefixes, via, strict=True)
        ),
    )
