"""`spillway trace`, against Open vSwitch's own account of a packet."""

import json
import random
import re
from ipaddress import ip_address

import pytest

from spillway.api.queries import TraceQuery
from spillway.backends.openflow.entries import ACK, FIN, RST, SYN
from spillway_lab.processes import run
from support import sites
from support.commands import spillway
from support.model import Packet
from support.model_frames import frame_of
from support.sites import block, bypass, flow, whitelist, with_keys, with_standing
from support.stored_cluster import CLUSTER, store_active_members

pytestmark = pytest.mark.lab

PAIRS = [
    ("192.0.2.10", "198.51.100.20"),
    ("192.0.2.10", "198.51.100.20"),
    ("192.0.2.10", "192.0.2.200"),
    ("192.0.2.200", "198.51.100.66"),
    ("192.0.2.200", "198.51.100.20"),
    ("2001:db8:1::a", "2001:db8:2::20"),
    ("198.51.100.1", "224.0.0.5"),
]
SITES = {"firewall": sites.TOML, "cluster": CLUSTER, "inline": sites.INLINE, "tap": sites.PASSIVE}


def ovs_trace(packet, in_port):
    """Return the priority of the entry that takes the packet, and the ports that it leaves by."""
    text = run(
        "ovs-appctl", "ofproto/trace", "border", f"in_port={in_port}", frame_of(packet).hex()
    )
    ports = re.findall(r"^ +output:(\d+)$", text, re.MULTILINE)
    return int(re.search(r"priority (\d+)", text)[1]), sorted(map(int, ports))


@pytest.mark.parametrize("kind", SITES)
@pytest.mark.usefixtures("no_samples")
async def test_it_agrees_with_open_vswitch(harness, cables, kind):
    toml = with_standing(with_keys(SITES[kind], "switches.border", "port_masks = true"))
    if kind == "cluster":
        await store_active_members(harness)
    await harness.start(toml)
    requests = [bypass(), whitelist(flow(orig_h="192.0.2.200"))]
    requests += [bypass(flow(None, 50000, "2001:db8:1::a", "2001:db8:2::20", "udp"))]
    for number, request in enumerate(requests + [block()] * (kind != "tap")):
        await harness.admin.request(f"s{number}", request)
    pick, purposes, crossings = random.Random(1).choice, set(), 0
    for _ in range(120):
        src, dst = map(ip_address, pick(PAIRS)[:: pick([1, -1])])
        src_port, dst_port = pick([(40000, 50000), (50000, 40000), (5204, 5204), (5211, 5200)])
        fields = {"src": src, "dst": dst, "src_port": src_port, "dst_port": dst_port}
        fields |= {"proto": pick([6, 6, 6, 17]), "flags": pick([ACK, ACK, SYN, FIN | ACK, RST])}
        fields |= {"fragment": pick([None] * 6 + ["first", "later"])}
        [path] = (await harness.viewer.trace(TraceQuery(**fields))).paths
        packet = Packet(0, multicast=dst.is_multicast, **fields)
        for hop in path.hops:
            priority = int(re.match(r"priority=(\d+)", hop.entry.match)[1])
            ours = priority, sorted(place.port for place in hop.leaves)
            assert ours == ovs_trace(packet, hop.enters.port), packet
        walls = [place for place in path.hops[0].leaves if place.kind == "firewall"]
        assert [(hop.enters.kind, hop.enters.name) for hop in path.hops[1:]] == [
            ("firewall", wall.name) for wall in walls
        ]
        assert all(hop.enters.port != walls[0].port for hop in path.hops[1:])
        crossings += len(walls)
        purposes.add(path.hops[0].entry.purpose)
    assert purposes >= {"default path", "local traffic", "whitelist", "standing bypass"}
    assert bool(crossings) == (kind in ("firewall", "cluster"))


async def test_it_tells_the_path_and_its_cause(harness, cables):
    await harness.start(with_standing(sites.TOML + sites.SECOND_DOMAIN))
    labels = {"policy": "project-x", "user": "alice", "path": "/data/\x1b[2J"}
    await harness.zeek.request("t1", bypass(**labels))
    await harness.other.request("b1", block("198.51.100.66", domain="campus"))
    ends = "192.0.2.10:40000 198.51.100.20:50000"

    assert (await spillway(f"trace {ends}")).splitlines() == [
        "campus, on switch border: directly to WAN port 3; no sensor sees it",
        "  1. LAN port 1 -> WAN port 3",
        "     bypass: priority=4007,tcp,in_port=1,nw_src=192.0.2.10/32,nw_dst=198.51.100.20/32,"
        "tp_src=40000,tp_dst=50000,tcp_flags=0x10/0x17",
        f"Because of bypass zeek/t1: tcp {ends}",
        "  policy: project-x",
        "  user:   alice",
        r"  path:   /data/\x1b[2J",
    ]
    opening = await spillway(f"trace {ends} --flags SYN")
    assert "through the firewall to WAN port 3; copied to zeek-1, suricata-1" in opening
    assert "2. the firewall's outside (port 5) -> WAN port 3" in opening
    assert "Not because of bypass zeek/t1" in opening
    assert "standing bypass perfsonar" in await spillway("trace 198.51.100.7 192.0.2.10:5201")
    blocked = await spillway("trace 198.51.100.66 192.0.2.200 --proto icmp")
    assert "dropped; no sensor" in blocked
    assert "Because of block other/b1" in blocked
    assert "Because" not in await spillway(f"trace {ends} --in-port 2")

    both = json.loads(await spillway("trace 203.0.113.5 192.0.2.10 --json"))["paths"]
    assert [(p["domain"], p["hops"][0]["enters"]["port"]) for p in both] == [
        ("annex", 11),
        ("campus", 3),
    ]
    assert both[0]["warnings"] == ["these ports are down: 13, 15, 12"]

    for line, status, fault in [
        ("192.0.2.10 2001:db8::1", 1, "both be IPv4"),
        ("198.51.100.1 198.51.100.2", 1, "name a domain: campus, annex"),
        (f"{ends} --domain x", 1, "no domain x"),
        (f"{ends} --in-port 99", 1, "no port 99"),
        (f"{ends} --flags sin", 2, "some of fin,syn"),
        (f"{ends} --proto udp --flags syn", 2, "only TCP"),
        ("192.0.2.10:70000 198.51.100.20", 2, "at most 65535"),
    ]:
        assert fault in await spillway(f"trace {line}", status=status)
    assert "role" in await spillway(f"trace {ends}", sites.token_of("zeek"), status=1)
