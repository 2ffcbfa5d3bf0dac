"""A private Open vSwitch with the userspace datapath, which needs no kernel module."""

from collections.abc import Mapping
from pathlib import Path

from spillway_lab.processes import Daemon, run

# Where the ovs-* tools look by default. The sandbox has its own /run.
_RUN = Path("/run/openvswitch")
# It frees its packet buffers after every poll. If that memory went back to the kernel each time,
# page faults would take half of its time.
_KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(1 << 28), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}


class OpenVSwitch:
    def __init__(self, folder: Path) -> None:
        _RUN.mkdir(exist_ok=True)
        database, socket = folder / "ovs.db", _RUN / "db.sock"
        socket.unlink(missing_ok=True)
        run("ovsdb-tool", "create", database)
        self.database = Daemon(
            folder / "ovsdb.log", ["ovsdb-server", database, f"--remote=punix:{socket}"]
        )
        self.database.wait_until("the switch's database", socket.exists)
        run("ovs-vsctl", "--no-wait", "init")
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
        controller: str,
        protocols: str = "OpenFlow13",
    ) -> None:
        steps = [
            f"add-br {name}",
            f"set bridge {name} datapath_type=netdev fail_mode=secure protocols={protocols}"
            f" other-config:datapath-id={dpid:016x}",
            *(f"add-port {name} {port}" for port in ports),
            *(f"set interface {port} ofport_request={number}" for port, number in ports.items()),
            f"set-controller {name} tcp:{controller}",
            # In-band control would add hidden entries that forward ARP past the firewall.
            f"set controller {name} connection_mode=out-of-band max_backoff=1000",
        ]
        run("ovs-vsctl", "--timeout=30", *" -- ".join(steps).split())

    def ofctl(self, *arguments: object, stdin: str = "") -> str:
        return run("ovs-ofctl", "-O", "OpenFlow10,OpenFlow13", *arguments, stdin=stdin)

    def stop(self) -> None:
        self.switch.stop()
        self.database.stop()
        (_RUN / "ovs-vswitchd.pid").unlink(missing_ok=True)
