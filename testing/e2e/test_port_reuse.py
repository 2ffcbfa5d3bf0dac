"""A new connection on the ports of one whose close the firewall has missed."""

from contextlib import ExitStack

import pytest

from spillway_lab.firewall import RULES
from spillway_lab.lab import Settings, running
from spillway_lab.network import DTN, FIREWALL, REMOTE
from spillway_lab.processes import run, wait_for
from support.daemons import agent_stopped, controller_stopped, reload
from support.firewalls import (
    MIB,
    abort,
    add,
    banned,
    entry_of,
    flow_of,
    inbound_pair,
    is_admitted,
    refusals,
    stream_past_firewall,
    survives,
)
from support.hosts import Tap, fresh_port, send_checked
from support.sites import bypass
from support.syn_frames import syn_frame

pytestmark = pytest.mark.lab

PORT = 50960


@pytest.fixture(scope="module")
def running_lab():
    with running(Settings(zeek=False, rtt_ms=0, firewall_mbps=None)) as lab:
        yield lab


def close(client, server):
    """Close a connection cleanly. The server goes first, so the client's port is free at once."""
    server.close()
    assert client.recv(1) == b""
    client.close()
    wait_for("the close", lambda: "LAST-ACK" not in run("ss", "-tan", host=REMOTE.name))


def end(lab, name):
    lab.api(lambda api: api.revoke(name))
    run("ovs-appctl", "revalidator/wait")


@pytest.mark.parametrize(
    ("ending", "when", "dead", "family"),
    [
        (close, "after", None, "ipv4"),
        (close, "after", None, "ipv6"),
        (close, "during", None, "ipv4"),
        (abort, "after", None, "ipv4"),
        (abort, "during", None, "ipv6"),
        (close, "after", agent_stopped, "ipv4"),
        (close, "during", controller_stopped, "ipv4"),
    ],
)
def test_the_firewall_judges_it_afresh(lab, ending, when, dead, family):
    port = fresh_port()
    client, server = inbound_pair(port, PORT, family)
    with ExitStack() as stack:
        if dead is agent_stopped:
            stack.enter_context(agent_stopped(lab))
        name = add(lab, bypass(flow_of(client)))
        stream_past_firewall(lab, server, client, 2)
        assert "ESTABLISHED" in entry_of(client)
        ending(client, server)
        if when == "after":
            end(lab, name)
        if dead is controller_stopped:
            stack.enter_context(controller_stopped(lab))
        with banned(FIREWALL):
            assert not is_admitted(FIREWALL, port, PORT, family)
        client, server = map(stack.enter_context, inbound_pair(port, PORT, family))
        send_checked(server, client, MIB)
        send_checked(client, server, MIB)


def test_also_under_a_standing_bypass(lab):
    standing = {"s": {"host": DTN.ipv4, "proto": "tcp", "ports": [PORT + 1]}}
    reload(lab, lambda config: config["domains"]["campus"].update(standing_bypasses=standing))
    lab.wait_for_switch()
    run("ovs-appctl", "revalidator/wait")
    client, server = inbound_pair(port := fresh_port(), PORT + 1)
    stream_past_firewall(lab, server, client, 2)
    close(client, server)
    with banned(FIREWALL):
        assert not is_admitted(FIREWALL, port, PORT + 1)


def test_also_after_someone_has_flushed_the_ruleset(lab):
    client, server = inbound_pair(port := fresh_port(), PORT)
    name = add(lab, bypass(flow_of(client)))
    close(client, server)
    end(lab, name)
    run("nft", "-f", "-", host=FIREWALL, stdin=f"flush ruleset\n{RULES}")
    wait_for("the agent", lambda: "spillway" in run("nft", "list tables", host=FIREWALL))
    with banned(FIREWALL):
        assert not is_admitted(FIREWALL, port, PORT)


def test_a_refused_syn_does_no_harm_to_the_silent_connection_on_its_ports(lab):
    client, server = inbound_pair(port := fresh_port(), PORT)
    with client, server:
        name = add(lab, bypass(flow_of(client)))
        stream_past_firewall(lab, server, client)
        end(lab, name)
        with banned(FIREWALL), Tap("eth0", REMOTE) as wire:
            for _ in range(2):
                wire.socket.send(syn_frame(REMOTE.ipv4, port, DTN.ipv4, PORT))
            wait_for("the refusal", lambda: refusals(FIREWALL))
        assert survives(lab, server, client)
