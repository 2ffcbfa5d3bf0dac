"""Runs a controller in the test's own event loop, with a real Open vSwitch."""

import asyncio
import re
from contextlib import AsyncExitStack

from spillway.api.client import DEFAULT_URL, Client
from spillway.cli import daemon
from spillway.config.load import load
from spillway.inspect.switches import openflow
from spillway_lab.processes import run
from support import sites
from support.waiting import eventually

SETTINGS = """
[openflow]
poll_interval = "0.1s"
"""


class Harness:
    def __init__(self, ovs, folder):
        self.ovs = ovs
        self.folder = folder
        self.bridges = []
        # The switches that `start` makes get these ports and protocols.
        self.ports, self.protocols = {}, "OpenFlow13"
        self.clients = {name: Client(DEFAULT_URL, sites.token_of(name)) for name in sites.CLIENTS}
        self.admin, self.zeek, self.other, self.viewer = self.clients.values()
        self._running = AsyncExitStack()

    async def start(self, toml=sites.TOML, settings=SETTINGS, state="ready"):
        """Start the controller, and wait until it has programmed every switch."""
        site = load(sites.write_site(self.folder, settings + toml))
        self.daemon = await self._running.enter_async_context(daemon.serving(site))
        self.controller = self.daemon.controller
        for name, switch in site.config.switches.items():
            if name not in self.bridges:
                self.bridges.append(name)
                await asyncio.to_thread(
                    self.ovs.add_bridge,
                    name,
                    switch.dpid,
                    self.ports,
                    "127.0.0.1:6653",
                    self.protocols,
                )
        if state:
            await self.until_state(state)

    @property
    def switches(self):
        return openflow(self.controller).switches

    @property
    def campus(self):
        return self.controller.domains["campus"]

    async def request_many(self, requests):
        """Make these requests as the operator, with the ids 0, 1 and so on."""
        numbered = list(enumerate(requests))
        for start in range(0, len(numbered), 50):
            some = numbered[start : start + 50]
            await asyncio.gather(*(self.admin.request(str(n), request) for n, request in some))

    async def reload(self, toml=sites.TOML, settings=SETTINGS):
        """Reload with this config, and return whether the controller took it."""
        return await self.daemon.reload(sites.write_site(self.folder, settings + toml))

    async def until_state(self, state):
        await eventually(lambda: all(s.state == state for s in self.controller.status().switches))

    async def stop(self):
        await self._running.aclose()

    async def close(self):
        await self.stop()
        for client in self.clients.values():
            await client.__aexit__()
        for bridge in self.bridges:
            run("ovs-vsctl", "del-br", bridge)

    def point_switch_at(self, port, bridge="border"):
        run("ovs-vsctl", "set", "controller", bridge, f'target="tcp:127.0.0.1:{port}"')

    def flows(self, bridge="border"):
        """Return the switch's entries as ovs-ofctl prints them."""
        return sorted(self.ovs.ofctl("--no-stats", "dump-flows", bridge).splitlines())

    def packet_flows(self, bridge="border"):
        """Return the switch's entries, except the one that marks the table."""
        return [flow for flow in self.flows(bridge) if "cookie=0x5352" not in flow]

    def shunt_flows(self, bridge="border"):
        return [flow for flow in self.flows(bridge) if re.search(r"priority=[4-7]\d{3}\b", flow)]

    def timeouts(self):
        return {
            int(m[1]) if (m := re.search(r"hard_timeout=(\d+)", f)) else 0
            for f in self.shunt_flows()
        }

    async def ended(self, client, shunt_id):
        async def outcome():
            found = await self.admin.get(shunt_id, client=client)
            return found.status == "ended" and found

        return await eventually(outcome)
