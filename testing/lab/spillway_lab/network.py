"""The lab's hosts and cables.

dtn ──── 1 ┌────────┐ 3 ── WAN delay ── remote
campus ─ 2 │ border │ 6 ── sensor-a
           └─4────5─┘ 7 ── sensor-b
            firewall

There is no router, so all hosts are on one link.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from spillway_lab import delay
from spillway_lab.cables import MTU, cable, ip, sysctl
from spillway_lab.firewall import ALONE, SIDE_NETWORKS, Firewall, build_side_networks
from spillway_lab.processes import Daemon, run

BRIDGE = "border"
_PORTS = {"lan-dtn": 1, "lan-campus": 2, "wan": 3, "tap-a": 6, "tap-b": 7}


class Host(NamedTuple):
    name: str
    ipv4: str
    ipv6: str


DTN = Host("dtn", "192.0.2.10", "2001:db8:1::10")
CAMPUS = Host("campus", "192.0.2.200", "2001:db8:1:8000::200")
REMOTE = Host("remote", "198.51.100.20", "2001:db8:2::20")
FIREWALL = ALONE.name


class Network:
    def __init__(
        self,
        folder: Path,
        rtt_ms: float,
        firewalls: Sequence[Firewall],
        firewall_mbps: float | None,
    ) -> None:
        self.firewalls = firewalls
        self.ports = _PORTS | {name: n for each in firewalls for name, n in each.ports.items()}
        # The interfaces in the switch's namespace are only cable ends, and must send nothing.
        sysctl(None, {"net.ipv6.conf.default.disable_ipv6": 1})
        for host in (DTN, CAMPUS, REMOTE):
            run("ip", "netns", "add", host.name)
        cable("lan-dtn", "eth0", DTN.name)
        cable("lan-campus", "eth0", CAMPUS.name)
        cable("tap-a", "sensor-a", None)
        cable("tap-b", "sensor-b", None)
        self._delay = _start_wan_delay(folder, rtt_ms) if rtt_ms else None
        if self._delay is None:
            cable("wan", "eth0", REMOTE.name)
        for host in (DTN, CAMPUS, REMOTE):
            _configure(host)
        build_side_networks()
        for firewall in firewalls:
            firewall.build(firewall_mbps)

    def firewall_bytes(self, counter: str = "seen") -> int:
        return sum(firewall.counted(counter) for firewall in self.firewalls)

    def stop(self) -> None:
        cables = [*_PORTS, *SIDE_NETWORKS, *(c for each in self.firewalls for c in each.cables)]
        if self._delay is not None:
            self._delay.stop()
            cables.remove("wan")
        ip(None, *(f"link delete {name}" for name in cables))
        run("ip", "-all", "netns", "delete")


def _start_wan_delay(folder: Path, rtt_ms: float) -> Daemon:
    line = Daemon(folder / "wan.log", [sys.executable, delay.__file__, "wan", "far", rtt_ms / 2000])
    line.wait_until("the WAN's taps", Path("/sys/class/net/far").exists)
    ip(None, f"link set wan mtu {MTU} txqueuelen 4096 up")
    ip(None, f"link set far netns {REMOTE.name} name eth0 mtu {MTU} txqueuelen 4096")
    return line


def _configure(host: Host) -> None:
    buffers = "4096 262144 16777216"
    sysctl(
        host.name,
        {
            "net.ipv6.conf.eth0.accept_dad": 0,
            "net.ipv4.tcp_rmem": buffers,
            "net.ipv4.tcp_wmem": buffers,
            # Otherwise one transfer's speed would depend on how the last one went.
            "net.ipv4.tcp_no_metrics_save": 1,
        },
    )
    ip(
        host.name,
        "link set lo up",
        "link set eth0 up",
        f"address add {host.ipv4}/24 dev eth0",
        f"address add {host.ipv6}/48 dev eth0 nodad",
        *(f"route replace {net} dev eth0" for net in ("192.0.2.0/24", "198.51.100.0/24")),
        "route add 2001:db8::/32 dev eth0",
    )
