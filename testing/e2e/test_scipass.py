"""The `/scipass` routes, on an imported config and a real Open vSwitch."""

import asyncio
import json
import re
import socket
import struct
from contextlib import ExitStack

import aiohttp
import pytest

from spillway.api.values import parse_network
from spillway.inspect.needs import count_entries
from spillway.scipass.importer import convert
from spillway_lab.processes import run
from support import sites
from support.hosts import Tap
from support.scipass import FIREWALL, XML, edited, write_xml
from support.waiting import eventually

pytestmark = pytest.mark.lab

URL = "http://127.0.0.1:8080/scipass"
SWITCH = "/switch/00000000000000a1"
DOMAIN = SWITCH + "/domain/R&E"
GOOD, BAD, LOAD = "/flows/good_flow", "/flows/bad_flow", "/sensor/load"
LOCAL, REMOTE = "192.0.2.10", "198.51.100.20"
HOSTS = {"nw_src": f"{LOCAL}/32", "nw_dst": f"{REMOTE}/32"}
FLOW = HOSTS | {"tp_src": "40000", "tp_dst": "50000"}
LAN, WAN, INSIDE, OUTSIDE, SENSORS = 1, 3, 4, 5, {6, 7}
PORTS = range(1, 10)
# The entry that names the switch's controller belongs to no domain.
MARK = 1
OTHER_CLIENTS = sites.TOML[sites.TOML.index("[clients.admin]") :]


async def start(harness, xml=XML, edit=lambda toml: toml):
    toml = convert(write_xml(harness.folder, xml), [parse_network("127.0.0.1")]).toml
    await harness.start(edit(toml) + OTHER_CLIENTS)


def limited(keys):
    return lambda toml: sites.with_keys(toml, "clients.scipass", keys)


async def call(path, body=None, *, status=200, client=None, source="127.0.0.1", headers=None):
    if client:
        headers = {"Authorization": f"Bearer {sites.token_of(client)}"}
    data = json.dumps(body) if isinstance(body, dict) else body
    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(local_addr=(source, 0))) as session,
        session.request("PUT" if body else "GET", URL + path, data=data, headers=headers) as answer,
    ):
        assert answer.status == status, await answer.text()
        return await answer.json()


async def refused(path, body, status, **options):
    answer = await call(path, body, status=status, **options)
    assert answer["success"] == 0
    return answer["reason"]


def outputs(port=LAN, proto="tcp", local_port=40000):
    """Return where the switch sends a packet of the flow that comes in at this port."""
    local, remote = (LOCAL, local_port), (REMOTE, 50000)
    src, dst = (remote, local) if port == WAN else (local, remote)
    packet = f"nw_src={src[0]},nw_dst={dst[0]},{proto}_src={src[1]},{proto}_dst={dst[1]}"
    packet += ",tcp_flags=ack" * (proto == "tcp")
    trace = run("ovs-appctl", "ofproto/trace", "border", f"in_port={port},{proto},{packet}")
    return {int(n) for n in re.findall(r"^ +output:(\d+)$", trace, re.MULTILINE)}


@pytest.fixture
def cabled(harness):
    """Put a cable in each port of the switch. `farN` is the other end of port N's cable."""
    for port in PORTS:
        run("ip", "link", "add", f"near{port}", "type", "veth", "peer", "name", f"far{port}")
        for end in ("near", "far"):
            run("ip", "link", "set", f"{end}{port}", "addrgenmode", "none")
            run("ip", "link", "set", f"{end}{port}", "up")
    harness.bridges.append("border")
    harness.ovs.add_bridge(
        "border", 0xA1, {f"near{port}": port for port in PORTS}, "127.0.0.1:6653"
    )
    yield harness
    for port in PORTS:
        run("ip", "link", "del", f"near{port}")


async def arrives(marker, local_port, at):
    """Send a segment from the LAN. Once it reaches these ports, return all that it reached."""
    segment = struct.pack("!HHIIBBHHH", local_port, 50000, 1, 1, 0x50, 0x10, 1000, 0, 0) + marker
    header = struct.pack("!BBHHHBBH", 0x45, 0, 20 + len(segment), 1, 0, 64, 6, 0)
    addresses = socket.inet_aton(LOCAL) + socket.inet_aton(REMOTE)
    frame = bytes.fromhex("020000000002 020000000001 0800") + header + addresses + segment
    with ExitStack() as stack:
        taps = {port: stack.enter_context(Tap(f"far{port}")) for port in PORTS}
        taps.pop(LAN).socket.send(frame)
        await eventually(lambda: all(taps[port].has(marker) for port in at))
        return {port for port, tap in taps.items() if tap.has(marker)}


async def test_the_bro_scripts_own_request_takes_frames_around_the_firewall(cabled):
    await start(cabled)
    [sensor] = outputs() & SENSORS
    assert await arrives(b"another connection", 40001, {INSIDE, sensor}) == {INSIDE, sensor}

    command = ("curl", "--noproxy", "*", "-s", "-X", "PUT", "-d", json.dumps(FLOW), URL + GOOD)
    assert json.loads(await asyncio.to_thread(run, *command)) == {"success": 1}
    cabled.ovs.empty_cache()
    assert await arrives(b"the good flow", 40000, {WAN}) == {WAN}
    assert outputs(WAN) == {LAN}
    # The ports count: the rest of the host pair's traffic is still inspected.
    assert await arrives(b"another connection", 40001, {INSIDE, sensor}) == {INSIDE, sensor}
    assert outputs(proto="udp") == {INSIDE, sensor}

    [shunt] = await cabled.admin.shunts()
    assert (shunt.client, shunt.match, shunt.idle_timeout) == ("scipass", sites.flow(), 120)
    assert shunt.deadline - shunt.installed_at == pytest.approx(86400, abs=20)
    # In each direction, one entry is for data and one for the close.
    out, _, back, _ = await call("/flows/get_good_flows")
    assert (out["dpid"], out["domain"]) == ("00000000000000a1", "R&E")
    assert out["actions"] == [{"type": "output", "port": "3"}]
    assert out["header"].items() >= (HOSTS | {"phys_port": 1, "tp_src": 40000}).items()
    assert (back["header"]["phys_port"], back["header"]["tcp_dst"]) == (3, 40000)
    assert await call("/flows/get_bad_flows") == []


async def test_a_flow_has_a_shunt_on_each_vlan_that_it_is_sent_for(harness):
    await start(harness)
    for vlan in (30, "30", 40):
        await call(GOOD, FLOW | {"dl_vlan": vlan})
    assert sorted(shunt.match.vlan for shunt in await harness.admin.shunts()) == [30, 40]


async def test_the_routes_are_off_by_default(harness):
    await harness.start()
    with pytest.raises(aiohttp.ClientConnectorError):
        await call("/switches")


async def test_only_listed_sources_go_without_a_token(harness):
    await start(harness)
    away = {"source": "127.0.0.2"}
    assert "127.0.0.2 is not in scipass.open_to" in await refused(GOOD, FLOW, 401, **away)
    await refused("/switches", None, 401, **away)
    await refused(GOOD, FLOW, 401, headers={"X-Forwarded-For": "127.0.0.1"}, **away)
    await refused(GOOD, FLOW, 401, headers={"Origin": "http://example.org"})
    await refused(GOOD, FLOW, 401, headers={"Authorization": "Bearer "})
    await refused(GOOD, FLOW, 401, client="stranger")
    assert "may only read" in await refused(GOOD, FLOW, 403, client="viewer")
    assert "may only read" in await refused(
        LOAD, {"sensor_id": "zeek-1", "load": 1}, 403, client="viewer"
    )
    assert "may not block" in await refused(BAD, FLOW, 403, client="zeek")
    assert harness.shunt_flows() == []

    await call(GOOD, FLOW, client="zeek", **away)
    assert [shunt.client for shunt in await harness.admin.shunts()] == ["zeek"]
    assert len(await call("/flows/get_good_flows", client="viewer")) == 4
    assert await call("/flows/get_good_flows") == []
    assert len(await call(SWITCH + "/flows")) == len(harness.flows()) - 4 - MARK


async def test_bad_bodies_are_refused_by_name_and_never_run(harness, caplog):
    await start(harness)
    witness = harness.folder / "ran"
    for body, status, reason in [
        (f"open({str(witness)!r}, 'w')", 400, "Invalid JSON"),
        (str(FLOW), 400, "double quotes"),
        (b"\xff\xfe", 400, "cannot be read"),
        ("[" * 50_000, 400, "Invalid JSON"),
        ("[]", 400, "object"),
        (" " * 70_000, 413, "at most 65536 bytes"),
        *((FLOW | {"dl_vlan": vlan}, 400, "dl_vlan") for vlan in (None, 4095)),
        (HOSTS | {"tp_scr": 1, "tp_dst": 2}, 400, "tp_scr"),
        *((FLOW | {"tp_src": port}, 400, "tp_src") for port in (None, "", "0", 65536, 1.5, True)),
        (FLOW | {"tcp_src": 1}, 400, "tp_src is 40000, but tcp_src is 1"),
        (HOSTS | {"tcp_src": 1, "udp_dst": 2}, 400, "both tcp_ and udp_"),
        (FLOW | {"nw_dst": "198.51.100.0/24"}, 400, "nw_dst: 198.51.100.0/24 is more than one"),
        (FLOW | {"nw_dst": "2001:db8:2::1"}, 400, "both be IPv4"),
        ({"nw_src": LOCAL}, 400, "nw_dst"),
        (FLOW | {"idle_timeout": "-1"}, 400, "idle_timeout"),
        (FLOW | {"nw_src": "203.0.113.1"}, 403, "no address in a local prefix"),
    ]:
        for route in (GOOD, BAD):
            assert reason in await refused(route, body, status)
    assert harness.shunt_flows() == []
    assert not witness.exists()
    logged = [line for line in caplog.messages if line.startswith("refused 127.0.0.1")]
    assert "Invalid JSON" in logged[0]
    assert 20 <= len(logged) < 40


async def test_a_good_flow_names_a_connection_unless_its_client_may_ask_for_more(harness):
    await start(harness, edited(FIREWALL, ""))
    assert "must name both ports" in await refused(GOOD, HOSTS, 403)
    assert "must name both ports" in await refused(GOOD, HOSTS | {"tp_dst": 50000}, 403)
    assert outputs(local_port=7) & SENSORS
    await call(GOOD, HOSTS, client="admin")
    assert outputs(local_port=7) == {WAN}


async def test_spellings_of_a_flow(harness):
    await start(harness)
    await call(GOOD, HOSTS | {"udp_src": 40000, "udp_dst": "50000", "idle_timeout": "0"})
    assert (outputs(proto="udp"), INSIDE in outputs()) == ({WAN}, True)
    hosts = {"nw_src": "2001:db8:2::20/128", "nw_dst": "2001:db8:1::10"}
    await call(GOOD, hosts | {"tcp_src": 1, "tp_src": 1, "tcp_dst": 2, "idle_timeout": "45"})
    shunts = {shunt.idle_timeout: shunt.match for shunt in await harness.admin.shunts()}
    assert shunts == {
        86400: sites.flow(proto="udp"),
        45: sites.flow(1, 2, "2001:db8:2::20", "2001:db8:1::10"),
    }


async def test_a_bad_flow_is_dropped_whatever_its_protocol_and_priority(harness):
    await start(harness)
    await call(GOOD, FLOW | {"priority": "65535"})
    assert await call(BAD, FLOW | {"priority": 1}) == {"success": 1}
    for proto in ("tcp", "udp"):
        assert outputs(LAN, proto) == outputs(WAN, proto) == set()
    assert INSIDE in outputs(local_port=40001)
    rows = await call("/flows/get_bad_flows")
    assert {(row["header"]["nw_proto"], len(row["actions"])) for row in rows} == {(6, 0), (17, 0)}
    await call(BAD, HOSTS)
    assert outputs(local_port=40001) == set()


async def test_a_repeated_flow_is_one_shunt_until_it_ends(harness):
    await start(harness)
    reverse = {"nw_src": REMOTE, "nw_dst": LOCAL, "tcp_src": 50000, "tcp_dst": 40000}
    await asyncio.gather(*(call(GOOD, body) for body in [FLOW, reverse] * 5))
    [first] = await harness.admin.shunts()
    await harness.stop()
    await start(harness)
    await call(GOOD, FLOW)
    assert [shunt.id for shunt in await harness.admin.shunts()] == [first.id]

    await harness.admin.revoke(first.id, client="scipass")
    assert "admin revoked scipass/" in (await call(GOOD, FLOW, status=409))["reason"]
    await harness.admin.release_hold((await harness.admin.holds()).revokes[0].id)
    await call(GOOD, FLOW | {"idle_timeout": 0.3})
    await eventually(lambda: not harness.controller.shunts.active and not harness.shunt_flows())
    await call(GOOD, FLOW)
    assert outputs() == {WAN}


async def test_the_clients_limits_hold(harness):
    keys = 'never_bypass = ["198.51.100.99"]\nmax_lifetime = "1m"\nburst = 2\nrate = 0.001'
    await start(harness, edit=limited(keys))
    assert "never_bypass" in await refused(GOOD, FLOW | {"nw_dst": "198.51.100.99"}, 403)
    for port in (1, 2):
        await call(GOOD, FLOW | {"tp_src": port})
    await refused(GOOD, FLOW, 429)
    assert max(harness.timeouts()) <= 61
    assert INSIDE in outputs()


async def test_max_flow_count_holds(harness):
    await start(harness, edited('max_flow_count="400"', 'max_flow_count="60"'))
    room = 54 - MARK - count_entries(harness.controller.config, "border")
    for port in range(1, room // 4 + 1):
        await call(GOOD, FLOW | {"tp_src": port})
    assert "the table is full: 60 entries" in await refused(GOOD, FLOW, 409)
    assert len(harness.flows()) <= 60


async def test_no_half_of_a_bad_flow_stays_behind(harness):
    await start(harness, edit=limited("burst = 1\nrate = 0.001"))
    await refused(BAD, FLOW, 429)
    assert (harness.shunt_flows(), await harness.admin.shunts()) == ([], [])


async def test_no_success_without_the_switch(harness):
    await start(harness)
    harness.point_switch_at(1)
    await harness.until_state("disconnected")
    assert "disconnected" in await refused(GOOD, FLOW, 503)
    assert await call("/switches") == []


async def test_inline_sends_inbound_traffic_to_the_lan(harness):
    await start(harness, edited("SciDMZ", "InlineIDS"))
    assert outputs(WAN) - SENSORS == {LAN} != outputs(WAN)
    await call(GOOD, FLOW)
    assert (outputs(WAN), outputs(LAN)) == ({LAN}, {WAN})


@pytest.mark.parametrize(("mode", "taps"), [("Balancer", ["1", "2"]), ("SimpleBalancer", ["any"])])
async def test_a_passive_domain_whitelists_and_cannot_block(harness, mode, taps):
    await start(harness, edited("SciDMZ", mode))
    assert "is passive" in await refused(BAD, FLOW, 403)
    assert outputs() & SENSORS
    await call(GOOD, FLOW)
    assert outputs() == set()
    assert [shunt.action for shunt in await harness.admin.shunts()] == ["whitelist"]
    assert [port["port_id"] for port in (await call(DOMAIN))["ports"]["lan"]] == taps


async def test_a_flow_goes_into_every_domain_that_it_touches_or_into_none(harness):
    annex = sites.SECOND_DOMAIN + 'never_bypass = ["203.0.113.9"]\n'
    await start(harness, edit=lambda toml: toml.replace("= 400", "= 2000") + annex)
    await refused(GOOD, FLOW | {"nw_dst": "203.0.113.9"}, 403)
    assert harness.shunt_flows() == []
    await call(GOOD, FLOW | {"nw_dst": "203.0.113.8"})
    assert {row["domain"] for row in await call("/flows/get_good_flows")} == {"R&E", "annex"}
    own, other = await call(DOMAIN + "/flows"), await call(SWITCH + "/domain/annex/flows")
    assert {row["header"]["phys_port"] for row in other} == {11, 12, 13, 14}
    assert await call(SWITCH + "/flows") == own + other
    assert len(own + other) == len(harness.flows()) - MARK


async def test_the_entries_of_a_cluster_are_listed_as_the_switch_has_them(harness):
    await harness.start(sites.CLUSTER + '[scipass]\nenabled = true\nclient = "zeek"\n')
    rows = await call("/switch/0000000000000001/flows", client="viewer")
    listed = sorted(int(action["port"]) for row in rows for action in row["actions"])
    assert listed == sorted(map(int, re.findall(r"output:(\d+)", " ".join(harness.flows()))))


async def test_a_load_reaches_the_balancer(harness):
    await start(harness, edited('"zeek-3"', '"zeek #2"'))
    for load in (-0.1, "-1", 1.5, "busy", "nan", float("nan"), "1e999", None, True, [1]):
        assert "load" in await refused(LOAD, {"sensor_id": "zeek-1", "load": load}, 400)
    assert "no sensor bro" in await refused(LOAD, {"sensor_id": "bro", "load": 0.5}, 404)
    assert await call(LOAD, {"sensor_id": "zeek #2", "load": "0.75"}) is None
    assert await call(LOAD, {"sensor_id": "zeek-4", "load": 1}) is None

    groups = (await harness.admin.status()).domains[0].groups
    assert [group.sensors[0].load for group in groups] == [None, 0.75, 0.75, 1]
    assert (await call(DOMAIN + "/sensor_group/south hall"))["load"] == 0.75


async def test_the_old_urls_describe_the_site(cabled):
    await start(cabled)
    [switch] = await call("/switches")
    port = switch.pop("ports")[0]
    assert switch == {"dpid": "00000000000000a1", "address": "127.0.0.1", "is_active": True}
    assert " ".join(port) == "port_no mac_addr name config state curr advertised supported peer"
    assert (port["port_no"], port["name"]) == (1, "near1")
    assert await call(SWITCH + "/domains") == ["R&E"]

    domain = await call(DOMAIN)
    assert domain == await call("/switch/a1/domain/R%26E") == await call(SWITCH + "/domain/R-E")
    assert (domain["config"]["max_prefixes"], domain["config"]["mostSpecificPrefixLen"]) == (24, 30)
    ids = {kind: [port["port_id"] for port in ports] for kind, ports in domain["ports"].items()}
    assert ids == {"lan": ["1", "2"], "wan": ["3"], "fw_lan": ["4"], "fw_wan": ["5"]}
    assert domain["ports"]["lan"][1]["prefixes"] == [
        {"type": "v4", "prefix": "192.0.2.128/25", "prefix_str": "192.0.2.128/25"}
    ]

    groups = await call(DOMAIN + "/sensor_groups")
    assert {n: (g["admin_state"], g["status"], bool(g["prefixes"])) for n, g in groups.items()} == {
        "north": ("active", 1, True),
        "south hall": ("active", 1, True),
        "old": ("disabled", 0, False),
        "reserve": ("disabled", 0, False),
    }
    assert not re.search(r"output:[89]", "".join(cabled.flows()))
    assert sum(len(g["prefixes"]) for g in groups.values()) == domain["config"]["prefixCount"]
    sensor = {"sensor_id": "zeek #2", "port_id": "7", "status": 1, "load": 0}
    assert groups["south hall"]["sensors"] == {"zeek #2": sensor}
    assert await call(DOMAIN + "/sensor_group/south%20hall/sensor/zeek%20%232") == sensor

    assert "no switch 00000000000000a2" in await refused("/switch/a2/domains", None, 404)
    assert "there are: R&E" in await refused(SWITCH + "/domain/annex", None, 404)
    await refused(DOMAIN + "/sensor_group/north/sensor/zeek-3", None, 404)


async def test_a_sensor_that_goes_down_says_so_and_loses_its_prefixes(cabled):
    await start(cabled)
    assert [await call(DOMAIN + f"/sensor/{name}") for name in ("zeek-1", "bro")] == [1, -1]
    run("ip", "link", "set", "far6", "down")

    async def emptied():
        return not (await call(DOMAIN + "/sensor_group/north"))["prefixes"]

    await eventually(emptied)
    assert await call(DOMAIN + "/sensor/zeek-1") == 0
