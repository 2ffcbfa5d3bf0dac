"""A controller process of any version with two real switches, and the ways to talk to it."""

import asyncio
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import aiohttp

from spillway_lab.ovs import OpenVSwitch
from spillway_lab.processes import Daemon
from support.cables import Cables
from support.waiting import eventually

CONFIG = Path(__file__).with_name("site.toml")
API = "http://127.0.0.1:8653"
SPILLWAY = sys.executable, "-m", "spillway"
# Each switch's datapath id, ports and protocol.
SWITCHES = {"border": (1, range(1, 19), "OpenFlow13"), "old": (2, range(21, 24), "OpenFlow10")}
_STATISTICS = re.compile(r"(duration|n_packets|n_bytes|idle_age|hard_age)=[\d.]+s?, ")


def token_of(client):
    return f"{client}-token-0123456789abcdef"


def bearer(client):
    return {"Authorization": f"Bearer {token_of(client)}"} if client else {}


def flow(orig_p, resp_p=50000, orig_h="192.0.2.10", resp_h="198.51.100.20", proto="tcp"):
    return {"proto": proto, "orig_h": orig_h, "orig_p": orig_p, "resp_h": resp_h, "resp_p": resp_p}


class Deployment:
    def __init__(self, folder, ovs, cables, session):
        self.folder, self.ovs, self.cables, self.session = folder, ovs, cables, session
        self.controller, self.streams = None, []
        shutil.copy(CONFIG, folder / "spillway.toml")
        for client in tomllib.loads(CONFIG.read_text())["clients"]:
            (folder / f"{client}.token").write_text(token_of(client))

    async def start(self, tree):
        """Start the controller of this source tree, and wait until its switches are ready."""
        self._environment = {"PYTHONPATH": str(tree / "controller")}
        command = *SPILLWAY, "controller", "-c", "spillway.toml"
        self.controller = Daemon(self.folder / "controller.log", command, env=self._environment)

        async def ready():
            assert self.controller.process.poll() is None, self.controller.output()
            with suppress(aiohttp.ClientConnectionError):
                return all(s["state"] == "ready" for s in (await self.get("/status"))["switches"])
            return False

        await eventually(ready, timeout=90)

    async def stop(self):
        await asyncio.to_thread(self.controller.stop, signal.SIGTERM)

    async def fetch(self, method, url, body=None, client="admin"):
        async with self.session.request(method, url, json=body, headers=bearer(client)) as reply:
            is_json = reply.content_type == "application/json"
            return {"http": reply.status, "body": await (reply.json() if is_json else reply.text())}

    async def call(self, method, path, body=None, client="admin"):
        return await self.fetch(method, f"{API}/api/v1{path}", body, client)

    async def must(self, method, path, body=None, client="admin"):
        """Make a call that has to succeed, and return the reply's body."""
        reply = await self.call(method, path, body, client)
        assert reply["http"] == 200, reply
        return reply["body"]

    async def get(self, path):
        return await self.must("GET", path)

    async def domain(self, name):
        return next(d for d in (await self.get("/status"))["domains"] if d["name"] == name)

    async def stream(self, path, client):
        url = f"{API}/api/v1{path}"
        self.streams.append(Stream(await self.session.ws_connect(url, headers=bearer(client))))
        return self.streams[-1]

    async def close_streams(self):
        while self.streams:
            await self.streams.pop().close()

    async def command(self, line):
        """Run `spillway LINE --json` of the controller's version."""
        done = await asyncio.to_thread(
            subprocess.run,
            [*SPILLWAY, *line.split(), "--json"],
            cwd=self.folder,
            env=os.environ | self._environment | {"SPILLWAY_TOKEN": token_of("admin")},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.stdout, done.stderr
        return {"exit": done.returncode, "output": json.loads(done.stdout)}

    async def connect_members(self):
        """Connect as the agents of the cluster, so that fw1 is active. Return fw2's stream."""
        for name, state in ("fw1", "active"), ("fw2", "standby"):
            agent = await self.stream("/firewall", name)
            beat = {"op": "beat", "filtering": True, "ruleset": None, "epoch": 0, "synced": True}
            await agent.socket.send_json(beat | {"hears_peers": True, "problem": None})

            async def has_state(name=name, state=state):
                members = (await self.domain("annex"))["cluster"]["members"]
                return any((m["name"], m["state"]) == (name, state) for m in members)

            await eventually(has_state)
        return agent

    def entries(self):
        """Return each entry of the switches in the words of ovs-ofctl, with its age in seconds."""
        return {
            f"{name}: {_STATISTICS.sub('', line).strip()}": float(age[1])
            for name in SWITCHES
            for line in self.ovs.ofctl("--no-names", "dump-flows", name).splitlines()
            if (age := re.search(r"duration=([\d.]+)s", line))
        }

    def groups(self):
        return sorted(map(str.strip, self.ovs.ofctl("dump-groups", "border").splitlines()[1:]))


class Stream:
    """A WebSocket that is read all the time, since the controller closes one that ignores pings."""

    def __init__(self, socket):
        self.socket, self.messages = socket, []
        self._reader = asyncio.create_task(self._read())

    async def _read(self):
        async for frame in self.socket:
            self.messages.append(frame.json())

    async def take(self, kind):
        """Wait for the oldest unread message of a type."""
        found = await eventually(lambda: [m for m in self.messages if m["type"] == kind])
        self.messages.remove(found[0])
        return found[0]

    async def ask(self, message, kind):
        await self.socket.send_json(message)
        return await self.take(kind)

    async def close(self):
        await self.socket.close()
        await self._reader


@asynccontextmanager
async def deployed(folder):
    """Make the switches and their cables. The caller starts the controller."""
    async with AsyncExitStack() as cleanup:
        ovs = OpenVSwitch(folder)
        cables = Cables([port for _, ports, _ in SWITCHES.values() for port in ports])
        cleanup.callback(cables.close)
        cleanup.callback(ovs.stop)
        for name, (dpid, ports, protocol) in SWITCHES.items():
            ovs.add_bridge(name, dpid, {f"port{n}": n for n in ports}, "127.0.0.1:6653", protocol)
        session = await cleanup.enter_async_context(aiohttp.ClientSession())
        site = Deployment(folder, ovs, cables, session)
        cleanup.callback(lambda: site.controller and site.controller.stop())
        cleanup.push_async_callback(site.close_streams)
        yield site
