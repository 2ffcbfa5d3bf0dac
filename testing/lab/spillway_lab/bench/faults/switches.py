"""One of the lab's switches, behind a relay, and the faults that can be done to it."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from spillway_lab import topologies
from spillway_lab.bench.faults.relay import CONTROLLER_PORT, Relay
from spillway_lab.bench.faults.table import Entry, ofctl, read_tables
from spillway_lab.processes import run, wait_for
from spillway_lab.requirements import LabError

SECOND_OPENFLOW_PORT = 6654
_SPARE = "spare"


class RelayedSwitch:
    def __init__(self, switch: topologies.Switch) -> None:
        self.name, self._dpid = switch.name, switch.dpid
        # The relay has two ports, because a switch calls a new target at once but backs off from
        # an old one.
        ports = 6660 + 2 * switch.dpid, 6661 + 2 * switch.dpid
        self.relay, self._ports = Relay(ports), itertools.cycle(ports)
        self._target = vsctl(f"get controller {self.name} _uuid")

    def close(self) -> None:
        self.relay.close()

    def reconnect(self) -> None:
        vsctl(f'set controller {self._target} target="tcp:127.0.0.1:{next(self._ports)}"')

    def entries(self) -> list[Entry]:
        return wait_for("the switch's table", lambda: read_tables([self.name])).entries

    def change(self, *steps: str) -> None:
        """Change the table as another program would, with lines for `ovs-ofctl add-flows`."""
        ofctl("add-flows", "-", stdin="\n".join(steps), switch=self.name)

    @contextmanager
    def table_of(self, size: int) -> Iterator[None]:
        create = f"--id=@t create Flow_Table flow_limit={size} overflow_policy=refuse"
        run("ovs-vsctl", *f"-- {create} -- set bridge {self.name} flow_tables:0=@t".split())
        try:
            yield
        finally:
            vsctl(f"clear bridge {self.name} flow_tables")

    @contextmanager
    def spare(self) -> Iterator[None]:
        """Connect a switch with no cables and this one's datapath id to the controller."""
        vsctl(
            f"add-br {_SPARE} -- set bridge {_SPARE} datapath_type=netdev fail_mode=secure"
            f" protocols=OpenFlow13 other-config:datapath-id={self._dpid:016x}"
            f" -- set-controller {_SPARE} tcp:127.0.0.1:{CONTROLLER_PORT}"
            f" -- set controller {_SPARE} connection_mode=out-of-band"
        )
        try:
            yield
        finally:
            vsctl(f"del-br {_SPARE}")

    @contextmanager
    def second_target(self) -> Iterator[None]:
        """Make the switch connect to the second controller as well."""
        made = vsctl(
            f'--id=@c create controller target="tcp:127.0.0.1:{SECOND_OPENFLOW_PORT}"'
            f" connection_mode=out-of-band -- add bridge {self.name} controller @c"
        )
        try:
            yield
        finally:
            vsctl(f"remove bridge {self.name} controller {made}")


def spare_has_entries() -> bool:
    with suppress(LabError):
        return "flow_count=0" not in ofctl("dump-aggregate", switch=_SPARE)
    return False


def vsctl(command: str) -> str:
    """Run ovs-vsctl without waiting for the switch, which may be down."""
    return run("ovs-vsctl", "--no-wait", "--", *command.split()).strip()
