"""The lab's firewalls, which are transparent bridges set up as in the deployment guide."""

import json
from pathlib import Path
from typing import NamedTuple

from spillway_lab.cables import MTU, cable, ip, sysctl
from spillway_lab.processes import run
from spillway_lab.requirements import LabError

# Two networks do not cross the switch: mgmt connects the agents to the controller, and sync
# connects the firewalls to each other.
SIDE_NETWORKS = {"mgmt": "10.255.0", "sync": "10.255.1"}
CONTROLLER_ADDRESS = "10.255.0.254"

# The guide's firewall files are bundled in a wheel, and are otherwise in the checkout.
_BUNDLED = Path(__file__).parent / "firewall-files"
FILES = _BUNDLED if _BUNDLED.is_dir() else Path(__file__).parents[3] / "packaging/firewall"
RULES = (FILES / "ruleset.nft").read_text()
# The bridge forwards every link-local group address except that of pause frames, so LACP and LLDP
# get through.
_FORWARD_LINK_PROTOCOLS = 0xFFFD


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
    def cables(self) -> list[str]:
        return [*self.ports, *(f"{self.stem}-{side}" for side in SIDE_NETWORKS)]

    def address_on(self, side: str) -> str:
        return f"{SIDE_NETWORKS[side]}.{self.number}"

    def counted(self, counter: str = "seen") -> int:
        """Return the bytes in one of the firewall's counters, such as `seen` or `denied`."""
        listing = run("nft", "--json", f"list counter inet firewall {counter}", host=self.name)
        return int(json.loads(listing)["nftables"][-1]["counter"]["bytes"])

    def build(self, mbps: float | None) -> None:
        name = self.name
        run("ip", "netns", "add", name)
        sysctl(name, {"net.ipv6.conf.all.disable_ipv6": 1, "net.ipv6.conf.default.disable_ipv6": 1})
        # An MTU given at creation does not reach br_netfilter, which then drops jumbo fragments.
        ip(name, "link add wall up type bridge mcast_snooping 0", f"link set wall mtu {MTU}")
        for port, side in zip(self.ports, ("inside", "outside"), strict=True):
            cable(port, side, name)
            ip(
                name,
                f"link set {side} master wall",
                f"link set {side} type bridge_slave group_fwd_mask {_FORWARD_LINK_PROTOCOLS:#x}",
            )
            if mbps is not None:
                shaping = f"qdisc add dev {side} root tbf rate {mbps:g}mbit burst 64k latency 50ms"
                run("tc", *shaping.split(), host=name)
        for side in SIDE_NETWORKS:
            cable(f"{self.stem}-{side}", side, name)
            ip(None, f"link set {self.stem}-{side} master {side}")
            ip(name, f"address add {self.address_on(side)}/24 dev {side}")
        if not Path("/proc/sys/net/bridge").exists():
            raise LabError("the lab's firewall needs a kernel module: run `modprobe br_netfilter`")
        run("nft", "-f", FILES / "ruleset.nft", host=name)
        run("sysctl", "-q", "-p", FILES / "sysctl.conf", host=name)


ALONE = Firewall("firewall", "fw", 4, 5, 1)


def member(number: int) -> Firewall:
    return Firewall(f"fw{number}", f"fw{number}", 8 + 2 * number, 9 + 2 * number, number)


def build_side_networks() -> None:
    ip(
        None,
        *(f"link add {side} up type bridge mcast_snooping 0" for side in SIDE_NETWORKS),
        f"address add {CONTROLLER_ADDRESS}/24 dev mgmt",
    )
