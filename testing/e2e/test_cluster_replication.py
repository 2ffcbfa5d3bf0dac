"""Replication that fails in one direction, and what a replica may admit."""

import re
from contextlib import ExitStack, contextmanager

import pytest

from spillway.api.messages import Refusal
from spillway_firewall import port_reuse
from spillway_lab import member_faults
from spillway_lab.lab import running
from spillway_lab.network import DTN
from spillway_lab.processes import run, wait_for
from spillway_lab.traffic import OpenConnections, member_serving
from support.clusters import (
    in_state,
    member_slots,
    settings,
    status_of,
    until_inactive,
    until_replicated,
)
from support.firewalls import (
    abort,
    add,
    banned,
    crosses,
    entry_of,
    flow_of,
    inbound_pair,
    is_admitted,
    tcp_pair,
)
from support.hosts import fresh_port
from support.sites import bypass

pytestmark = pytest.mark.lab

PORT = 50960


@pytest.fixture(scope="module")
def running_lab():
    with running(settings(level="full")) as lab:
        yield lab


@pytest.fixture(autouse=True)
def healthy_cluster(lab):
    lab.wait_for_cluster()


@contextmanager
def dropping(member, hook, which=""):
    """Drop some of a member's conntrackd messages."""
    chain = f"chain c {{ type filter hook {hook} priority 0; udp dport 3780 {which} drop; }};"
    run("nft", f"table inet lossy {{ {chain} }}", host=member.name)
    try:
        yield
    finally:
        run("nft", "delete table inet lossy", host=member.name)


@pytest.mark.parametrize("fault", ["all that it sends", "its state", "to the standby"])
def test_a_member_is_not_drained_until_its_connections_have_reached_the_others(lab, fault):
    victim, [standby], before = member_serving(lab), in_state(lab, "standby"), member_slots(lab)
    loss = {
        "all that it sends": (victim, "postrouting"),
        # conntrackd's empty keepalives still get through.
        "its state": (victim, "postrouting", "udp length > 40"),
        "to the standby": (standby, "input", f"ip saddr {victim.address_on('sync')}"),
    }[fault]
    with ExitStack() as stack:
        with dropping(*loss):
            connections = stack.enter_context(OpenConnections(50, [DTN.ipv4]))
            # The drain is refused at once, before any heartbeat could have reported the loss.
            with pytest.raises(Refusal, match=f"would be lost: {victim.name} is not"):
                lab.api(lambda api: api.drain_member("campus", victim.name))
            wait_for("the warning", lambda: victim.name in (lab.cluster().problem or ""))
            assert standby.name in status_of(lab, victim).problem
            assert member_slots(lab) == before
        lab.wait_for_cluster()
        with member_faults.drained(lab, victim):
            until_inactive(lab, victim)
            assert len(connections.alive()) == 50


def test_what_a_short_loss_took_is_sent_again(lab):
    def probes_lost():
        return int(re.search(r"packets (\d+)", run("nft", "list table inet lossy", host=host))[1])

    [standby], host = in_state(lab, "standby"), member_serving(lab).name
    with ExitStack() as stack:
        with dropping(member_serving(lab), "postrouting", "udp length > 40 counter"):
            client, _ = map(stack.enter_context, tcp_pair())
            lost = probes_lost()
            wait_for("a lost probe", lambda: probes_lost() > lost + 3)
            assert entry_of(client, standby.name) is None
        until_replicated(lab, client)


def test_a_replica_admits_no_new_connection_on_its_ports(lab):
    victim, [standby] = member_serving(lab), in_state(lab, "standby")
    client, server = inbound_pair(port := fresh_port(), PORT)
    until_replicated(lab, client)
    name = add(lab, bypass(flow_of(client)))
    abort(client, server)
    lab.api(lambda api: api.revoke(name))
    with member_faults.drained(lab, victim):
        until_inactive(lab, victim)
        with banned(standby.name):
            assert not is_admitted(standby.name, port, PORT)
        client, server = inbound_pair(port, PORT)
        with client, server:
            crosses(server, client)
            # The entry that judged its SYN ends, and must not take the replicas along.
            run("conntrack", "-D", "--zone", port_reuse.ZONE, host=standby.name)
            later, other = tcp_pair()
            with later, other:
                until_replicated(lab, later)
            assert all("ESTABLISHED" in entry_of(client, each.name) for each in lab.firewalls)
