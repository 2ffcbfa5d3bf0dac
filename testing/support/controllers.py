"""Real controller processes on loopback, with an etcd of one member and an Open vSwitch."""

import asyncio
import re
import signal
import sys
from contextlib import suppress

import tomli_w
from click.testing import CliRunner

from spillway.api.client import Client, Unreachable
from spillway.cli.main import main
from spillway_lab.etcd import Etcd
from spillway_lab.processes import Daemon, run, wait_for
from support import sites

NUMBERS = {"a": 1, "b": 2, "c": 3}
ADMIN = sites.token_of("admin")


def url_of(*names):
    return ",".join(f"http://127.0.0.1:{8660 + NUMBERS[name]}" for name in names)


BOTH = url_of("a", "b")


class Controllers:
    def __init__(self, ovs, folder):
        self.ovs, self.folder = ovs, folder
        self.etcd = Etcd(folder / "etcd", {"127.0.0.1": None})
        self.daemons = {}
        self._has_switch = False

    def close(self):
        for daemon in self.daemons.values():
            daemon.stop()
        self.etcd.stop()
        if self._has_switch:
            run("ovs-vsctl", "del-br", "border")

    def write(self, controller, toml=sites.TOML, *, alone=False, **keys):
        number = NUMBERS[controller]
        head = {
            "api": {"listen": f"127.0.0.1:{8660 + number}"},
            "openflow": {"listen": f"127.0.0.1:{6660 + number}"},
            "etcd": self.etcd.section | {"name": controller} | keys,
        }
        if alone:
            del head["etcd"]
        (self.folder / controller).mkdir(exist_ok=True)
        sites.write_site(self.folder / controller, tomli_w.dumps(head) + toml)

    def start(self, controller, toml=sites.TOML, **keys):
        self.write(controller, toml, **keys)
        command = sys.executable, "-m", "spillway", "controller", "-c", "spillway.toml"
        self.daemons[controller] = daemon = Daemon(self.folder / controller / "log", command)
        daemon.wait_until("it to listen", lambda: daemon.has_said("api on"))
        self.reconnect()

    def start_both(self, toml=sites.TOML, **keys):
        """Start a as the leader, and b as its standby."""
        if "[switches." in toml:
            self.add_switch()
        self.start("a", toml, **keys)
        self.start("b", toml, **keys)
        if self.settled() == "b":
            self.spillway("handover")
        assert self.settled() == "a"

    def stop(self, *names):
        for name in names:
            self.daemons.pop(name).stop(signal.SIGTERM)

    def kill(self, name):
        self.daemons.pop(name).stop()

    def reload(self, controller, toml=sites.TOML, **keys):
        self.write(controller, toml, **keys)
        daemon = self.daemons[controller]
        before = daemon.output().count("reload")
        daemon.process.send_signal(signal.SIGHUP)
        daemon.wait_until("the reload", lambda: daemon.output().count("reload") > before)

    def add_switch(self, protocols="OpenFlow13"):
        self.ovs.add_bridge("border", 1, {}, "127.0.0.1:1", protocols)
        self._has_switch = True

    def reconnect(self):
        """Have the switch call each running controller. It would wait 8 s for one that it knew."""
        if self._has_switch:
            targets = (f"127.0.0.1:{6660 + NUMBERS[name]}" for name in self.daemons)
            self.ovs.set_controllers("border", ",".join(targets))

    def api(self, call, url=BOTH, token=ADMIN):
        async def ask():
            async with Client(url, token) as client:
                return await call(client)

        return asyncio.run(ask())

    def spillway(self, *arguments, url=BOTH, status=0):
        runner = CliRunner(env={"SPILLWAY_TOKEN": ADMIN, "SPILLWAY_URL": url})
        result = runner.invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    def status(self, name):
        return self.api(Client.status, url_of(name))

    def until(self, name, condition):
        """Wait until a controller's status meets a condition, and return that status."""

        def met():
            with suppress(Unreachable):
                return condition(status := self.status(name)) and status
            return None

        try:
            return wait_for(f"{name}'s status", met, timeout=60)
        except Exception as error:
            error.add_note("\n".join(each.output() for each in self.daemons.values()))
            raise

    def settled(self):
        """Wait until one leads with a ready switch, and all others follow. Return the leader."""

        def agree(status):
            with suppress(KeyError):
                leader = status.election.leader
                own = self.status(leader)
                is_ready = all(switch.state == "ready" for switch in own.switches)
                standbys = self.daemons.keys() - {leader}
                is_sound = own.election.has_lease and not own.election.problem
                return is_ready and is_sound and set(own.election.ready_standbys) == standbys
            return False

        return self.until(next(iter(self.daemons)), agree).election.leader

    def entries(self):
        """Return the age in seconds of each entry of a shunt, by its cookie."""
        table = self.ovs.ofctl("dump-flows", "border")
        found = re.findall(r"cookie=(\w+), duration=([\d.]+)s.*priority=[4-7]\d{3}\b", table)
        return {cookie: float(age) for cookie, age in found}

    def blocks(self, url=BOTH):
        return {shunt.id for shunt in self.api(lambda api: api.shunts(action="block"), url)}
