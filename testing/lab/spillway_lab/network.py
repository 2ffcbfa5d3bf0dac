"""Build the hosts and cables of one of the lab's topologies.

This is the default one, `bridge`. It has no router, so all hosts are on one link.

dtn ──── 1 ┌────────┐ 3 ── WAN delay ── remote
campus ─ 2 │ border │ 6 ── sensor-a
           └─4────5─┘ 7 ── sensor-b
            firewall

In the others the firewall routes, and the WAN delay is between `wan-router` and `remote`.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from spillway_lab import delay, routers
from spillway_lab.cables import MTU, cable, ip, sysctl
from spillway_lab.firewall import SIDE_NETWORKS, Firewall, build_side_networks
from spillway_lab.processes import Daemon, run
from spillway_lab.topologies import BRIDGE as BRIDGE
from spillway_lab.topologies import CORE, SENSORS, WAN_ROUTER, Topology
from spillway_lab.topologies import FIREWALL as FIREWALL


class Host(NamedTuple):
    name: str
    ipv4: str
    ipv6: str


DTN = Host("dtn", "192.0.2.10", "2001:db8:1::10")
CAMPUS = Host("campus", "192.0.2.200", "2001:db8:1:8000::200")
REMOTE = Host("remote", "198.51.100.20", "2001:db8:2::20")


class Network:
    # Only a topology with a routing firewall has this.
    routers: routers.Routers

    def __init__(
        self,
        folder: Path,
        topology: Topology,
        rtt_ms: float,
        firewalls: Sequence[Firewall],
        firewall_mbps: float | None,
    ) -> None:
        self.topology = topology
        self.firewalls = firewalls
        self.switches = {switch.name: switch for switch in topology.switches}
        self.ports = self.switches[BRIDGE].ports
        # These interfaces are beside the switch, and are deleted when the lab ends.
        self._made = [*SIDE_NETWORKS, *(name for each in firewalls for name in each.side_cables)]
        self._delay: Daemon | None = None
        # The interfaces in the switch's namespace are only cable ends, and must send nothing.
        sysctl(None, {"net.ipv6.conf.default.disable_ipv6": 1})
        for host in (DTN, CAMPUS, REMOTE):
            run("ip", "netns", "add", host.name)
        build_side_networks()
        for firewall in firewalls:
            firewall.add_host()
        if topology.links:
            self._build_routed(folder, rtt_ms, firewall_mbps)
        else:
            self._build_bridged(folder, rtt_ms, firewall_mbps)

    def firewall_bytes(self, counter: str = "seen") -> int:
        return sum(firewall.counted(counter) for firewall in self.firewalls)

    def set_cables(self, switch: str, *, up: bool) -> None:
        """Cut or mend all cables of a switch. The routers then move to a link that is left."""
        state = "up" if up else "down"
        ip(None, *(f"link set {name} {state}" for name in self.switches[switch].ports))

    def stop(self) -> None:
        if self._delay is not None:
            self._delay.stop()
        ip(None, *(f"link delete {name}" for name in self._made))
        run("ip", "-all", "netns", "delete")

    def _build_bridged(self, folder: Path, rtt_ms: float, mbps: float | None) -> None:
        self._connect_remote(folder, rtt_ms)
        self._lay_cables()
        for firewall in self.firewalls:
            firewall.make_bridge(mbps)
        for host in (DTN, CAMPUS, REMOTE):
            configure_host(host, None)

    def _build_routed(self, folder: Path, rtt_ms: float, mbps: float | None) -> None:
        [firewall] = self.firewalls
        routers.prepare(FIREWALL)
        for name in (WAN_ROUTER, *[CORE] * self.topology.has_core):
            run("ip", "netns", "add", name)
            routers.prepare(name)
        self._connect_remote(folder, rtt_ms)
        _move("wan", WAN_ROUTER, "remote")
        self._made = [name for name in self._made if name != "wan"]
        self._lay_cables()
        if self.topology.has_core:
            _connect_to_core(DTN, CAMPUS)
        if len(self.switches) > 1:
            for sensor in SENSORS:
                self._join(sensor, [f"{sensor}-{each.dpid}" for each in self.switches.values()])
        sides = {side for link in self.topology.links for side in (link.inside, link.outside)}
        firewall.make_router(sorted(sides), mbps)
        self.routers = routers.Routers(self.topology)
        for host in (DTN, CAMPUS):
            configure_host(host, routers.LOCAL_GATEWAY)
        configure_host(REMOTE, routers.REMOTE_GATEWAY)

    def _connect_remote(self, folder: Path, rtt_ms: float) -> None:
        """Make the interface `wan`, which leads to the remote host."""
        if not rtt_ms:
            self._cable("wan", "eth0", REMOTE.name)
            return
        self._delay = start_delay_line(folder, rtt_ms)

    def _lay_cables(self) -> None:
        for switch in self.topology.switches:
            for each in switch.cables:
                if each.host != REMOTE.name:
                    self._cable(each.name, each.interface, each.host)
        # As with real VLAN devices, an adapter's interfaces share one MAC address.
        for number, adapter in enumerate(self.topology.adapters, 1):
            for interface, port in adapter.cables.items():
                self._cable(port, interface, adapter.host)
                ip(adapter.host, f"link set {interface} address 02:00:00:00:00:{number:02x}")

    def _cable(self, port: str, far_end: str, host: str | None) -> None:
        cable(port, far_end, host)
        self._made.append(port)

    def _join(self, name: str, interfaces: Sequence[str]) -> None:
        """Make one interface that receives the frames of several, and passes none between them."""
        ip(None, f"link add {name} up promisc on type bridge mcast_snooping 0")
        for interface in interfaces:
            ip(
                None,
                f"link set {interface} master {name}",
                f"link set {interface} type bridge_slave isolated on learning off",
            )
        self._made.append(name)


def start_delay_line(folder: Path, rtt_ms: float) -> Daemon:
    """Join the new interface `wan` to the remote host's, with this round trip."""
    command = [sys.executable, delay.__file__, "wan", "far", rtt_ms / 2000]
    line = Daemon(folder / "wan.log", command)
    line.wait_until("the WAN's taps", Path("/sys/class/net/far").exists)
    ip(None, f"link set wan mtu {MTU} txqueuelen 4096 up")
    ip(None, f"link set far netns {REMOTE.name} name eth0 mtu {MTU} txqueuelen 4096")
    return line


def _move(interface: str, host: str, name: str) -> None:
    """Move an interface from beside the switch to a host."""
    ip(None, f"link set {interface} down", f"link set {interface} netns {host} name {name} up")


def _connect_to_core(*hosts: Host) -> None:
    ip(CORE, "link add lan up type bridge mcast_snooping 0", f"link set lan mtu {MTU}")
    for host in hosts:
        cable(host.name, "eth0", host.name)
        _move(host.name, CORE, host.name)
        ip(CORE, f"link set {host.name} master lan")


def configure_host(host: Host, gateway: routers.Address | None) -> None:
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
    on_link = "192.0.2.0/24", "198.51.100.0/24", "2001:db8::/32"
    routes = [f"default via {hop}" for hop in gateway] if gateway else on_link
    ip(
        host.name,
        "link set lo up",
        "link set eth0 up",
        f"address add {host.ipv4}/24 dev eth0",
        f"address add {host.ipv6}/48 dev eth0 nodad",
        *(f"route replace {route} dev eth0" for route in routes),
    )
