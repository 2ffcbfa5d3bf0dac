"""Real packets through the switch and the firewall."""

import os
import socket
import struct
import time

import pytest

from spillway_lab.network import CAMPUS, DTN, REMOTE
from spillway_lab.processes import run, wait_for
from support.firewalls import add, crosses, flow_of, udp_pair
from support.hosts import Tap, connect, make_socket, send_checked
from support.sites import block, bypass, flow, whitelist

pytestmark = pytest.mark.lab

both_families = pytest.mark.parametrize("family", ["ipv4", "ipv6"])


@both_families
@pytest.mark.parametrize("size", [8900, 30000], ids=["jumbo", "fragments"])
def test_large_datagrams_cross_the_firewall_both_ways(lab, family, size):
    near, far = udp_pair(family)
    before = lab.network.firewall_bytes()
    with near, far:
        crosses(near, far, size)
        crosses(far, near, size)
    assert lab.network.firewall_bytes() - before >= 2 * size


@both_families
def test_an_icmp_error_comes_back(lab, family):
    near, far = udp_pair(family)
    far.close()
    with near:
        near.send(b"anyone there?")
        with pytest.raises(ConnectionRefusedError):
            near.recv(100)


@pytest.mark.parametrize(
    "header",
    ["0180c2000002 020000000001 8809", "0180c200000e 020000000001 88cc"],
    ids=["lacp", "lldp"],
)
def test_link_protocols_get_through(lab, header):
    with Tap("eth0", DTN) as near, Tap("eth0", REMOTE) as far:
        for source, sink in ((near, far), (far, near)):
            marker = os.urandom(110)
            source.socket.send(bytes.fromhex(header) + marker)
            wait_for("the frame", lambda sink=sink, marker=marker: sink.has(marker))


def tagged_datagram(marker):
    addresses = socket.inet_aton(DTN.ipv4) + socket.inet_aton(REMOTE.ipv4)
    header = struct.pack("!BBHHHBB", 0x45, 0, 28 + len(marker), 1, 0, 64, 17)
    total = sum(struct.unpack("!9H", header + addresses))
    packet = header + struct.pack("!H", 0xFFFF - total % 0xFFFF) + addresses
    packet += struct.pack("!HHHH", 4000, 4001, 8 + len(marker), 0) + marker
    return bytes.fromhex("020000000002 020000000001 8100 0064 0800") + packet


def test_tagged_traffic_takes_the_same_paths_and_keeps_its_tag(lab):
    with Tap("eth0", DTN) as near, Tap("sensor-a") as sensor, Tap("eth0", REMOTE) as far:

        def send():
            marker, before = os.urandom(1000), lab.network.firewall_bytes()
            near.socket.send(tagged_datagram(marker))
            wait_for("the frame", lambda: far.has(marker))
            return sensor.has(marker), lab.network.firewall_bytes() - before >= 1000

        assert send() == (True, True)
        add(lab, bypass(flow(4000, 4001, proto="udp")))
        assert send() == (False, False)
        assert far.vlans == {100}


@both_families
def test_local_hosts_reach_each_other_without_the_firewall(lab, family):
    near, far = udp_pair(family, DTN, CAMPUS)
    with near, far, Tap("sensor-a") as sensor, Tap("fw-lan") as firewall:
        for marker in (crosses(near, far), crosses(far, near)):
            wait_for("the copy", lambda marker=marker: sensor.has(marker))
            assert not firewall.has(marker)


@both_families
@pytest.mark.parametrize("proto", ["tcp", "udp"])
@pytest.mark.parametrize(
    ("make", "options", "copied", "firewalled"),
    [
        (bypass, {}, False, False),
        (bypass, {"mirror": True}, True, False),
        (whitelist, {}, False, True),
    ],
    ids=["bypass", "mirrored", "whitelist"],
)
def test_what_each_shunt_skips(lab, family, proto, make, options, copied, firewalled):
    if proto == "tcp":
        near, far = connect(DTN, getattr(DTN, family), REMOTE, getattr(REMOTE, family), 50001)
    else:
        near, far = udp_pair(family)
    with near, far, Tap("sensor-a") as sensor, Tap("fw-lan") as firewall:
        crosses(near, far)
        add(lab, make(flow_of(near, proto), **options))
        markers = crosses(near, far), crosses(far, near)
        # After one more round trip, any copy has arrived.
        crosses(near, far)
        assert [(sensor.has(m), firewall.has(m)) for m in markers] == [(copied, firewalled)] * 2


@both_families
def test_a_block_drops_both_directions_until_it_is_revoked(lab, family):
    near, far = udp_pair(family)
    with near, far:
        crosses(near, far)
        name = add(lab, block(getattr(REMOTE, family)))
        near.send(b"out")
        far.send(b"in")

        def counted():
            shunt = lab.api(lambda api: api.get(name)).shunt
            return shunt.bytes_out and shunt.bytes_in

        wait_for("the switch to count both", counted)
        lab.api(lambda api: api.revoke(name))
        run("ovs-appctl", "revalidator/wait")
        crosses(near, far)
        crosses(far, near)


def test_fragments_do_not_slip_past_a_block_of_their_ports(lab):
    near, far = udp_pair("ipv4")
    with near, far:
        crosses(near, far)
        name = add(lab, block(flow_of(near, "udp")))
        near.send(bytes(30000))
        wait_for(
            "the switch to drop them all",
            lambda: lab.api(lambda api: api.get(name)).shunt.bytes_out > 30000,
        )


def test_a_shunt_reports_its_bytes_in_each_direction_and_one_way_traffic_keeps_it_alive(lab):
    near, far = udp_pair("ipv4")
    with near, far:
        name = add(lab, bypass(flow_of(near, "udp"), idle_timeout=3))
        crosses(far, near, 458)
        count, until = 0, time.monotonic() + 5
        while time.monotonic() < until:
            crosses(near, far, 958)
            count += 1
            # This paces the traffic.
            time.sleep(0.01)
    wait_for("it to idle out", lambda: lab.api(lambda api: api.get(name)).status == "ended")
    shunt = lab.api(lambda api: api.get(name)).shunt
    assert (shunt.bytes_out, shunt.bytes_in) == (1000 * count, 500)


@both_families
@pytest.mark.usefixtures("early_bypass")
def test_a_connection_that_the_firewall_denies_stays_denied_under_an_early_bypass(lab, family):
    near, far = getattr(DTN, family), getattr(REMOTE, family)
    for port in (8000, 50002):
        add(lab, bypass(flow(None, port, far, near)))
    with make_socket(DTN, near, 8000) as server, make_socket(REMOTE, far) as client:
        server.listen()
        denied = lab.network.firewall_bytes("denied")
        client.settimeout(1.5)
        with pytest.raises(TimeoutError):
            client.connect((near, 8000))
        assert lab.network.firewall_bytes("denied") > denied
        assert (
            run("ss", "-Htn", "state", "all", "dst", f"[{far}]", "sport", "8000", host=DTN.name)
            == ""
        )

    # The same bypass does carry a connection that the firewall admits.
    client, server = connect(REMOTE, far, DTN, near, 50002)
    with client, server:
        before = lab.network.firewall_bytes()
        send_checked(server, client, 2_000_000)
        assert lab.network.firewall_bytes() - before < 10_000


@both_families
def test_fragments_do_not_slip_through_a_wide_bypass(lab, family):
    near, far = udp_pair(family)
    add(lab, bypass(flow(None, None, getattr(DTN, family), getattr(REMOTE, family), "udp")))
    with near, far:
        before = lab.network.firewall_bytes()
        crosses(near, far, 8000)
        assert lab.network.firewall_bytes() - before < 8000
        crosses(near, far, 30000)
        assert lab.network.firewall_bytes() - before >= 30000
