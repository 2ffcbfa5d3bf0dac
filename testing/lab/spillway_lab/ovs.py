"""A private Open vSwitch with the userspace datapath, which needs no kernel module."""

import ctypes
import os
import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from spillway_lab.processes import Daemon, run
from spillway_lab.requirements import LabError
from spillway_lab.topologies import Adapter

# The ovs-* tools look in this folder by default. The sandbox has its own /run.
_RUN = Path("/run/openvswitch")
# Open vSwitch frees its packet buffers after every poll. If that memory went back to the kernel
# each time, page faults would take half of its time.
_KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(1 << 28), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}
# The controller adds and removes these entries by itself, to see how the firewall forwards.
_SAMPLE_ENTRY = re.compile(r"(?m)^ *cookie=0x5354[0-9a-f]{12},.*\n?")
_SYS_PIDFD_GETFD, _SO_SNDBUFFORCE, _SO_RCVBUFFORCE = 438, 32, 33


class OpenVSwitch:
    def __init__(self, folder: Path) -> None:
        _RUN.mkdir(exist_ok=True)
        database, address = folder / "ovs.db", _RUN / "db.sock"
        address.unlink(missing_ok=True)
        run("ovsdb-tool", "create", database)
        self.database = Daemon(
            folder / "ovsdb.log", ["ovsdb-server", database, f"--remote=punix:{address}"]
        )
        self.database.wait_until("the switch's database", address.exists)
        # The socket exists a moment before it listens.
        run("ovs-vsctl", "--no-wait", "--retry", "--timeout=30", "init")
        self.switch = Daemon(
            folder / "ovs-vswitchd.log",
            ["ovs-vswitchd", "--pidfile", "--disable-system"],
            env=_KEEP_MEMORY,
        )

    def add_bridge(
        self,
        name: str,
        dpid: int,
        ports: Mapping[str, int],
        controllers: str,
        protocols: str = "OpenFlow13",
        bonds: Mapping[str, Sequence[str]] = {},
    ) -> None:
        """Add a switch. `controllers` has their addresses and ports, with commas between them."""
        bonded = {member for members in bonds.values() for member in members}
        steps = [
            f"add-br {name}",
            f"set bridge {name} datapath_type=netdev fail_mode=secure protocols={protocols}"
            f" other-config:datapath-id={dpid:016x}",
            *(f"add-port {name} {port}" for port in ports if port not in bonded),
            *(_add_bond(name, bond, members) for bond, members in bonds.items()),
            *(f"set interface {port} ofport_request={number}" for port, number in ports.items()),
            *_set_controllers(name, controllers),
        ]
        _configure(steps)

    def set_controllers(self, bridge: str, controllers: str) -> None:
        _configure(_set_controllers(bridge, controllers))

    def add_adapter(self, adapter: Adapter) -> None:
        """Add a learning bridge with no controller, which tags or bonds for a host."""
        name, uplinks = adapter.name, adapter.uplinks
        steps = [f"add-br {name}", f"set bridge {name} datapath_type=netdev"]
        if len(uplinks) > 1:
            steps.append(_add_bond(name, f"{name}-up", uplinks))
        else:
            steps.append(f"add-port {name} {uplinks[0]}")
        for interface, port in adapter.cables.items():
            vlan = adapter.vlans[interface]
            steps.append(f"add-port {name} {port}" + (f" tag={vlan}" if vlan else ""))
        _configure(steps)

    def bonds_are_up(self) -> bool:
        """Return whether LACP has enabled every member of every bond."""
        return "may_enable: false" not in run("ovs-appctl", "bond/show")

    def enlarge_queues(self, size: int) -> None:
        """Let each port queue this many bytes while the switch waits for a processor.

        A port is a packet socket, whose default buffer fits about 20 jumbo frames. Open vSwitch has
        no setting for it, and the default applies to the whole host, so this sets it on each
        socket.
        """
        pid, libc = self.switch.process.pid, ctypes.CDLL(None, use_errno=True)
        ports = {
            f"socket:[{line.split()[-1]}]"
            for line in Path("/proc/net/packet").read_text().splitlines()
        }
        with os.fdopen(os.pidfd_open(pid), "rb") as process:
            for file in Path(f"/proc/{pid}/fd").iterdir():
                if Path(os.path.realpath(file)).name not in ports:
                    continue
                copy = libc.syscall(_SYS_PIDFD_GETFD, process.fileno(), int(file.name), 0)
                if copy < 0:
                    fault = os.strerror(ctypes.get_errno())
                    raise LabError(f"cannot enlarge the switch's queues: {fault}")
                with socket.socket(fileno=copy) as port:
                    for option in (_SO_SNDBUFFORCE, _SO_RCVBUFFORCE):
                        port.setsockopt(socket.SOL_SOCKET, option, size)

    def empty_cache(self) -> None:
        """Purge the datapath's cache, which otherwise lags behind a change of the table."""
        run("ovs-appctl", "revalidator/purge")

    def ofctl(self, *arguments: object, stdin: str = "") -> str:
        """Run `ovs-ofctl`. A listing of the table leaves out the controller's sample entries."""
        output = run("ovs-ofctl", "-O", "OpenFlow10,OpenFlow13", *arguments, stdin=stdin)
        return without_samples(output)

    def stop(self) -> None:
        self.switch.stop()
        self.database.stop()
        (_RUN / "ovs-vswitchd.pid").unlink(missing_ok=True)


def without_samples(listing: str) -> str:
    """Remove the controller's short-lived sample entries from the output of `dump-flows`."""
    return _SAMPLE_ENTRY.sub("", listing)


def _set_controllers(bridge: str, controllers: str) -> list[str]:
    targets = {f"@c{number}": each for number, each in enumerate(controllers.split(","))}
    # In-band control would add hidden entries that forward ARP past the firewall.
    settings = "connection_mode=out-of-band max_backoff=1000"
    return [
        *(f'--id={k} create controller target="tcp:{v}" {settings}' for k, v in targets.items()),
        f"set bridge {bridge} controller={','.join(targets)}",
    ]


def _add_bond(bridge: str, name: str, members: Sequence[str]) -> str:
    options = "lacp=active bond_mode=balance-tcp other_config:lacp-time=fast"
    return f"add-bond {bridge} {name} {' '.join(members)} {options}"


def _configure(steps: Sequence[str]) -> None:
    run("ovs-vsctl", "--timeout=30", "--", *" -- ".join(steps).split())
