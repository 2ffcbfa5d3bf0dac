"""A lab with no switch to program and no firewall. Zeek reads a tap on the way to the WAN.

dtn ──── hub ──── WAN delay ──── remote
          │
       sensor-a
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ipaddress import ip_network
from pathlib import Path

from spillway.api.client import Client
from spillway.api.messages import DEFAULT_PORT
from spillway.sensor_site.config import write_config
from spillway.sensor_site.hosts import Host
from spillway_lab import gridftp
from spillway_lab.cables import MTU, cable, ip, sysctl
from spillway_lab.lab import FOLDER, HERE, BaseLab, cleaned_up
from spillway_lab.network import DTN, REMOTE, configure_host, start_delay_line
from spillway_lab.processes import Daemon, run

RTT_MS = 7.0
LOCAL_PREFIXES = ip_network("192.0.2.0/24"), ip_network("2001:db8:1::/48")
SENSOR = Host(name="localhost", address=None, interfaces=["sensor-a"])


class TappedLab(BaseLab):
    """The hosts, the tap and a GridFTP server. `start_spillway` adds the rest."""

    agent: Daemon

    def __init__(self, cleanup: ExitStack) -> None:
        super().__init__(cleanup)
        sysctl(None, {"net.ipv6.conf.default.disable_ipv6": 1})
        cleanup.callback(run, "ip", "-all", "netns", "delete")
        for host in (DTN, REMOTE):
            run("ip", "netns", "add", host.name)
        self.keep(start_delay_line(FOLDER, RTT_MS))
        cable("dtn", "eth0", DTN.name)
        ip(None, f"link add hub up mtu {MTU} type bridge mcast_snooping 0")
        cleanup.callback(ip, None, "link delete hub", "link delete dtn")
        for port in ("dtn", "wan"):
            self._plug_in(port)
        self.add_tap("tap", "sensor-a")
        for host in (DTN, REMOTE):
            configure_host(host, None)
        self.server = self.keep(gridftp.start_server(FOLDER))

    def add_tap(self, port: str, interface: str, host: str | None = None) -> None:
        """Give a host, or else the lab's own, an interface that gets a copy of every frame."""
        cable(port, interface, host)
        self._cleanup.callback(ip, None, f"link delete {port}")
        self._plug_in(port)

    def start_spillway(self, policy: Path = HERE / "policy.zeek") -> None:
        """Start Zeek and the programs that zeekctl would start, with the config that it writes."""
        write_config(FOLDER, LOCAL_PREFIXES, [SENSOR.client], DEFAULT_PORT)
        self.start_controller()
        self.start_zeek(policy)
        token = FOLDER / f"{SENSOR.client}.token"
        self.agent = self.spawn("agent", *SENSOR.agent_command(token, DEFAULT_PORT, "text"))
        self.start_bridge()
        self.wait_for_zeek()
        self.wait_for_bridge()
        self.wait_for_filter()

    def wait_for_filter(self) -> None:
        def ready() -> bool:
            return all(each.state == "ready" for each in self.api(Client.status).domains[0].filters)

        self.agent.wait_until("the sensor's filter", ready)

    def tapped_bytes(self) -> int:
        """Return the bytes of all frames to and from the transfer node. The tap gets each."""
        counters = Path("/sys/class/net/dtn/statistics")
        return sum(int((counters / name).read_text()) for name in ("rx_bytes", "tx_bytes"))

    def _plug_in(self, port: str) -> None:
        # A bridge that learns no address sends every frame to all its other ports.
        ip(None, f"link set {port} master hub", f"link set {port} type bridge_slave learning off")


@contextmanager
def running_tapped(*, spillway: bool = True) -> Iterator[TappedLab]:
    with cleaned_up() as cleanup:
        lab = TappedLab(cleanup)
        if spillway:
            lab.start_spillway()
        yield lab
