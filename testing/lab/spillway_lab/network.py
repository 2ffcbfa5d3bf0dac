"""The lab's hosts and cables.

dtn ──── 1 ┌────────┐ 3 ── WAN delay ── remote
campus ─ 2 │ border │ 6 ── sensor-a
           └─4────5─┘ 7 ── sensor-b
            firewall

There is no router: every host has every other on its link.
"""

import json
import sys
from pathlib import Path
from typing import NamedTuple

from spillway_lab import delay
from spillway_lab.processes import Daemon, run
from spillway_lab.requirements import LabError

MTU = 9000
BRIDGE = "border"
PORTS = {"lan-dtn": 1, "lan-campus": 2, "wan": 3, "fw-lan": 4, "fw-wan": 5, "tap-a": 6, "tap-b": 7}


class Host(NamedTuple):
    name: str
    ipv4: str
    ipv6: str


DTN = Host("dtn", "192.0.2.10", "2001:db8:1::10")
CAMPUS = Host("campus", "192.0.2.200", "2001:db8:1:8000::200")
REMOTE = Host("remote", "198.51.100.20", "2001:db8:2::20")
FIREWALL = "firewall"

_RULES = """
table inet lab {
    counter seen {}
    counter denied {}
    chain forward {
        type filter hook forward priority filter; policy drop;
        counter name seen
        ct state established,related accept
        icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert, mld2-listener-report } accept
        ct state new ip saddr 192.0.2.0/24 accept
        ct state new ip6 saddr 2001:db8:1::/48 accept
        ct state new meta l4proto { icmp, icmpv6 } accept
        ct state new meta l4proto { tcp, udp } th dport { 2811, 5201, 50000-51000 } accept
        counter name denied
    }
}
"""
# Every link-local group address but that of pause frames, so LACP and LLDP get through.
_FORWARD_LINK_PROTOCOLS = 0xFFFD


class Network:
    def __init__(self, folder: Path, rtt_ms: float, firewall_mbps: float) -> None:
        # Interfaces beside the switch are only cable ends, and must not speak.
        _sysctl(None, {"net.ipv6.conf.default.disable_ipv6": 1})
        for name in (DTN.name, CAMPUS.name, REMOTE.name, FIREWALL):
            run("ip", "netns", "add", name)
        _cable("lan-dtn", "eth0", DTN.name)
        _cable("lan-campus", "eth0", CAMPUS.name)
        _cable("fw-lan", "inside", FIREWALL)
        _cable("fw-wan", "outside", FIREWALL)
        _cable("tap-a", "sensor-a", None)
        _cable("tap-b", "sensor-b", None)

        command = [sys.executable, delay.__file__, "wan", "far", rtt_ms / 2000]
        self._wan = Daemon(folder / "wan.log", command)
        self._wan.wait_until("the WAN's taps", Path("/sys/class/net/far").exists)
        _ip(None, f"link set wan mtu {MTU} txqueuelen 4096 up")
        _ip(None, f"link set far netns {REMOTE.name} name eth0 mtu {MTU} txqueuelen 4096")

        for host in (DTN, CAMPUS, REMOTE):
            _configure(host)
        _build_firewall(firewall_mbps)

    def firewall_bytes(self, counter: str = "seen") -> int:
        """One of the firewall's own counters: `seen` or `denied`."""
        listing = run("nft", "--json", "list", "counter", "inet", "lab", counter, host=FIREWALL)
        return int(json.loads(listing)["nftables"][-1]["counter"]["bytes"])

    def stop(self) -> None:
        self._wan.stop()
        _ip(None, *(f"link delete {port}" for port in PORTS if port != "wan"))
        run("ip", "-all", "netns", "delete")


def _ip(host: str | None, *commands: str) -> None:
    run("ip", "-batch", "-", host=host, stdin="\n".join(commands))


def _sysctl(host: str | None, settings: dict[str, object]) -> None:
    run("sysctl", "-qw", *(f"{key}={value}" for key, value in settings.items()), host=host)


def _cable(port: str, far_end: str, host: str | None) -> None:
    where = f"netns {host}" if host else ""
    _ip(None, f"link add {port} up mtu {MTU} type veth peer name {far_end} mtu {MTU} {where}")
    _ip(host, f"link set {far_end} up")
    # The userspace datapath neither fills in checksums nor cuts oversized segments.
    run("ethtool", "--offload", far_end, "tx", "off", host=host)


def _configure(host: Host) -> None:
    buffers = "4096 262144 16777216"
    _sysctl(
        host.name,
        {
            "net.ipv6.conf.eth0.accept_dad": 0,
            "net.ipv4.tcp_rmem": buffers,
            "net.ipv4.tcp_wmem": buffers,
            # Otherwise one transfer's speed would depend on how the last one went.
            "net.ipv4.tcp_no_metrics_save": 1,
        },
    )
    _ip(
        host.name,
        "link set lo up",
        "link set eth0 up",
        f"address add {host.ipv4}/24 dev eth0",
        f"address add {host.ipv6}/48 dev eth0 nodad",
        *(f"route replace {net} dev eth0" for net in ("192.0.2.0/24", "198.51.100.0/24")),
        "route add 2001:db8::/32 dev eth0",
    )


def _build_firewall(mbps: float) -> None:
    """A transparent bridge, strict about TCP state, and slow."""
    _sysctl(
        FIREWALL, {"net.ipv6.conf.all.disable_ipv6": 1, "net.ipv6.conf.default.disable_ipv6": 1}
    )
    # An MTU given at creation does not reach br_netfilter, which then drops jumbo fragments.
    _ip(FIREWALL, "link add wall up type bridge mcast_snooping 0", f"link set wall mtu {MTU}")
    for side in ("inside", "outside"):
        _ip(
            FIREWALL,
            f"link set {side} master wall",
            f"link set {side} type bridge_slave group_fwd_mask {_FORWARD_LINK_PROTOCOLS:#x}",
        )
        shaping = f"qdisc add dev {side} root tbf rate {mbps:g}mbit burst 64k latency 50ms"
        run("tc", *shaping.split(), host=FIREWALL)
    run("nft", "-f", "-", host=FIREWALL, stdin=_RULES)
    if not Path("/proc/sys/net/bridge").exists():
        raise LabError("the lab's firewall needs a kernel module: run `modprobe br_netfilter`")
    _sysctl(
        FIREWALL,
        {
            "net.bridge.bridge-nf-call-iptables": 1,
            "net.bridge.bridge-nf-call-ip6tables": 1,
            "net.bridge.bridge-nf-filter-vlan-tagged": 1,
            "net.netfilter.nf_conntrack_tcp_loose": 0,
        },
    )
