"""The lab's firewalls, which are bridges or routers, set up as in the deployment guide."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from spillway.config.generate.services import PACKAGING
from spillway_lab.cables import MTU, cable, ip, sysctl
from spillway_lab.processes import run
from spillway_lab.requirements import LabError
from spillway_lab.topologies import FIREWALL, Cable

# Two networks do not cross the switch: mgmt connects the agents to the controller, and sync
# connects the firewalls to each other.
SIDE_NETWORKS = {"mgmt": "10.255.0", "sync": "10.255.1"}
CONTROLLER_ADDRESS = "10.255.0.254"

FILES = PACKAGING / "firewall"
RULES = (FILES / "ruleset.nft").read_text()
ROUTER_FILES = FILES / "router"
# The bridge forwards every link-local group address except that of pause frames, so LACP and LLDP
# get through.
_FORWARD_LINK_PROTOCOLS = 0xFFFD
_SIDES = "inside", "outside"


class Firewall(NamedTuple):
    # This names both the firewall's host and its client in the controller.
    name: str
    # Its cables are STEM-lan, STEM-wan, STEM-mgmt and STEM-sync.
    stem: str
    lan_port: int
    wan_port: int
    number: int

    @property
    def ports(self) -> dict[str, int]:
        return {f"{self.stem}-lan": self.lan_port, f"{self.stem}-wan": self.wan_port}

    @property
    def switch_cables(self) -> list[Cable]:
        ends = zip(self.ports.items(), _SIDES, strict=True)
        return [Cable(name, port, self.name, side) for (name, port), side in ends]

    @property
    def side_cables(self) -> list[str]:
        return [f"{self.stem}-{side}" for side in SIDE_NETWORKS]

    def address_on(self, side: str) -> str:
        return f"{SIDE_NETWORKS[side]}.{self.number}"

    def counted(self, counter: str = "seen") -> int:
        """Return the bytes in one of the firewall's counters, such as `seen` or `denied`."""
        listing = run("nft", "--json", f"list counter inet firewall {counter}", host=self.name)
        return int(json.loads(listing)["nftables"][-1]["counter"]["bytes"])

    def add_host(self) -> None:
        """Make the firewall's host, with its cables to the side networks."""
        run("ip", "netns", "add", self.name)
        sysctl(self.name, {"net.ipv6.conf.default.disable_ipv6": 1})
        for side, port in zip(SIDE_NETWORKS, self.side_cables, strict=True):
            cable(port, side, self.name)
            ip(None, f"link set {port} master {side}")
            ip(self.name, f"address add {self.address_on(side)}/24 dev {side}")

    def make_bridge(self, mbps: float | None) -> None:
        name = self.name
        sysctl(name, {"net.ipv6.conf.all.disable_ipv6": 1})
        # An MTU given at creation does not reach br_netfilter, which then drops jumbo fragments.
        ip(name, "link add wall up type bridge mcast_snooping 0", f"link set wall mtu {MTU}")
        for side in _SIDES:
            ip(
                name,
                f"link set {side} master wall",
                f"link set {side} type bridge_slave group_fwd_mask {_FORWARD_LINK_PROTOCOLS:#x}",
            )
        if not Path("/proc/sys/net/bridge").exists():
            raise LabError("the lab's firewall needs a kernel module: run `modprobe br_netfilter`")
        self._filter(FILES, _SIDES, mbps)

    def make_router(self, sides: Sequence[str], mbps: float | None) -> None:
        sysctl(self.name, {f"net.ipv6.conf.{side}.disable_ipv6": 0 for side in sides})
        self._filter(ROUTER_FILES, sides, mbps)

    def _filter(self, files: Path, sides: Sequence[str], mbps: float | None) -> None:
        if mbps is not None:
            for side in sides:
                shaping = f"qdisc add dev {side} root tbf rate {mbps:g}mbit burst 64k latency 50ms"
                run("tc", *shaping.split(), host=self.name)
        run("nft", "-f", files / "ruleset.nft", host=self.name)
        run("sysctl", "-q", "-p", files / "sysctl.conf", host=self.name)


ALONE = Firewall(FIREWALL, "fw", 4, 5, 1)


def member(number: int) -> Firewall:
    return Firewall(f"fw{number}", f"fw{number}", 8 + 2 * number, 9 + 2 * number, number)


def build_side_networks() -> None:
    ip(
        None,
        *(f"link add {side} up type bridge mcast_snooping 0" for side in SIDE_NETWORKS),
        f"address add {CONTROLLER_ADDRESS}/24 dev mgmt",
    )
