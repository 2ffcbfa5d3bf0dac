"""The controller or the switch is killed while traffic runs."""

import socket
import threading

import pytest

from spillway_lab.network import DTN, REMOTE
from spillway_lab.processes import run, wait_for
from support.hosts import connect, make_socket, send_checked
from support.sites import block, bypass, flow

pytestmark = pytest.mark.lab


def test_a_running_transfer_loses_no_packet_and_every_shunt_is_back(lab):
    near, far = (make_socket(h, h.ipv4, 50000, socket.SOCK_DGRAM) for h in (DTN, REMOTE))
    lab.api(lambda api: api.request("data", bypass(flow(50000, 50000, proto="udp"))))
    lab.api(lambda api: api.request("bad", block(permanent=True)))
    lab.ovs.ofctl("add-flow", "border", "cookie=0x77,priority=9000,udp,tp_dst=9,actions=drop")
    table = lab.ovs.ofctl("--no-stats", "--rsort", "dump-flows", "border")
    firewalled, sent, received, stop = lab.network.firewall_bytes(), [], [], threading.Event()

    # Each burst must arrive whole before the next, so one lost datagram stops the stream.
    def stream():
        while not stop.is_set() and len(sent) < 500_000:
            for _ in range(10):
                sent.append(near.sendto(bytes(1000), (REMOTE.ipv4, 50000)))
            received.extend(len(far.recv(2000)) for _ in range(10))

    with near, far:
        thread = threading.Thread(target=stream)
        thread.start()
        wait_for("the stream to run", lambda: len(received) > 100)
        lab.controller.stop()
        lab.controller.start()
        lab.wait_for_switch()
        so_far = len(received)
        wait_for("the stream to go on", lambda: len(received) > so_far + 100)
        stop.set()
        thread.join()

    assert received == sent
    assert lab.network.firewall_bytes() - firewalled < 1000
    assert sorted(
        lab.ovs.ofctl("--no-stats", "--rsort", "dump-flows", "border").splitlines()
    ) == sorted(table.splitlines())
    assert [shunt.id for shunt in lab.api(lambda api: api.shunts())] == ["bad", "data"]
    wait_for(
        "every byte to be counted",
        lambda: lab.api(lambda api: api.get("data")).shunt.bytes_out == 1042 * len(sent),
    )


def test_with_the_controller_dead_traffic_flows_and_a_bypass_still_ends(lab):
    lab.api(lambda api: api.request("brief", bypass(flow(40003, 50003), lifetime=4)))
    lab.controller.stop()
    assert "hard_timeout=4," in lab.ovs.ofctl("dump-flows", "border")
    wait_for("the bypass to end", lambda: "50003" not in lab.ovs.ofctl("dump-flows", "border"))
    run("ovs-appctl", "revalidator/wait")
    before = lab.network.firewall_bytes()
    client, server = connect(DTN, DTN.ipv4, REMOTE, REMOTE.ipv4, 50003)
    with client, server:
        send_checked(client, server, 500_000)
    assert lab.network.firewall_bytes() - before > 500_000

    lab.controller.start()
    lab.wait_for_switch()
    assert (
        lab.api(lambda api: api.get("brief")).reason
        == "reached its deadline while the controller was down"
    )


def test_a_switch_that_is_restarted_gets_its_shunts_back(lab):
    lab.api(lambda api: api.request("kept", block(permanent=True)))
    connections = lab.controller.output().count("connected from")
    lab.ovs.switch.stop()
    lab.ovs.switch.start()
    wait_for(
        "the switch to reconnect",
        lambda: lab.controller.output().count("connected from") > connections,
    )
    lab.wait_for_switch()
    assert "nw_src=198.51.100.66 actions=drop" in lab.ovs.ofctl("dump-flows", "border")
