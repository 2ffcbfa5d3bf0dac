"""The routers around the two switches: their MAC addresses, and traffic to learn those from."""

import json
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress

from spillway_lab.bench.faults.expectations import LOCAL, REMOTES
from spillway_lab.cables import ip
from spillway_lab.network import DTN, REMOTE, Network
from spillway_lab.processes import run
from spillway_lab.routers import change_mac
from spillway_lab.sockets import make_socket
from spillway_lab.topologies import CORE, FIREWALL, WAN_ROUTER

_PORT, _HANDSHAKE_INTERVAL = 50960, 0.2


class Neighbours:
    def __init__(self, network: Network) -> None:
        # `HOST/INTERFACE` for every MAC address that one has had, and each one's present address.
        self.interfaces: dict[str, str] = {}
        self.macs: dict[str, str] = {}
        for link in network.topology.links:
            sides = (FIREWALL, link.inside), (FIREWALL, link.outside)
            for host, interface in (*sides, (CORE, link.name), (WAN_ROUTER, link.name)):
                [found] = json.loads(run("ip", "-json", "link", "show", interface, host=host))
                self._note(host, interface, found["address"])
        ip(DTN.name, f"address add {LOCAL}/24 dev eth0", f"route add blackhole {REMOTES}")

    def fail_over(self, host: str, interface: str) -> None:
        """Give an interface a new MAC address, and announce it, as a standby router does."""
        self._note(host, interface, change_mac(host, interface))

    def _note(self, host: str, interface: str, mac: str) -> None:
        self.interfaces[mac] = f"{host}/{interface}"
        self.macs[f"{host}/{interface}"] = mac


def keep_shaking_hands(stopped: Callable[[], bool]) -> None:
    """Open connections from the probes' local address, from which its next hops are learned."""
    while not stopped():
        with make_socket(REMOTE, REMOTE.ipv4, _PORT) as server, make_socket(DTN, LOCAL) as client:
            server.listen()
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            client.settimeout(_HANDSHAKE_INTERVAL)
            with suppress(OSError):
                client.connect(server.getsockname())
        time.sleep(_HANDSHAKE_INTERVAL)
