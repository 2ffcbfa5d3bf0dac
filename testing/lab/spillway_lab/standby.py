"""The lab with two controllers, each on a host of its own, and an etcd of three members."""

import asyncio
import signal
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import tomli_w

from spillway.api.client import Client, Unreachable
from spillway.api.messages import DEFAULT_PORT
from spillway.api.status import Status
from spillway_lab.cables import cable, ip
from spillway_lab.etcd import Etcd
from spillway_lab.firewall import SIDE_NETWORKS
from spillway_lab.lab import FOLDER, OPENFLOW_PORT, Lab, Settings, cleaned_up
from spillway_lab.processes import Daemon, run, wait_for
from spillway_lab.requirements import LabError

_ADDRESSES = {"a": f"{SIDE_NETWORKS['mgmt']}.201", "b": f"{SIDE_NETWORKS['mgmt']}.202"}
_ETCD_HOSTS = {f"{SIDE_NETWORKS['mgmt']}.{210 + n}": f"etcd-{n}" for n in (1, 2, 3)}


@dataclass
class Controller:
    name: str
    address: str
    daemon: Daemon

    @property
    def url(self) -> str:
        return f"http://{self.address}:{DEFAULT_PORT}"

    @contextmanager
    def cut_from(self, port: int) -> Iterator[None]:
        """Drop all of this host's packets to and from a port, with no word to either end."""
        rules = f"tcp sport {port} drop; tcp dport {port} drop;"
        chains = (
            f"chain {hook} {{ type filter hook {hook} priority 0; {rules} }};"
            for hook in ("input", "output")
        )
        run("nft", f"table inet cut{port} {{ {' '.join(chains)} }}", host=_host(self.name))
        try:
            yield
        finally:
            run("nft", f"delete table inet cut{port}", host=_host(self.name))


@contextmanager
def paused(daemon: Daemon) -> Iterator[None]:
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


class StandbyLab(Lab):
    url = ",".join(f"http://{address}:{DEFAULT_PORT}" for address in _ADDRESSES.values())
    agents_url = url
    openflow = ",".join(f"{address}:{OPENFLOW_PORT}" for address in _ADDRESSES.values())

    def start_controller(self) -> None:
        for address, host in _ETCD_HOSTS.items():
            self._add_host(host, address)
        self.etcd = Etcd(FOLDER / "etcd", _ETCD_HOSTS)
        self._cleanup.callback(self.etcd.stop)
        self.controllers = {name: self._start(name) for name in _ADDRESSES}
        self.controller = self.controllers["a"].daemon

    def status_of(self, controller: Controller) -> Status:
        async def ask() -> Status:
            async with Client(controller.url, self.token) as client:
                return await client.status()

        return asyncio.run(ask())

    def wait_for_switch(self) -> None:
        self.settled()

    def settled(self) -> tuple[Controller, Controller]:
        """Wait until one controller leads and the other could take over, and return both."""
        last: list[Status] = []

        def leader() -> str | None:
            with suppress(Unreachable):
                last[:] = map(self.status_of, self.controllers.values())
                elections = [e for status in last if (e := status.election) and e.ready_standbys]
                leading = [e.name for e in elections if e.has_lease and not e.problem]
                is_ready = all(s.state == "ready" for status in last for s in status.switches)
                if is_ready and leading and [e.leader for e in elections] == leading * len(last):
                    return leading[0]
            return None

        try:
            name = wait_for("a leader and a standby", leader, timeout=60)
        except LabError as error:
            logs = "".join(each.daemon.output()[-2000:] for each in self.controllers.values())
            raise LabError(f"{error}: {[each.election for each in last]}\n{logs}") from None
        [standby] = (each for each in self.controllers.values() if each.name != name)
        return self.controllers[name], standby

    def _add_host(self, host: str, address: str) -> None:
        run("ip", "netns", "add", host)
        cable(host, "mgmt", host)
        self._cleanup.callback(ip, None, f"link delete {host}")
        ip(None, f"link set {host} master mgmt")
        ip(host, "link set lo up", f"address add {address}/24 dev mgmt")

    def _start(self, name: str) -> Controller:
        self._add_host(host := _host(name), address := _ADDRESSES[name])
        config = tomllib.loads((FOLDER / "spillway.toml").read_text())
        config["api"]["listen"] = f"{address}:{DEFAULT_PORT}"
        config["openflow"] = {"listen": f"{address}:{OPENFLOW_PORT}", "allow_plaintext": True}
        config["store"] = {"path": f"{name}.db"}
        config["etcd"] = self.etcd.section | {"name": name}
        (FOLDER / f"{name}.toml").write_text(tomli_w.dumps(config))
        command = sys.executable, "-m", "spillway", "controller", "-c", f"{name}.toml"
        return Controller(name, address, self.spawn(host, *command, host=host))


def _host(name: str) -> str:
    return f"controller-{name}"


@contextmanager
def running_with_standby(settings: Settings) -> Iterator[StandbyLab]:
    with cleaned_up() as cleanup:
        yield StandbyLab(settings, cleanup)
