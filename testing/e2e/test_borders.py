"""The guide's routed borders, with a Linux router as the firewall and real connections."""

import socket
import tomllib
from contextlib import ExitStack, contextmanager
from itertools import permutations

import pytest

from spillway.api.holds import HoldRequest
from spillway.api.messages import Refusal
from spillway_lab.cables import ip
from spillway_lab.lab import FOLDER, Settings, running
from spillway_lab.network import CAMPUS, DTN, FIREWALL, REMOTE
from spillway_lab.processes import run, wait_for
from spillway_lab.routers import LOCAL_GATEWAY, change_mac
from spillway_lab.topologies import BRIDGE, CORE, SECOND_BRIDGE, TOPOLOGIES, WAN_ROUTER
from support.daemons import controller_stopped, reload
from support.firewalls import (
    MIB,
    add,
    crosses,
    flow_of,
    stream,
    survives,
    tcp_pair,
    udp_pair,
)
from support.hosts import Tap, fresh_port, on_host
from support.sites import block, bypass

pytestmark = [pytest.mark.lab, pytest.mark.slow]

ROUTED = [name for name, topology in TOPOLOGIES.items() if topology.links]
both_families = pytest.mark.parametrize("family", ["ipv4", "ipv6"])
only_on = pytest.mark.only_on
OSPF, ALL_OSPF_ROUTERS = 89, "224.0.0.5"


@pytest.fixture(scope="module", params=ROUTED)
def running_lab(request):
    settings = Settings(topology=request.param, zeek=False, rtt_ms=0, firewall_mbps=None)
    with running(settings) as lab:
        yield lab


def status(lab):
    return lab.api(lambda api: api.status()).domains[0]


def refusal_of(lab, request):
    with pytest.raises(Refusal) as refused:
        add(lab, request)
    return f"{refused.value.code}: {refused.value.reason}"


@contextmanager
def bypassed(lab, family="ipv4"):
    """Yield both ends of a connection that has a bypass, and the bypass's name."""
    client, server = tcp_pair(family=family)
    with client, server:
        name = add(lab, bypass(flow_of(client)))
        until_bypassed(lab, client, server)
        yield client, server, name


def past_the_firewall(lab, act, allowance=0):
    """Repeat `act` until its packets skip the firewall, and return what it gave that time.

    One try is not enough, since a bypass that has been slow may be rechecked at any moment.
    """

    def attempt():
        before = lab.network.firewall_bytes()
        result = act()
        return [result] if lab.network.firewall_bytes() - before <= allowance else None

    return wait_for("the bypass to carry the packets", attempt)[0]


def until_bypassed(lab, client, server, mebibytes=1):
    def exchange():
        stream(client, server, 1)
        stream(server, client, mebibytes)

    past_the_firewall(lab, exchange, MIB / 100)


def headers_beyond_the_switch(lab, source, sink):
    """Send one packet. Return each cable to a LAN or the WAN that it was on, with its headers."""
    cables = [
        cable.name
        for switch in lab.settings.layout.switches
        for cable in switch.cables
        if cable.name.startswith(("lan", "wan"))
    ]
    with ExitStack() as stack:
        taps = {name: stack.enter_context(Tap(name)) for name in cables}
        marker = crosses(source, sink)
        # A frame may take either member of an aggregate.
        return {
            (name.removesuffix("-a").removesuffix("-b"), *tap.headers(marker))
            for name, tap in taps.items()
            if tap.has(marker)
        }


@both_families
def test_a_bypass_sends_the_firewalls_headers_and_its_connection_outlives_it(lab, family):
    client, server = tcp_pair(family=family)

    def headers():
        return [headers_beyond_the_switch(lab, *way) for way in permutations((client, server))]

    with client, server:
        through = headers()
        for came, went in (sorted(each, key=lambda h: -h[-1]) for each in through):
            assert went[-1] == came[-1] - 1
        name = add(lab, bypass(flow_of(client)))
        assert past_the_firewall(lab, headers) == through

        until_bypassed(lab, client, server, 20)
        wait_for("the count", lambda: lab.api(lambda api: api.get(name)).shunt.bytes_in > 10 * MIB)
        lab.api(lambda api: api.revoke(name))
        assert survives(lab, server, client)


@both_families
def test_udp_is_bypassed_once_a_handshake_has_shown_the_next_hops(lab, family):
    for end in tcp_pair(family=family):
        end.close()
    near, far = udp_pair(family)
    with near, far:
        crosses(near, far)
        add(lab, bypass(flow_of(near, "udp")))
        past_the_firewall(lab, lambda: (crosses(near, far), crosses(far, near)))


@only_on("routed", "two-switches")
@pytest.mark.parametrize(
    ("change", "family"),
    [("mac", "ipv4"), ("route", "ipv6"), ("firewall", "ipv4"), ("firewall", "ipv6")],
)
def test_a_bypass_follows_a_failover(lab, change, family):
    link = lab.settings.layout.links[0]
    with bypassed(lab, family) as (client, server, name):
        if change == "mac":
            next_hop = change_mac(WAN_ROUTER, link.name)
        elif change == "route":
            next_hop = lab.network.routers.replace_next_hop(link.name)
        else:
            for each in lab.settings.layout.links:
                change_mac(FIREWALL, each.inside), change_mac(FIREWALL, each.outside)
            next_hop = None
        until_bypassed(lab, client, server)
        assert lab.api(lambda api: api.get(name)).status == "installed"
        assert next_hop in {None, *(each.mac for each in status(lab).next_hops)}


@only_on("two-uplinks", "two-switches")
def test_a_bypass_follows_its_connection_from_one_link_to_the_other(lab):
    first, last = (link.name for link in lab.settings.layout.links)
    with bypassed(lab) as (client, server, _):
        for out, back in (last, first), (first, last):
            before = [headers_beyond_the_switch(lab, server, client)]
            lab.network.routers.steer(out=out, back=back)
            until_bypassed(lab, client, server)
            assert [headers_beyond_the_switch(lab, server, client)] != before


@only_on("two-uplinks")
def test_a_bypass_outlives_either_member_of_an_aggregate(lab):
    with bypassed(lab) as (client, server, _):
        for member in ("wan-a", "wan-b"):
            ip(None, f"link set {member} down")
            try:
                until_bypassed(lab, client, server)
            finally:
                ip(None, f"link set {member} up")
                wait_for("the bonds", lab.ovs.bonds_are_up)


@only_on("two-switches")
@pytest.mark.parametrize("lost", [BRIDGE, SECOND_BRIDGE])
def test_a_bypass_outlives_either_switch(lab, lost):
    with bypassed(lab) as (client, server, _):
        lab.network.set_cables(lost, up=False)
        try:
            until_bypassed(lab, client, server)
        finally:
            lab.network.set_cables(lost, up=True)
        until_bypassed(lab, client, server)


def test_one_sensor_gets_both_directions_as_they_arrived(lab):
    client, server = tcp_pair(near=CAMPUS)
    with client, server:
        for source, sink in (client, server), (server, client):
            came = max(headers_beyond_the_switch(lab, source, sink), key=lambda h: h[-1])
            with Tap("sensor-a") as sensor:
                marker = crosses(source, sink)
                wait_for("the copy", lambda: sensor.has(marker))  # noqa: B023
                assert sensor.headers(marker) == came[1:]


@only_on("two-switches")
def test_both_switches_send_a_host_to_the_same_sensor_as_sensors_come_and_go(lab):
    def sensors(groups):
        reload(lab, lambda config: config["domains"]["campus"].update(sensor_groups=groups))

    def until_both_directions_reach(name):
        def is_copied(source, sink):
            with Tap(name) as sensor:
                marker = crosses(source, sink)
                crosses(sink, source)
                return sensor.has(marker)

        wait_for(name, lambda: is_copied(client, server) and is_copied(server, client))

    client, server = tcp_pair()
    with client, server, ExitStack() as undo:
        sensors({"a": {"sensors": {"zeek": 6}}, "b": {"sensors": {"spare": 7}}})
        undo.callback(sensors, {"a": {"sensors": {"zeek": 6}}})
        lab.api(lambda api: api.drain("campus", "a"))
        until_both_directions_reach("sensor-b")
        lab.api(lambda api: api.restore("campus", "a"))
        # This cable is on the second switch, and the first must move its direction too.
        ip(None, "link set tap-b-2 down")
        undo.callback(ip, None, "link set tap-b-2 up")
        until_both_directions_reach("sensor-a")


def test_the_rates_tell_the_bypass_from_the_firewall(lab):
    def is_all_bypassed():
        stream(client, server, 1), stream(server, client, 1)
        rates = status(lab).rates
        return rates and min(rates.bypass, rates.lan, rates.wan) > max(1e6, 5 * rates.firewall)

    with bypassed(lab) as (client, server, _):
        wait_for("the rates", is_all_bypassed)


def test_neighbours_are_found_and_the_firewall_itself_is_reached(lab):
    layout = lab.settings.layout
    for host in (DTN.name, FIREWALL, WAN_ROUTER, *[CORE] * layout.has_core):
        ip(host, "neighbour flush all")
    for family in ("ipv4", "ipv6"):
        for end in tcp_pair(family=family):
            end.close()
    for link in layout.links:
        for address in lab.network.routers.next_hop(link.name):
            run("ping", "-c1", "-w10", address, host=FIREWALL)
    for address in LOCAL_GATEWAY:
        run("ping", "-c1", "-w10", address, host=DTN.name)


def test_a_routing_protocol_passes_between_the_firewall_and_each_neighbour(lab):
    def speaker(host, interface):
        with on_host(host):
            made = socket.socket(socket.AF_INET, socket.SOCK_RAW, OSPF)
        made.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
        return made

    layout = lab.settings.layout
    for link in layout.links:
        campus = (CORE, link.name) if layout.has_core else (DTN.name, "eth0")
        for near, far in ((link.inside, campus), (link.outside, (WAN_ROUTER, link.name))):
            for sender, receiver in ((FIREWALL, near), far), (far, (FIREWALL, near)):
                with on_host(receiver[0]):
                    tap = Tap(receiver[1])
                with tap, speaker(*sender) as router:
                    router.sendto(b"hello, neighbour", (ALL_OSPF_ROUTERS, 0))
                    wait_for(f"{sender}'s hello", lambda: tap.has(b"hello, neighbour"))  # noqa: B023


def test_a_block_a_hold_and_a_trace_work(lab):
    with bypassed(lab) as (client, server, name):
        ends = (":".join(map(str, end.getsockname())) for end in (client, server))
        trace = run(
            *("env", f"SPILLWAY_TOKEN={lab.token}", "spillway", "trace"), *ends, "--proto=tcp"
        )
        assert f"admin/{name}" in trace
        lab.api(lambda api: api.hold("drill", HoldRequest(target="all", duration=60)))
        lab.api(lambda api: api.release_hold("drill"))
        assert survives(lab, client, server)
        name = add(lab, block(REMOTE.ipv4))
        before = lab.network.firewall_bytes()
        client.send(b"out"), server.send(b"in")
        shunt = lambda: lab.api(lambda api: api.get(name)).shunt  # noqa: E731
        wait_for("the drops", lambda: shunt().bytes_in and shunt().bytes_out)
        assert lab.network.firewall_bytes() == before


def test_a_standing_bypass_carries_what_the_firewall_has_admitted(lab):
    standing = {"perfsonar": {"host": DTN.ipv4, "proto": "tcp", "ports": [7001], "side": "either"}}
    reload(lab, lambda config: config["domains"]["campus"].update(standing_bypasses=standing))
    try:
        lab.wait_for_switch()
        client, server = tcp_pair(7001)
        with client, server:
            until_bypassed(lab, client, server)
    finally:
        reload(lab, lambda config: config["domains"]["campus"].pop("standing_bypasses"))


@only_on("one-armed", "two-switches")
def test_a_bypass_outlives_a_restart_of_the_controller(lab):
    with bypassed(lab) as (client, server, _):
        with controller_stopped(lab):
            stream(client, server, 2)
        until_bypassed(lab, client, server)


@only_on("routed")
def test_a_translated_connection_is_refused_and_carries_on(lab):
    port = fresh_port()
    chain = f"chain c {{ type nat hook postrouting priority srcnat; tcp dport {port} masquerade; }}"
    run("nft", f"table ip nat {{ {chain}; }}", host=FIREWALL)
    client, server = tcp_pair(port)
    with client, server:
        assert server.getpeername()[0] != DTN.ipv4
        refusal = refusal_of(lab, bypass(flow_of(client)))
        assert refusal.startswith("forbidden: the firewall translates this connection (NAT)")
        assert survives(lab, client, server)


@only_on("routed")
def test_a_bridging_config_around_the_router_is_named_and_gets_no_bypass(lab):
    def take_for_a_bridge(config):
        campus = config["domains"]["campus"]
        del campus["firewall"]["routed"], campus["transfer_nodes"]

    def mismatches():
        for end in tcp_pair():
            end.close()
        return status(lab).mismatches

    right = tomllib.loads((FOLDER / "spillway.toml").read_text())
    reload(lab, take_for_a_bridge)
    try:
        assert [each.code for each in wait_for("the mismatch", mismatches)] == ["routes"]
        client, server = tcp_pair()
        with client, server:
            assert "set routed = true" in refusal_of(lab, bypass(flow_of(client)))
            assert survives(lab, client, server)
    finally:
        reload(lab, lambda config: config.update(right))


def test_a_services_close_reaches_both_the_peer_and_the_firewall(lab):
    port = fresh_port()
    first, its_server = tcp_pair(port)
    with first, its_server:
        name = add(lab, bypass(flow_of(first).model_copy(update={"orig_p": None}), service=True))
        until_bypassed(lab, first, its_server)
        client, server = tcp_pair(port)
        with client, server:
            until_bypassed(lab, client, server)
            listing = "conntrack", "-L", "-p", "tcp", "--sport", client.getsockname()[1]
            wait_for("the agent", lambda: "ESTABLISHED" in run(*listing, host=FIREWALL))
            # The firewall's own copy must not be the one that arrives.
            hook = "{ type filter hook postrouting priority 0; }"
            late = f"add table inet late; add chain inet late out {hook}"
            run("nft", f"{late}; add rule inet late out tcp flags fin drop", host=FIREWALL)
            try:
                for source, sink in ((client, server), (server, client)):
                    source.shutdown(socket.SHUT_WR)
                    assert sink.recv(1) == b""
                wait_for("the close", lambda: "LAST_ACK" in run(*listing, host=FIREWALL))
            finally:
                run("nft", "delete table inet late", host=FIREWALL)
        lab.api(lambda api: api.revoke(name))
        stream(its_server, first, 1)
