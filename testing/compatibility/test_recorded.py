"""The API, the commands, the metrics and the switches' entries are as they were recorded."""

import asyncio
import math
import re
from collections import defaultdict
from ipaddress import ip_address

import pytest
from prometheus_client.parser import text_string_to_metric_families

from compatibility import versions
from compatibility.deployment import API, deployed, flow
from compatibility.recordings import assert_as_recorded, differences, stable
from compatibility.workload import SHUNTS
from support.model import Packet
from support.waiting import eventually

SCIPASS = "http://127.0.0.1:8080/scipass"
SWITCH = "/switch/0000000000000001"
TRACE = "/trace?src=192.0.2.10&dst=198.51.100.20&proto=6&src_port=40000&dst_port=50000"
BYPASS = {"action": "bypass", "match": flow(41000)}

# Each call is a method, a path, a body and a client. They are made in this order.
READS = [
    ("GET", path, None, "viewer")
    for path in [
        *("/status", "/whoami", "/shunts", "/shunts?action=block&limit=2", "/shunts?domain=annex"),
        *("/shunts/exact?client=zeek", "/search?q=alice", "/holds/preview?target=project-x"),
        *(TRACE, f"{TRACE}&flags=2", "/switches/old/table"),
    ]
]
REFUSED = [
    ("GET", "/status", None, None),
    ("GET", "/nothing", None, "zeek"),
    ("GET", "/shunts/unknown", None, "zeek"),
    ("GET", "/audit", None, "zeek"),
    ("PUT", "/shunts/misspelt", BYPASS | {"lifetme": 1}, "zeek"),
    ("PUT", "/shunts/read-only", BYPASS, "viewer"),
    ("PUT", "/shunts/exact", BYPASS, "zeek"),
    ("PUT", "/shunts/never", BYPASS | {"match": flow(1, resp_h="198.51.100.200")}, "zeek"),
    ("PUT", "/shunts/wide", {"action": "block", "match": {"prefix": "192.0.2.0/25"}}, "admin"),
    ("PUT", "/shunts/large", BYPASS | {"note": "x" * 70_000}, "zeek"),
]
CHANGES = [
    ("POST", "/shunts/udp/renew", {"lifetime": 5000}, "zeek"),
    ("DELETE", "/shunts/udp?reason=finished", None, "zeek"),
    ("PUT", "/shunts/udp", SHUNTS["udp"][1], "zeek"),
    ("DELETE", "/shunts/unrequested", None, "zeek"),
    ("PUT", "/holds/incident", {"target": "project-x", "duration": 600, "reason": "4711"}, "admin"),
    ("GET", "/shunts/exact", None, "zeek"),
    ("PUT", "/shunts/held", BYPASS | {"policy": "project-x"}, "zeek"),
    ("GET", "/holds", None, "viewer"),
    ("DELETE", "/holds/incident", None, "admin"),
    ("DELETE", "/shunts/mirrored?client=zeek&reason=wrong", None, "admin"),
    ("PUT", "/sensors/zeek-1/load", {"load": 0.25, "dropped": 0.001}, "zeek"),
    ("PUT", "/domains/campus/groups/b/drain", None, "admin"),
    ("DELETE", "/domains/campus/groups/b/drain", None, "admin"),
    ("PUT", "/domains/annex/members/fw2/drain", None, "admin"),
    ("PUT", "/domains/annex/members/fw1/drain", None, "admin"),
    ("DELETE", "/domains/annex/members/fw2/drain", None, "admin"),
    ("PUT", "/domains/annex/cluster", {"active": None}, "admin"),
    ("POST", "/switches/border/adopt", None, "admin"),
    ("GET", "/history?state=ended", None, "viewer"),
    ("GET", "/history?user=alice&host=192.0.2.0/24", None, "zeek"),
    ("GET", "/audit?id=exact", None, "viewer"),
    ("GET", "/audit?id=held", None, "viewer"),
    ("GET", "/audit?actor=admin", None, "viewer"),
]
SCIPASS_READS = [
    *("/switches", "/flows/get_good_flows", f"{SWITCH}/domains", f"{SWITCH}/domain/campus"),
    *(f"{SWITCH}/domain/campus/sensor_groups", f"{SWITCH}/domain/campus/sensor/zeek-1"),
]
READING_COMMANDS = [
    *("status", "sensors list", "firewalls list", "shunts list --domain campus --action block"),
    *("trace 192.0.2.10:40000 198.51.100.20:50000", "hold project-x --dry-run"),
    *("check spillway.toml", "check spillway.toml --preview", "check admin.token"),
    *("check spillway.toml --boot-file --switch old", "token digest admin.token", "init first"),
]
CHANGING_COMMANDS = [
    "shunts add bypass 192.0.2.10:42000 198.51.100.20:50000 --for 2h --id typed --note ticket",
    *("shunts remove typed --reason finished", "shunts history --id typed", "audit --id typed"),
    *("hold 192.0.2.99 --for 1h --id pause --reason 4712", "hold list", "hold release pause"),
    *("sensors drain campus/b", "firewalls drain annex/fw2", "check spillway.toml --probe"),
]
# The values of these depend on time.
UNSTEADY_METRICS = "spillway_install_seconds", "spillway_build_info"


class Visit:
    """Uses a deployment in every way once, and keeps the answers by their subject."""

    def __init__(self, site):
        self.site, self.answers = site, defaultdict(dict)

    def keep(self, subject, question, answer):
        assert question not in self.answers[subject]
        self.answers[subject][question] = stable(answer)

    async def run(self):
        standby = await self.site.connect_members()
        self.keep("streams", "a member's orders", await standby.take("orders"))
        await self.calls(("PUT", f"/shunts/{n}", body, who) for n, (who, body) in SHUNTS.items())
        await self.send_traffic()
        self.read_switches()
        await self.calls(READS + REFUSED)
        await self.read_other_routes()
        await self.commands(READING_COMMANDS)
        await self.calls(CHANGES)
        await self.read_metrics()
        await self.use_streams()
        await self.commands(CHANGING_COMMANDS)
        return self.answers

    async def calls(self, calls):
        for method, path, body, client in calls:
            question = f"{method} {path} as {client}"
            while question in self.answers["api"]:
                question += ", again"
            self.keep("api", question, await self.site.call(method, path, body, client))

    async def commands(self, lines):
        for line in lines:
            self.keep("commands", line, await self.site.command(line))

    async def send_traffic(self):
        """Send frames through one bypass, and wait until they are counted and rates are known."""
        self.site.ovs.empty_cache()
        packet = Packet(1, src=ip_address("192.0.2.10"), dst=ip_address("198.51.100.20"))
        for each, size in (packet, 1000), (packet.answer(3), 200):
            await self.site.cables.until_arrival(self.site.cables.send(each, size))

        async def measured():
            shunts = (await self.site.get("/shunts"))["shunts"]
            domains = (await self.site.get("/status"))["domains"]
            counted = sum(s["bytes_out"] + s["bytes_in"] for s in shunts) == 1200
            rates = [each["rate"] for d in domains for each in d["standing_bypasses"] + d["groups"]]
            rates += [shunt["rate"] for shunt in shunts]
            for paths in (d["rates"] or {"all": None} for d in domains):
                rates += [*paths.pop("groups", {}).values(), *paths.values()]
            return counted and None not in rates

        await eventually(measured, timeout=60)

    def read_switches(self):
        def in_ten_minutes(found):
            return f"hard_timeout=about {math.ceil(int(found[1]) / 600 - 0.5) * 600}"

        entries = [re.sub(r"hard_timeout=(\d+)", in_ten_minutes, e) for e in self.site.entries()]
        # The entry that marks the table has a cookie that is drawn for each store.
        entries = [re.sub(r"cookie=0x5352\w+", "cookie=0x5352...", entry) for entry in entries]
        self.keep("switches", "entries", sorted(entries))
        self.keep("switches", "groups", self.site.groups())

    async def read_other_routes(self):
        for path in "/healthz", "/readyz":
            self.keep("api", path, await self.site.fetch("GET", API + path, client=None))
        described = (await self.site.get("/openapi.json"))["paths"]
        for path, methods in described.items():
            for method, route in methods.items():
                parameters = {p["name"]: p["in"] for p in route.get("parameters", ())}
                self.keep("routes", f"{method.upper()} {path}", parameters)
        good = {"nw_src": "192.0.2.10", "nw_dst": "198.51.100.20", "tp_src": 43000, "tp_dst": 50000}
        added = await self.site.fetch("PUT", f"{SCIPASS}/flows/good_flow", good)
        self.keep("scipass", "/flows/good_flow", added)
        for path in SCIPASS_READS:
            self.keep("scipass", path, await self.site.fetch("GET", SCIPASS + path))

    async def read_metrics(self):
        text = (await self.site.fetch("GET", f"{API}/metrics", client="viewer"))["body"]
        for family in text_string_to_metric_families(text):
            if family.name.startswith("spillway_"):
                steady = family.name not in UNSTEADY_METRICS
                series = {
                    f"{s.name} {stable(dict(sorted(s.labels.items())))}": s.value if steady else 0
                    for s in family.samples
                }
                self.keep("metrics", family.name, {"type": family.type, "series": series})

    async def use_streams(self):
        def keep(question, answer):
            self.keep("streams", question, answer)

        zeek = await self.site.stream("/stream", "zeek")
        keep("welcome", await zeek.take("welcome"))
        agent = await self.site.stream("/firewall", "firewall")
        keep("in_step", await agent.take("in_step"))
        agent.messages.clear()
        request = {"op": "request", "id": "watched", "shunt": BYPASS | {"watched": True}}
        keep("request", await zeek.ask(request, "outcome"))
        keep("keep", await agent.take("keep"))
        keep("renew", await zeek.ask({"op": "renew", "id": "watched", "lifetime": 600}, "outcome"))
        keep("refusal", await zeek.ask({"op": "renew", "id": "no", "lifetime": 600}, "refused"))
        await zeek.socket.send_json({"op": "revoke", "id": "watched", "reason": "finished"})
        keep("return", returning := await agent.take("return"))
        await agent.socket.send_json({"op": "ready", "key": returning["key"]})
        keep("revoke", await zeek.take("outcome"))
        short = {"action": "whitelist", "match": flow(41001)}
        for name, limit in ("expired", {"lifetime": 3}), ("idle", {"idle_timeout": 1}):
            await zeek.ask({"op": "request", "id": name, "shunt": short | limit}, "outcome")
            ended = await zeek.take("outcome")
            keep(name, {key: ended[key] for key in ("id", "status", "reason", "revoked_by")})
        await zeek.socket.send_json({"op": "listen"})
        keep("sync", await zeek.ask({"op": "sync", "last": True}, "synced"))
        node = await self.site.stream("/reports", "node")
        login = {"op": "open", "session": "1", "server": "192.0.2.10", "user": "alice", "clock": 1}
        await node.socket.send_json(login)
        keep("report", await zeek.take("report"))
        await node.close()
        keep("feed_lost", await zeek.take("feed_lost") | {"reason": "<text>"})


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    async def visit():
        async with deployed(tmp_path_factory.mktemp("site")) as site:
            await site.start(tree)
            return await Visit(site).run()

    tree = versions.under_test(tmp_path_factory.mktemp("source"))
    return asyncio.run(visit())


@pytest.mark.lab
@pytest.mark.parametrize(
    "subject", ["api", "routes", "streams", "scipass", "commands", "metrics", "switches"]
)
def test_nothing_is_changed_or_lost(answers, subject):
    assert_as_recorded(subject, answers[subject])


@pytest.mark.parametrize(
    ("new", "count"),
    [
        ({"a": [1, {"b": True, "added": 1}], "added": 2}, 0),
        ({"a": [2, {"b": 1}]}, 2),
        ({"a": [1, {}]}, 1),
        ({"a": [1, {"b": True}, 3]}, 1),
        ({"a": None}, 1),
    ],
)
def test_only_an_added_field_is_no_difference(new, count):
    assert len(list(differences({"a": [1, {"b": True}]}, new))) == count
